"""Gives a model a new LoRA adapter."""

import logging
import re
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from agentgym.base.errors import ConfigError, suggest
from agentgym.models.local.weights.pretrained import parts_beside_text
from agentgym.models.settings import ModelSettings

_log = logging.getLogger("agentgym")

_EXPERTS = "experts"
# PEFT refuses an adapter on the `out_proj` of these, since their fused kernels read its weight directly.
_MAMBA_TYPES = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}


def with_lora(module: Any, settings: ModelSettings, seed: int) -> Any:
    import peft

    everything = settings.lora_targets == "all-linear"
    frozen = [] if settings.vision == "trained" else parts_beside_text(module)
    known = _linear_layers(module, frozen)
    names = known if everything else list(settings.lora_targets)
    layers = [name for name in names if name != _EXPERTS]
    beside_text = "|".join(map(re.escape, frozen))
    config = peft.LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_rank,  # type: ignore[arg-type]
        target_modules=layers,
        target_parameters=_expert_weights(module) if everything or _EXPERTS in names else None,
        exclude_modules=rf"({beside_text})(\..*)?" if beside_text else None,
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng(devices=[]):  # PEFT draws from the global generator
        torch.default_generator.manual_seed(seed)
        try:
            adapted = peft.get_peft_model(module, config)
        except ValueError as error:
            raise ConfigError(f'model.lora_targets: {error} Use "all-linear".') from error
    _warn_of_what_is_left_out(adapted, names, known)
    return adapted


def _in_layer(name: str) -> str:
    """The part of a name after its last number, which is the same in every layer."""
    return re.sub(r".*\.\d+\.(?!\d+$)", "", name)


def _linear_layers(module: Any, frozen: list[str]) -> list[str]:
    """All but those of the frozen parts, the head, routers, and those that an adapter would have no effect on."""
    beside_text = tuple(f"{name}." for name in frozen)
    read_directly = {"dt_proj", "out_proj"} if module.config.model_type in _MAMBA_TYPES else {"dt_proj"}
    names = {
        _in_layer(name)
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear | Conv1D)
        and layer is not module.get_output_embeddings()
        and not type(layer).__name__.endswith("Router")  # Llama 4's is a linear layer that also returns its choice
        and not f"{name}.".startswith(beside_text)
        and name.rpartition(".")[2] not in read_directly
    }
    return sorted(names)


def _experts(module: Any) -> dict[str, Any]:
    return {name: layer for name, layer in module.named_modules() if type(layer).__name__.endswith("Experts")}


def _expert_weights(module: Any) -> list[str] | None:
    """Routed experts are no layers of their own. Each weight is a stack of matrices, with one for each expert."""
    names = {
        _in_layer(f"{prefix}.{name}")
        for prefix, experts in _experts(module).items()
        for name, weight in experts.named_parameters()
        if weight.ndim == 3
    }
    return sorted(names) or None


def adapts_experts(adapted: Any) -> bool:
    """Whether the adapter has LoRA weights for stacks of experts."""
    return any(getattr(layer, "num_experts", 1) > 1 for layer in adapted.modules() if hasattr(layer, "lora_A"))


def _warn_of_what_is_left_out(adapted: Any, names: list[str], known: list[str]) -> None:
    trained = [f".{name}" for name, weight in adapted.named_parameters() if weight.requires_grad]
    experts_learn = adapts_experts(adapted) or any(f".{_EXPERTS}." in name for name in trained)
    if _experts(adapted) and not experts_learn:
        _log.warning(
            'The routed experts get no adapter, so they will not learn. model.lora_targets = "all-linear" includes '
            'them, and so does "experts" in a list, unless PEFT cannot adapt this architecture\'s.'
        )
    # PEFT takes these for the experts' weights in some architectures.
    aliases = {"gate", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"} if experts_learn else set()
    for name in names:
        if name not in aliases and not any(f".{name}." in weight for weight in trained):
            hint = suggest(name, sorted({layer.rpartition(".")[2] for layer in known}))
            _log.warning('model.lora_targets: the model has no layer "%s". %s', name, hint)
