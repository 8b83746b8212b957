"""Puts pictures into a forward pass: their features, and the positions of models that lay them out on a grid."""

import copy
import inspect
import itertools
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from torch import Tensor

from agentgym.base.errors import ConfigError
from agentgym.chat.images.processor import ImageProcessor
from agentgym.core.images.image import Image
from agentgym.core.images.tokens import ImageToken, has_images
from agentgym.models.local.layout import IntArray, Layout, Run, depth_first
from agentgym.models.local.masks import to_device
from agentgym.models.local.weights.pretrained import parts_beside_text

MOST_KEPT_BYTES = 2 * 2**30
_ARGUMENT = "agentgym_pictures"


class _Filling(NamedTuple):
    places: Tensor
    features: Tensor
    """[layers, places, width]. The first replace embeddings. Qwen3-VL adds the others after its first layers."""


class _KeptFeatures:
    """What a frozen tower made of the latest pictures, on the host. All copies of the model share it."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.by_digest: OrderedDict[str, Tensor] = OrderedDict()
        self._bytes = 0

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def add(self, digest: str, features: Tensor) -> None:
        self.by_digest[digest] = features
        self._bytes += features.nbytes
        while self._bytes > MOST_KEPT_BYTES and len(self.by_digest) > 1:
            self._bytes -= self.by_digest.popitem(last=False)[1].nbytes


class Vision:
    """The side of a model that reads pictures.

    The model is run as if on text, so that it treats its tokens in its own way. A hook on its decoder then puts the
    features in, which lets a pass hold any part of a picture whose features were made earlier.
    """

    def __init__(self, module: Any, processor: ImageProcessor) -> None:
        self._module = module
        self._processor = processor
        self._kept = _KeptFeatures()
        towers = [module.get_submodule(name) for name in parts_beside_text(module)]
        self._is_frozen = not any(weight.requires_grad for tower in towers for weight in tower.parameters())
        self._has_grid = hasattr(module.base_model, "get_rope_index")
        self.layers_that_look_ahead = _layers_that_look_ahead(module.config)
        """The types of layer in which each token of a picture sees all the others."""
        module.get_decoder().register_forward_pre_hook(_fill, with_kwargs=True)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = copy.copy(self)
        twin._module = copy.deepcopy(self._module, memo)
        return twin

    def inputs(self, layout: Layout) -> dict[str, Any]:
        """The arguments of the model's body that pictures change or add."""
        inputs: dict[str, Any] = {}
        if self._has_grid:
            inputs["position_ids"] = to_device(self._positions(layout)[:, None], self._module.device)
        if stretches := list(_stretches(layout.tokens)):
            places = np.concatenate([np.arange(start, start + length) for start, length, _ in stretches])
            features = {first.image: first for _, _, first in stretches}
            made = {image: self._features(first) for image, first in features.items()}
            rows = [made[first.image][:, first.index : first.index + length] for _, length, first in stretches]
            inputs[_ARGUMENT] = _Filling(to_device(places, self._module.device), torch.cat(rows, 1))
        return inputs

    def _features(self, token: ImageToken) -> Tensor:
        features = self._remembered(token.image) if self._is_frozen else self._encode(token.image)
        if features.shape[1] != token.count:
            raise ConfigError(
                f"A picture takes {token.count} tokens of the episode, and this model makes {features.shape[1]} of it. "
                "Give it the image_options that the episode was played with."
            )
        return features

    def _remembered(self, image: Image) -> Tensor:
        kept = self._kept
        with kept.lock:
            if image.digest not in kept.by_digest:
                with torch.inference_mode(False), torch.no_grad():  # so that the update can use what the sampler made
                    kept.add(image.digest, self._encode(image).cpu())
            kept.by_digest.move_to_end(image.digest)
            return kept.by_digest[image.digest]

    def _encode(self, image: Image) -> Tensor:
        """One picture at a time, so that its rounding does not depend on what else is in the pass."""
        encode = self._module.base_model.get_image_features
        made = self._processor.pixels(image)
        names = made.keys() & inspect.signature(encode).parameters.keys()
        pixels = {name: made[name].to(self._module.device) for name in names}
        output = encode(**pixels, return_dict=True)
        layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        whole = [layer if isinstance(layer, Tensor) else torch.cat(layer) for layer in layers]
        return torch.stack([layer.flatten(0, -2) for layer in whole])

    def _positions(self, layout: Layout) -> IntArray:
        """[3, tokens]: time, row and column. A picture moves the text after it on by its longer side alone."""
        if layout.position_shifts is None:
            layout.position_shifts = self._shifts(layout)  # they stay the same while replies grow
        return layout.depths + layout.position_shifts

    def _shifts(self, layout: Layout) -> IntArray:
        shifts = np.zeros((3, len(layout.tokens)), dtype=np.int64)
        after: dict[Run | None, int] = {None: 0}
        new = set(layout.runs)
        for run in depth_first(layout.runs):
            shift = after[run.parent]
            own = np.full((3, len(run.tokens)), shift)
            for start, length, first in _stretches(run.tokens):
                rows, columns = cast(tuple[int, int], self._processor.shape(first.image).grid)
                index = np.arange(first.index, first.index + length)
                own[:, start : start + length] = shift - index + np.stack([0 * index, *np.divmod(index, columns)])
                if index[-1] == first.count - 1:
                    shift += max(rows, columns) - first.count
                    own[:, start + length :] = shift
            after[run] = shift
            if run in new:
                shifts[:, layout.first_query[run] : layout.first_query[run] + len(run.tokens)] = own
        return shifts


def _layers_that_look_ahead(config: Any) -> set[str]:
    if config.model_type == "gemma3":
        return {"full_attention", "sliding_attention"}
    if getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision":
        return {"sliding_attention"}
    return set()


def _stretches(tokens: Sequence[int]) -> Iterator[tuple[int, int, ImageToken]]:
    """The start, length and first token of each stretch in which the tokens of one picture follow in order."""
    if not has_images(tokens):
        return
    # Within a stretch, each token's place is one higher than that of the one before, and its number one lower.
    places = (place for place, token in enumerate(tokens) if token < 0)
    for _, group in itertools.groupby(enumerate(places), lambda pair: (pair[1] - pair[0], pair[1] + tokens[pair[1]])):
        [(_, start), *others] = group
        yield start, len(others) + 1, cast(ImageToken, tokens[start])


def whole_pictures(tokens: Sequence[int]) -> list[tuple[int, int]]:
    """The start and length of each picture, among tokens that divide none."""
    return [(start, length) for start, length, _ in _stretches(tokens)]


def _fill(decoder: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    filling: _Filling | None = options.pop(_ARGUMENT, None)
    if filling is not None:
        embeddings = options["inputs_embeds"]
        first, *deeper = filling.features.to(embeddings)
        options["inputs_embeds"] = embeddings.index_copy(1, filling.places, first[None])
        if deeper:
            is_filled = torch.zeros_like(embeddings[..., 0], dtype=torch.bool).index_fill(1, filling.places, True)
            options |= {"visual_pos_masks": is_filled, "deepstack_visual_embeds": deeper}
    return arguments, options
