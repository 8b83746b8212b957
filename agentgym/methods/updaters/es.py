from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor

from agentgym.methods.baselines import centre, is_flat
from agentgym.seams import Change, FloatArray, Tree, Trials, derive_seed


@dataclass
class EvolutionStrategies:
    """Evolution strategies try random changes to all the trained weights, and move towards those that scored well.

        F = a member's mean reward on the step's tasks, played greedily with weights + sigma * noise
        weights += alpha * the mean over members of noise * (F - mean(F)) / (std(F) + 1e-8)

    The noise is standard normal, and std divides by the number of members. There is no gradient and no optimiser. The
    step's own episodes, from the unchanged weights, only give its metrics. A run needs room on the host for one copy
    of the trained weights.

    Source: arXiv 2509.24372.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Where we differ: each weight tensor has noise of its own, where their fast variant gives equal shapes equal noise.
    We restore the weights from a copy, where they subtract the noise. A reward is counted from its task's mean, so
    that a member gains nothing if an error takes a hard task from it.

    Args:
        members: The number of random changes that each step tries.
        sigma: The size of the noise.
        alpha: The size of the step.
    """

    members: Annotated[int, Field(ge=2)] = 30
    sigma: PositiveFloat = 0.001
    alpha: PositiveFloat = 0.0005

    def __call__(self, trials: Trials) -> Change | None:
        seeds = [derive_seed(trials.seed, member) for member in range(self.members)]
        rewards = np.array([_rewards(trials.play(self._mixture({seed: self.sigma}))) for seed in seeds])
        has_played = ~np.isnan(rewards).all(axis=1)
        fitness = _fitness(rewards[has_played])
        if is_flat(fitness):
            return None
        factors = self.alpha / len(fitness) * centre(fitness) / (fitness.std() + 1e-8)
        kept = [seed for seed, played in zip(seeds, has_played, strict=True) if played]
        return self._mixture(dict(zip(kept, factors.tolist(), strict=True)))

    def noise(self, seed: int, name: str, weight: Tensor) -> Tensor:
        """A member's noise for one weight. It is drawn again whenever it is needed, and never kept."""
        generator = torch.Generator(weight.device).manual_seed(derive_seed(seed, name))
        dtype = torch.promote_types(weight.dtype, torch.float32)
        return torch.randn(weight.shape, generator=generator, dtype=dtype, device=weight.device)

    def _mixture(self, factors: dict[int, float]) -> Change:
        """The sum of some members' noise, given a factor for each member's seed."""

        def change(name: str, weight: Tensor) -> Tensor:
            total = torch.zeros_like(weight, dtype=torch.promote_types(weight.dtype, torch.float32))
            for seed, factor in factors.items():
                total.add_(self.noise(seed, name, weight), alpha=factor)
            return total

        return change


def _rewards(trees: Sequence[Tree]) -> list[float]:
    """A reward for each task, which is NaN after an error. In a game it is the mean over the policy's seats."""
    groups = [[episode.reward for episode in tree.scored if not episode.replayed] for tree in trees]
    return [float(np.mean(group)) if group else np.nan for group in groups]


def _fitness(rewards: FloatArray) -> FloatArray:
    """Each member's F less a constant, from rewards [members, tasks]."""
    is_known = ~np.isnan(rewards)
    centred = np.zeros_like(rewards)
    for task, known in enumerate(is_known.T):
        centred[known, task] = centre(rewards[known, task])
    fitness: FloatArray = centred.sum(axis=1) / is_known.sum(axis=1)
    return fitness
