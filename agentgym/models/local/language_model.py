"""A transformers model, run over a tree of tokens in place of a batch of rows."""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from agentgym.base.errors import ConfigError, describe, warn_once
from agentgym.chat.images.processor import ImageProcessor
from agentgym.core.images.tokens import has_images, plain_ids
from agentgym.models.local.activations import dropping_recomputable
from agentgym.models.local.attention import IMPLEMENTATIONS, Kernel, kernel_mask
from agentgym.models.local.cpu.attention import tiled_attention
from agentgym.models.local.cpu.kernels import speed_up
from agentgym.models.local.layout import Layout, Run
from agentgym.models.local.masks import dense_mask, to_device
from agentgym.models.local.passes import JoinedPass, Pass
from agentgym.models.local.recurrence import branch_mixers, cache_argument
from agentgym.models.local.vision import Vision, whole_pictures
from agentgym.models.local.weights.head import Head, HeadShape

T = TypeVar("T")

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_RECURRENT_LAYERS = {"linear_attention", "conv", "hybrid"}
_POINTWISE_LAYERS = {"mlp", "moe"}
_LOGIT_FACTORS = ("logit_scale", "lm_head_multiplier", "output_multiplier")  # Cohere, Falcon-H1 and Muse


def _kernel_for(device: torch.device) -> Kernel | None:
    if device.type == "cuda":
        from agentgym.models.local.cuda.attention import flex_tree_attention  # which takes seconds to import

        return flex_tree_attention
    return tiled_attention if device.type == "cpu" else None


def _cannot_see() -> ConfigError:
    return ConfigError("A model that cannot see was given an episode with pictures. Choose a vision-language model.")


def _states_after(layer: int, output: Any) -> Tensor:
    """Layers are numbered as in transformers' `hidden_states`, where 0 is the embedding."""
    states: Tensor = output.last_hidden_state
    if layer != -1:
        count = len(output.hidden_states or ())
        if not -count <= layer < count:
            raise ConfigError(f"The model has {count} hidden states, and none numbered {layer}. Choose another layer.")
        states = output.hidden_states[layer]
    return states[0]


