"""Keeps the memory of a forward pass down, by making values again in the backward pass."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer


def cheap(tensor: Tensor, make: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """Note that `make(*sources)` gives this tensor at little cost, from tensors that are kept in any case."""
    if tensor.requires_grad:
        tensor.remake = partial(make, *(source.detach() for source in sources))  # type: ignore[attr-defined]
    return tensor


def dropping_cheap_tensors() -> contextlib.AbstractContextManager[Any]:
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: getattr(tensor, "remake", None) or tensor.detach(),
        lambda kept: kept() if callable(kept) else kept,
    )


@contextlib.contextmanager
def checkpointing(model: nn.Module) -> Iterator[None]:
    """Keep only each layer's input. transformers' own switch needs training mode, which would turn dropout on."""
    layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
