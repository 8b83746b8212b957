"""A small network on a model's last hidden state, such as a critic's or a reward model's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

# In a folder of its own, since vLLM takes every such file beside the weights for a part of the model.
HEAD_FILE = "head/weights.safetensors"


class HeadShape(NamedTuple):
    """The fields mean what those of `HeadNeeds` do."""

    outputs: int = 1
    hidden_layers: int = 0
    form: Literal["affine", "linear", "unit"] = "affine"


class Head(nn.Module):
    """An affine head starts at 0, so that an untrained critic adds no noise.

    Whatever starts at random is drawn from a fixed seed, so that every rank has the same head.
    """

    def __init__(self, width: int, shape: HeadShape) -> None:
        super().__init__()
        self.shape = shape
        generator = torch.Generator().manual_seed(0)

        def random_weight(rows: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(rows, width, generator=generator) / width**0.5)

        self.layers = nn.ModuleList()
        for _ in range(shape.hidden_layers):
            linear = nn.Linear(width, width, device="meta")
            linear.weight = random_weight(width)
            linear.bias = nn.Parameter(torch.zeros(width))
            self.layers.append(nn.Sequential(linear, nn.GELU(), nn.LayerNorm(width)))
        is_affine = shape.form == "affine"
        self.weight = nn.Parameter(torch.zeros(shape.outputs, width)) if is_affine else random_weight(shape.outputs)
        self.bias = nn.Parameter(torch.zeros(shape.outputs)) if is_affine else None
        if shape.form == "unit":
            self.register_buffer("unit", torch.ones(()))  # by which a saved head is known to have this form

    @classmethod
    def from_weights(cls, weights: Mapping[str, Tensor]) -> "Head":
        """The head whose `state_dict` this is."""
        outputs, width = weights["weight"].shape
        hidden_layers = len({name.split(".")[1] for name in weights if name.startswith("layers.")})
        shape = HeadShape(outputs, hidden_layers)
        if "bias" not in weights:
            shape = shape._replace(form="unit" if "unit" in weights else "linear")
        head = cls(width, shape).to(torch.promote_types(weights["weight"].dtype, torch.float32))
        head.load_state_dict(weights)
        return head

    @property
    def last_weight(self) -> Tensor:
        """The last layer's weight [outputs, width], as it is applied."""
        return nn.functional.normalize(self.weight, dim=-1) if self.shape.form == "unit" else self.weight

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(self.weight.dtype)
        for layer in self.layers:
            hidden = layer(hidden)
        return nn.functional.linear(hidden, self.last_weight, self.bias)


def save_head(head: Head, model_folder: Path) -> None:
    file = model_folder / HEAD_FILE
    file.parent.mkdir(exist_ok=True)
    save_file({name: weight.cpu() for name, weight in head.state_dict().items()}, file)


def load_head(model_folder: Path) -> Head | None:
    """The head that was saved with a model, if one was."""
    file = model_folder / HEAD_FILE
    return Head.from_weights(load_file(file)) if file.is_file() else None
