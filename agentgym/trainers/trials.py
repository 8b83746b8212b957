"""Has a plug-in find each step's change to the weights, by playing under trial changes and with no gradient."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from agentgym.base.errors import ConfigError
from agentgym.base.seeds import derive_seed
from agentgym.core.tree import Tree
from agentgym.learner.learner import Learner
from agentgym.seams import Change, Updater
from agentgym.trainers.engines import Engine


@dataclass(frozen=True)
class _Trials:
    seed: int
    play: Callable[[Change], list[Tree]]


@dataclass(frozen=True)
class TrialUpdates:
    """Stands where the learner does in a training step."""

    updater: Updater
    learner: Learner
    engine: Engine
    play_again: Callable[[], list[Tree]]
    """Plays the step's tasks with the weights that the engine has, and scores the episodes."""
    seed: int

    @torch.no_grad()
    def update(self, trees: list[Tree], step: int) -> dict[str, float]:
        """`grad_norm` is the length of the change. One that is not finite changes nothing."""
        # Taking a change off again would not restore the weights exactly, so each trial starts from this copy.
        before = {name: weight.to("cpu", copy=True) for name, weight in self.learner.model.trained.items()}

        def play(change: Change) -> list[Tree]:
            self._set_weights(before, change)
            self.engine.publish(self.learner)
            return self.play_again()

        self.learner.is_mid_step = True
        updated = False
        try:
            change = self.updater(_Trials(derive_seed(self.seed, "trials", step), play))
            length = self._set_weights(before, change) if change else math.nan
            updated = math.isfinite(length)
        finally:
            if not updated:
                self._set_weights(before, lambda _, weight: torch.zeros_like(weight))
        self.learner.end_step(step, updated=updated)
        metrics: dict[str, float] = {"updates": int(updated), "update_skipped": int(not updated)}
        return metrics | {"grad_norm": length} if updated else metrics

    def _set_weights(self, before: Mapping[str, Tensor], change: Change) -> float:
        """Make the weights what they were before plus the change, and return the length of the change."""
        model = self.learner.model
        model.version += 1  # which drops the prefixes that were cached under other weights
        lengths = []
        for name, weight in model.trained.items():
            weight.copy_(before[name])
            added = change(name, weight.detach())
            if not isinstance(added, Tensor) or added.shape != weight.shape:
                raise ConfigError("An updater's change(name, weight) must return a tensor shaped like the weight.")
            weight.add_(added)
            lengths.append(added.norm().item())
        return math.hypot(*lengths)
