import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import PositiveFloat

from agentgym.methods.tasks.order import in_epochs, weighted_parts
from agentgym.seams import ConfigError, FloatArray, Needs, RunContext, Share, Task, derive_seed


@dataclass(frozen=True)
class E2H:
    """Easy-to-hard scheduling moves the draws from the first parts of a mix to the last over the course of training.

        cosine:    a = (1 + cos(pi * t / T)) / 2;  p[i] = (a * (K - i) + (1 - a) * (i + 1)) / S
        gaussian:  m = (t / T) ** mu_exp * (K - 1);  q = softmax(-(i - m) ** 2 / (2 * sigma ** 2))
                   p[i] = floor + (1 - K * floor) * q[i]
        classic:   p[i] = 1 for i = int(t * K / T)

    The K parts are the levels i, with the easiest first, and S = K (K + 1) / 2. The stage has T steps, of which t have
    been taken. Each task's level is drawn by itself from p. The parts' weights only turn a part on or off.

    Source: arXiv 2506.06632.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Args:
        schedule: Which of the three is used.
        mu_exp: In the gaussian schedule, a smaller one leaves the easy levels sooner.
        sigma: The width of the gaussian schedule, in levels.
        floor: The least probability of a level in the gaussian schedule. By default it is 1 / S, which with four levels
            spreads 40% of the draws evenly, so that easy tasks fade only in part.
    """

    schedule: Literal["cosine", "gaussian", "classic"] = "cosine"
    mu_exp: PositiveFloat = 0.5
    sigma: PositiveFloat = 0.5
    floor: Share | None = None

    def __post_init__(self) -> None:
        shapes_a_gaussian = (self.mu_exp, self.sigma, self.floor) != (E2H.mu_exp, E2H.sigma, E2H.floor)
        if shapes_a_gaussian and self.schedule != "gaussian":
            raise ConfigError('e2h reads mu_exp, sigma and floor only with task_sampler.schedule="gaussian". Set that.')

    @property
    def needs(self) -> Needs:
        return Needs(check_tasks=self._check_levels)

    def __call__(self, tasks: Sequence[Task], count: int, step: int, seed: int, run: RunContext) -> list[Task]:
        levels = list(weighted_parts(tasks).values())
        chances = self.probabilities(len(levels), max(run.step - 1, 0), run.steps)
        draws = np.random.default_rng(derive_seed(seed, step)).multinomial(count, chances)
        chosen = []
        for number, (level, drawn) in enumerate(zip(levels, draws, strict=True)):
            chosen += in_epochs(level, range(drawn), derive_seed(seed, step, number))
        return chosen

    def probabilities(self, levels: int, taken: int, steps: int) -> FloatArray:
        """The chance of each level, once `taken` of the stage's steps have been taken."""
        level = np.arange(levels)
        total = levels * (levels + 1) / 2
        if self.schedule == "classic":
            return np.array(level == min(taken * levels // steps, levels - 1), dtype=np.float64)
        if self.schedule == "cosine":
            easy = (1 + math.cos(math.pi * taken / steps)) / 2
            return (easy * (levels - level) + (1 - easy) * (level + 1)) / total
        centre = (taken / steps) ** self.mu_exp * (levels - 1)
        exponents = -((level - centre) ** 2) / (2 * self.sigma**2)
        bell = np.exp(exponents - exponents.max())
        floor = 1 / total if self.floor is None else self.floor
        chances: FloatArray = floor + (1 - levels * floor) * bell / bell.sum()
        return chances

    def _check_levels(self, tasks: Sequence[Task]) -> None:
        levels = len(weighted_parts(tasks))
        if levels < 2:
            raise ConfigError(
                "e2h takes the parts of a mix as its levels, and needs at least two. Use Mix-v1 with the easiest "
                "first, as in env=Mix-v1 env.parts.level.id=Sokoban-v0 env.parts.level.difficulty=[1,2,3]."
            )
        if self.floor is not None and self.floor * levels > 1:
            raise ConfigError(f"{levels} levels cannot each have {self.floor} of the draws. Lower task_sampler.floor.")
