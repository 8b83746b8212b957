"""Turns a model's gradient into a step: clipping, the optimiser, and the schedule of its learning rate."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from agentgym.learner.settings import UpdateSettings
from agentgym.models.local.language_model import LanguageModel

Parts = dict[str, dict[str, Tensor]]
"""Tensors by what they are, such as "exp_avg", and then by the name of their weight."""


def schedule_factor(settings: UpdateSettings, step: int, steps: int) -> float:
    """The share of the full learning rate that a step takes. Neither the first step nor the last is wasted on 0."""
    if step <= settings.warmup_steps:
        return step / (settings.warmup_steps + 1)
    progress = (step - 1 - settings.warmup_steps) / max(steps - settings.warmup_steps, 1)
    remaining = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return 1 - (1 - settings.decay_to) * (1 - remaining[settings.schedule])


class Optimizer:
    """Steps a model's trained weights and, if it is given a rate for it, the model's head.

    The head always uses AdamW and is clipped by itself, so that its large early gradient does not hold back the rest.
    """

    def __init__(self, model: LanguageModel, settings: UpdateSettings, head_rate: float | None = None) -> None:
        self._model = model
        self._settings = settings
        self._weights = model.trained if head_rate is None else model.trained_with_head
        body = model.trained
        head = [weight for name, weight in self._weights.items() if name not in body]
        self._clipped_together = [part for part in (list(body.values()), head) if part]
        self._optimizers = _optimizers(model, settings)
        if head_rate is not None:
            self._optimizers.append(torch.optim.AdamW(head, head_rate, weight_decay=0.0))

    def clip(self) -> float:
        """Scale the gradient down to the limit, and return the norm that it had."""
        limit = self._settings.max_grad_norm
        norms = [torch.nn.utils.clip_grad_norm_(part, limit) for part in self._clipped_together]
        return math.hypot(*(self._model.whole(norm).item() for norm in norms))

    def step(self, factor: float) -> None:
        """Take a step, with every learning rate multiplied by `factor`."""
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = optimizer.defaults["lr"] * factor
            optimizer.step()

    def zero_grad(self) -> None:
        for optimizer in self._optimizers:
            optimizer.zero_grad()

    def reset(self) -> None:
        """Forget the moments of earlier gradients."""
        for optimizer in self._optimizers:
            optimizer.state.clear()

    def state(self) -> Parts:
        names = {weight: name for name, weight in self._weights.items()}
        parts: Parts = defaultdict(dict, step={})
        for optimizer in self._optimizers:
            for weight, state in optimizer.state.items():
                for part, tensor in state.items():
                    parts[part][names[weight]] = tensor
        return dict(parts)

    def restore(self, parts: Parts) -> None:
        names = {weight: name for name, weight in self._weights.items()}
        for optimizer in self._optimizers:
            for weight in optimizer.param_groups[0]["params"]:
                saved = {part: tensors[names[weight]] for part, tensors in parts.items() if names[weight] in tensors}
                if saved:
                    optimizer.state[weight] = self._placed(weight, saved)

    def _placed(self, weight: Tensor, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What has a number for each element of the weight is laid out as the weight is."""
        like = self._model.like
        return {
            part: like(weight, tensor) if tensor.shape == weight.shape else tensor.to(weight.device, copy=True)
            for part, tensor in saved.items()
        }


def _optimizers(model: LanguageModel, settings: UpdateSettings) -> list[torch.optim.Optimizer]:
    weights = list(model.trained.values())
    rate = settings.learning_rate
    decay = settings.weight_decay

    def adamw(part: list[Tensor]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(part, rate, (settings.beta1, settings.beta2), weight_decay=decay, fused=True)

    match settings.optimizer:
        case "adamw":
            return [adamw(weights)]
        case "sgd":
            return [torch.optim.SGD(weights, rate, momentum=settings.beta1, weight_decay=decay)]
        case "adafactor":
            return [torch.optim.Adafactor(weights, rate, weight_decay=decay)]
        case "muon":
            # Muon is for the matrices inside the layers. Its scaling lets them share a rate with the other weights.
            matrices = [weight for weight in weights if weight.dim() == 2 and model.vocabulary not in weight.shape]
            others = [weight for weight in weights if not any(weight is matrix for matrix in matrices)]
            muon = torch.optim.Muon(matrices, rate, decay, settings.beta1, adjust_lr_fn="match_rms_adamw")
            return [muon, adamw(others)] if others else [muon]