class LanguageModel:
    """A causal model split into body and head, so that logits are made only where they are needed.

    `module` is a transformers model or a PEFT wrapper of one. With `autocast`, the arithmetic is done
    in that type while the weights keep theirs.
    """

    def __init__(self, module: Any, *, autocast: torch.dtype | None = None) -> None:
        self.module = module.eval()  # dropout would make the sampler and the trainer disagree
        self.autocast = autocast
        self.version = 0
        """The number of updates so far. Whoever changes the weights raises it, which drops cached prefixes."""
        self._base = module.get_base_model() if hasattr(module, "peft_config") else module
        # The text-only classes of Llama 4 and Llama 3.2 Vision give themselves as their `base_model`.
        self._body = self._base.model if self._base.base_model is self._base else self._base.base_model
        self._config = self._base.config.get_text_config()
        self.device: torch.device = self._base.device
        self.context_length: int | None = getattr(self._config, "max_position_embeddings", None)
        self.vocabulary: int = self._config.vocab_size
        self._layer_types = set(getattr(self._config, "layer_types", None) or ())
        self._cache_argument = cache_argument(type(self._body).forward)
        self.kernel: Kernel | None = None
        """What attends over a tree. None if the model's own attention does, with a dense mask."""
        self.is_recurrent = False
        """Whether some layers carry a state from token to token."""
        self.head: Head | None = None
        """A second head beside the one that makes logits. Every rank holds all of it."""
        self.vision: Vision | None = None
        if autocast:
            self._base.get_output_embeddings().float()
        speed_up(self._base)
        with torch.no_grad():
            self._check_head()
            self.branches = self._can_branch()
            """Whether the model can follow a tree. If it cannot, each sequence runs alone and whole."""

    @property
    def trained(self) -> dict[str, Tensor]:
        """The weights that training changes, by name."""
        return {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}

    @property
    def trained_with_head(self) -> dict[str, Tensor]:
        return self.trained | (dict(self.head.named_parameters("head")) if self.head else {})

    @property
    def keeps_pictures_whole(self) -> bool:
        """Whether all the tokens of a picture must be in one pass."""
        return bool(self.vision and self.vision.layers_that_look_ahead)

    def add_vision(self, processor: ImageProcessor) -> None:
        self.vision = Vision(self._base, processor)

    def add_head(self, shape: HeadShape) -> Head:
        """The model's head, which is made if it has none of this shape."""
        if self.head is None or self.head.shape != shape:
            weight = self._base.get_output_embeddings().weight
            self.head = Head(weight.shape[1], shape).to(self.device, torch.promote_types(weight.dtype, torch.float32))
        return self.head

    def snapshot(self) -> "LanguageModel":
        """The present weights. Only what training changes is copied, so under LoRA this costs next to nothing."""
        frozen = {id(weight): weight for weight in self.module.parameters() if not weight.requires_grad}
        return copy.deepcopy(self, memo=frozen)

    @torch.no_grad()
    def assign(self, weights: Mapping[str, Tensor]) -> None:
        for name, own in self.trained.items():
            own.copy_(weights[name])

    # The next seven do next to nothing here. They are where a sharded model differs.

    def one_pass(self, compute: Callable[[], T]) -> T:
        """Run what uses the weights for one micro-batch."""
        return compute()

    def end_passes(self) -> None:
        """Say that this rank has made the last pass of its share of some rows."""

    def whole(self, tensor: Tensor) -> Tensor:
        """All of a tensor, of which a sharded model has only this rank's part."""
        return tensor

    def like(self, weight: Tensor, values: Tensor) -> Tensor:
        """Values for each element of a weight, laid out as it is."""
        return values.to(weight.device, copy=True)

    def whole_snapshot(self, *, first_rank_only: bool = False) -> "LanguageModel":
        """A snapshot that a rank can run by itself."""
        return self.snapshot()

    def gathered(self) -> "LanguageModel":
        """A model whose trained weights can be saved or copied."""
        return self

    def on_host(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.autocast) if self.autocast else contextlib.nullcontext()

    def tensor(self, values: Any) -> Tensor:
        return to_device(values, self.device)

    def run_row(
        self, tokens: Sequence[int], cache: Any = None, *, use_cache: bool = False, layer: int = -1
    ) -> tuple[Tensor, Any]:
        """Hidden states [tokens, width] of an ordinary sequence after a layer, and the model's own cache."""
        if has_images(tokens):
            raise _cannot_see()
        output = self._run_body(cache, layer, input_ids=self.tensor([tokens]), use_cache=use_cache)
        return _states_after(layer, output), output.get(self._cache_argument)

    def run_tree(self, current: Pass, layer: int = -1) -> Tensor:
        """Hidden states [tokens, width] of the runs that the pass lays out, after a layer."""
        layout = current.layout
        shows_pictures = has_images(layout.tokens)
        if shows_pictures and self.vision is None:
            raise _cannot_see()
        ids = plain_ids(layout.tokens) if shows_pictures else layout.tokens
        inputs: dict[str, Any] = {"input_ids": self.tensor(ids)[None], "use_cache": True}
        if self._has_attention:
            inputs |= {"position_ids": self.tensor(layout.depths)[None], "attention_mask": self._masks(layout)}
        if self.vision:
            with self._precision():
                inputs |= self.vision.inputs(layout)
        return _states_after(layer, self._run_body(current, layer, **inputs))

    def _run_body(self, cache: Any, layer: int, **inputs: Any) -> Any:
        if layer != -1:
            inputs["output_hidden_states"] = True
        with self._precision(), dropping_recomputable():
            return self._body(**inputs, **{self._cache_argument: cache})

    def logits(self, hidden: Tensor) -> Tensor:
        """[positions, vocabulary]. The head is never run in half precision, which would blur the log-probs."""
        head = self._base.get_output_embeddings()
        logits: Tensor = head(hidden.to(head.weight.dtype))
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        for name in _LOGIT_FACTORS:
            if factor := getattr(self._config, name, None):
                logits = logits * factor
        if divisor := getattr(self._config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(self._config, "final_logit_softcapping", None):
            logits = torch.tanh(logits / cap) * cap
        return logits

    @property
    def _has_attention(self) -> bool:
        return self._layer_types != {"linear_attention"}

    def _masks(self, layout: Layout) -> Any:
        """One mask, or one for each type of layer if the model has several."""
        window = getattr(self._config, "sliding_window", None)
        kinds = self._layer_types or {"sliding_attention" if window else "full_attention"}
        masks: dict[str, Tensor | None] = dict.fromkeys(kinds | _RECURRENT_LAYERS)
        if kinds & {"full_attention", "hybrid"}:
            masks["full_attention"] = self._mask(self._as_seen_by("full_attention", layout), None)
        if "sliding_attention" in kinds:
            masks["sliding_attention"] = self._mask(self._as_seen_by("sliding_attention", layout), window)
        return masks if len(kinds) > 1 or self.is_recurrent else masks[next(iter(kinds))]

    def _as_seen_by(self, kind: str, layout: Layout) -> Layout:
        looks_ahead = self.vision and kind in self.vision.layers_that_look_ahead and has_images(layout.tokens)
        return layout.seeing_ahead(whole_pictures(layout.tokens)) if looks_ahead else layout

    def _mask(self, layout: Layout, window: int | None) -> Tensor:
        dtype = self.autocast or self._base.dtype
        if self.kernel is None:
            return dense_mask(layout, window, dtype, self.device)
        return kernel_mask(self.kernel(layout, window, dtype, self.device), dtype, self.device)

    def _close(self, got: Tensor, expected: Tensor) -> bool:
        exact = self.autocast is None and self._base.dtype in (torch.float32, torch.float64)
        return bool((got - expected).norm() <= (1e-3 if exact else 0.1) * expected.norm())

    def _check_head(self) -> None:
        tokens = [5, 6, 7]
        with self._precision():
            expected = self._base(input_ids=self.tensor([tokens]), use_cache=False).logits[0]
        if not expected.isfinite().all():
            raise ConfigError("The model's logits are not finite. Its weights are damaged; load another copy.")
        if not self._close(self.logits(self.run_row(tokens)[0]), expected):
            raise ConfigError(
                f"{type(self._base).__name__} transforms its logits in a way that agentgym does not reproduce. "
                "Choose a model of another architecture."
            )

    def _can_branch(self) -> bool:
        """Trust the config's no, but test its yes: a position bias, for one, ignores `position_ids`."""
        if self._layer_types - _ATTENTION_LAYERS - _RECURRENT_LAYERS - _POINTWISE_LAYERS:
            return False
        if "local" in getattr(self._config, "attention_layers", ()):
            return False  # a window that the model applies itself, by index and not by depth
        if hasattr(self._config, "keep_window_size"):
            return False  # Doge chooses its keys among all that the pass has, on any branch
        rope = str(getattr(self._config, "rope_parameters", ""))
        if "dynamic" in rope or "longrope" in rope:
            return False  # these rotations depend on the longest position in the pass
        if self._layer_types & _RECURRENT_LAYERS or getattr(self._base, "_is_stateful", False):
            with self._precision():
                self.is_recurrent = branch_mixers(self._base)
            if not self.is_recurrent:
                return False
        return self._takes_kernel() or self._fault_in_branches() is None

    def _takes_kernel(self) -> bool:
        """Switch to this device's kernel if the model then gives the same results."""
        own = self._config._attn_implementation.removeprefix("agentgym_")
        was_chosen = own != "sdpa" and self._base._supports_sdpa  # the user asked for eager attention
        if was_chosen or own not in IMPLEMENTATIONS:
            return False
        self._config._attn_implementation = IMPLEMENTATIONS[own]
        self.kernel = _kernel_for(self.device)
        fault = self._fault_in_branches()
        if fault is None:
            return True
        if self.device.type == "cuda":
            warn_once(f"FlexAttention is not used with this model ({fault}). Long episodes will need more memory.")
        self._config._attn_implementation = own
        self.kernel = None
        return False

    def _fault_in_branches(self) -> str | None:
        """Why a sequence does not come out the same over two passes, beside a longer branch, as it does alone."""
        top = Run([5, 6])
        fork = Run([7, 8], 2, top)
        ours = Run([9, 10], 4, fork)
        first = JoinedPass(Layout([top], continued=[top]), {})
        try:
            self.run_tree(first)
            second = JoinedPass(Layout([fork, Run(list(range(11, 23)), 4, fork), ours]), {top: first.carry()})
            branched = self.run_tree(second)[-2:]
        except Exception as error:  # a model's code may fail in any way on inputs that it was not written for
            return describe(error).splitlines()[0]
        alone, _ = self.run_row([5, 6, 7, 8, 9, 10])
        return None if self._close(branched, alone[-2:]) else "its results differ"
