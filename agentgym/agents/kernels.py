"""Faster or leaner forms of a model's layers, which compute the same values from the same weights."""

from typing import Any

import torch
from torch import Tensor, nn

_SMALLEST_WEIGHT = 65_536  # below this, oneDNN's set-up costs more than it saves


def has_onednn() -> bool:
    """Whether float32 products can go to oneDNN. torch's default, MKL, runs at half its speed on AMD's CPUs."""
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return product


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), rows = ctx.saved_tensors, outer.flatten(0, -2)
        return (
            onednn_linear(outer, weight.T) if ctx.needs_input_grad[0] else None,
            onednn_linear(rows.T, inputs.flatten(0, -2).T) if ctx.needs_input_grad[1] else None,
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cpu or input.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        product = _Product.apply if torch.is_grad_enabled() else onednn_linear
        return product(input, self.weight, self.bias)


def speed_up(model: nn.Module) -> None:
    """Change how the layers compute, in place. Their weights, and so what is saved, stay as they are."""
    onednn = has_onednn()
    for layer in model.modules():
        if onednn and type(layer) is nn.Linear and layer.weight.numel() >= _SMALLEST_WEIGHT:
            layer.__class__ = _Linear
