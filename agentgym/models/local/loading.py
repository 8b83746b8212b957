"""Loads a model, its tokenizer and a policy from settings."""

import contextlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from agentgym.base.errors import ConfigError
from agentgym.chat.chat import Chat
from agentgym.chat.images.processor import ImageProcessor, NoVision
from agentgym.models.local.language_model import LanguageModel
from agentgym.models.local.policy import LocalPolicy
from agentgym.models.local.weights.adapter import Adapter, is_adapter
from agentgym.models.local.weights.head import load_head
from agentgym.models.local.weights.image_settings import load_image_processor
from agentgym.models.local.weights.lora import with_lora
from agentgym.models.local.weights.pretrained import Pretrained, explaining_failures, parts_beside_text, train_text_side
from agentgym.models.local.weights.saving import is_adapted
from agentgym.models.settings import ModelSettings

if TYPE_CHECKING:
    from agentgym.models.local.weights.shards import Shards

_log = logging.getLogger("agentgym")


@dataclass(frozen=True)
class LocalModel:
    model: LanguageModel
    chat: Chat
    policy: LocalPolicy


def local_policy(model: LanguageModel, chat: Chat, settings: ModelSettings, *, solo: bool = False) -> LocalPolicy:
    return LocalPolicy(
        model, chat.template.decode, max_batch=settings.max_batch, cache_tokens=settings.cache_tokens, solo=solo
    )


def choose_device(name: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    device = torch.device(next(kind for kind in present if present[kind]) if name == "auto" else name)
    if not present[device.type] or (device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count()):
        raise ConfigError(f'model.device is "{name}", but torch finds no such device here. Use "auto".')
    return device


def load_local_model(
    settings: ModelSettings, *, seed: int = 0, training: bool = False, shards: "Shards | None" = None
) -> LocalModel:
    """With `shards`, all ranks load together, and the model can be run only once a `ShardedModel` has taken it over."""
    device = choose_device(settings.device)
    half = settings.precision == "bfloat16"
    if settings.precision == "auto" and device.type == "cuda":
        half = torch.cuda.is_bf16_supported(including_emulation=False)
    # An optimiser step is smaller than bfloat16's resolution, so the weights that it moves stay in float32.
    dtype = torch.bfloat16 if half and (settings.lora_rank or not training) else torch.float32
    with explaining_failures(settings.name):
        tokenizer, module = _load(settings, dtype, shards)
        head = load_head(Path(settings.name))
        if settings.chat_template:
            tokenizer.chat_template = Path(settings.chat_template).read_text(encoding="utf-8-sig")
    images = load_image_processor(module, tokenizer, settings.image_options)
    ends = module.generation_config.eos_token_id
    chat = Chat(
        tokenizer,
        tool_format=settings.tool_format,
        stop_ids=ends if isinstance(ends, list) else [ends],
        template_options=settings.template_options,
        images=images,
    )
    if settings.vision == "trained":
        _train_vision(module, settings, is_sharded=shards is not None)
    if settings.lora_rank and not is_adapted(module):
        module = with_lora(module, settings, seed)
    if shards:
        shards.cut_the_rest(module)
    with shards.running(module) if shards else contextlib.nullcontext():
        model = LanguageModel(module.to(device), autocast=torch.bfloat16 if half else None)
    if isinstance(images, ImageProcessor) and model.branches:
        model.add_vision(images)
    elif isinstance(images, ImageProcessor):
        chat.images = NoVision("it cannot follow a tree of tokens", "Choose one that can")
    model.head = head and head.to(device)
    return LocalModel(model, chat, local_policy(model, chat, settings))


def _train_vision(module: Any, settings: ModelSettings, *, is_sharded: bool) -> None:
    """Under LoRA it is the adapter that reaches that side."""
    if is_sharded:
        raise ConfigError('model.vision="trained" is not supported under torchrun. Use "frozen", or one process.')
    if not is_adapted(module) and not parts_beside_text(module):
        raise ConfigError('model.vision="trained" has no effect, since the model reads only text. Remove it.')
    if not settings.lora_rank:
        module.requires_grad_(True)


def _load(settings: ModelSettings, dtype: torch.dtype, shards: "Shards | None") -> tuple[Any, Any]:
    """The tokenizer and the model. An adapter goes on training as an adapter under LoRA, and is otherwise merged."""
    reading = shards.cutting_as_read() if shards else contextlib.nullcontext()
    if not is_adapter(settings.name):
        files = Pretrained(settings.name)
        text_only = bool(settings.lora_rank) and settings.vision == "auto" and not settings.image_options
        with reading:
            # An adapter goes on the class that PEFT's AutoPeftModelForCausalLM will load it with.
            module = files.module(dtype, settings.attention, text_only=text_only)
        return files.tokenizer(), train_text_side(module)
    adapter = Adapter(settings.name)
    if not settings.lora_rank:
        return adapter.tokenizer(), adapter.merged(dtype, settings.attention)
    if adapter.config.peft_type != "LORA":
        raise ConfigError(f"{settings.name} is not a LoRA adapter. Set model.lora_rank to 0, which folds it in.")
    if settings.lora_rank != adapter.config.r:
        raise ConfigError(
            f"{settings.name} is an adapter of rank {adapter.config.r}. Set model.lora_rank to that, or 0."
        )
    if settings.lora_alpha not in (None, adapter.config.lora_alpha):
        _log.warning("model.lora_alpha has no effect, since the adapter keeps its own: %s.", adapter.config.lora_alpha)
    with contextlib.nullcontext() if adapter.rewrites_base else reading:
        return adapter.tokenizer(), adapter.module(dtype, settings.attention)
