import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from agentgym.methods.advantages.second_stage import SecondStage
from agentgym.seams import ConfigError, Estimate, FloatArray, Needs, Share, Tokens, derive_seed

_FEWEST_TOKENS = 4


@dataclass(frozen=True)
class ResRL(SecondStage):
    """ResRL blames a failure's tokens less where their hidden states resemble those of the group's successes.

        e = the mean square of what is left of a state, outside the successes' principal directions
        w = min_weight + (1 - min_weight) * clip((e - low) / (high - low), 0, 1)
        A = w * base for a failure, and positive_weight * base for a success

    States are layer-normed, and centred on the mean of the successes'. Low and high are quantiles of e over the
    group's failures. If they are less than 1e-5 apart, w is halfway between `min_weight` and 1. If the successes have
    fewer than 4 tokens, w is 1. It costs two more forward passes. Stored trees show `base`, and not A.

    Source: the repository 1229095296/ResRL.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Where we differ: their positive episodes are those with a reward above 0, which turn rewards make common, so we
    take successes by default. We find the directions exactly, and leave out any in which the states do not vary.

    Args:
        base: Another advantage, by name or as a table with options.
        rank: The most directions. Keep it well below the model's width, or e is only rounding noise.
        q_low: The quantile at which w starts to rise.
        q_high: The quantile at which w reaches 1.
        min_weight: The smallest w.
        positive_weight: The factor on the advantage of a success.
        by: What makes an episode positive: its "success", or a "reward" above 0.
        max_tokens: The directions are found from at most this many tokens, drawn at random.
        layer: The layer whose states are used. -2 is the last but one.
    """

    rank: PositiveInt = 64
    q_low: Share = 0.2
    q_high: Share = 0.8
    min_weight: Share = 0.1
    positive_weight: NonNegativeFloat = 0.1
    by: Literal["success", "reward"] = "success"
    max_tokens: Annotated[int, Field(ge=_FEWEST_TOKENS)] = 4096
    layer: int = -2

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.q_low > self.q_high:
            raise ConfigError(f"advantage.q_low={self.q_low} is above advantage.q_high={self.q_high}. Swap them.")

    @property
    def needs(self) -> Needs:
        return Needs(groups=self.base.needs.groups, teaches=self.base.needs.teaches, refine_step=self.refine_step)

    def refine_step(self, episodes: Sequence[Tokens]) -> list[Estimate]:
        estimates = []
        for _, members in itertools.groupby(episodes, lambda tokens: id(tokens.group)):
            group = list(members)
            positives = [tokens for tokens in group if self._is_positive(tokens)]
            negatives = [tokens for tokens in group if not self._is_positive(tokens)]
            weights = iter(self._weights(positives, negatives))
            for tokens in group:
                weight = self.positive_weight if self._is_positive(tokens) else next(weights)
                estimates.append(Estimate(weight * tokens.advantages))
        return estimates

    def _is_positive(self, tokens: Tokens) -> bool:
        return bool(getattr(tokens.episode, self.by) > 0)

    def _weights(self, positives: Sequence[Tokens], negatives: Sequence[Tokens]) -> list[FloatArray]:
        """The w of each negative episode's tokens."""
        if not negatives or sum(len(tokens.advantages) for tokens in positives) < _FEWEST_TOKENS:
            return [np.ones_like(tokens.advantages) for tokens in negatives]
        centre, directions = self._subspace(np.concatenate([self._states(tokens) for tokens in positives]))
        energies = []
        for tokens in negatives:
            centred = self._states(tokens) - centre
            residual = centred - centred @ directions.T @ directions
            energies.append((residual**2).mean(-1))
        low, high = np.quantile(np.concatenate(energies), [self.q_low, self.q_high])
        if high - low < 1e-5:
            shares = [np.full_like(energy, 0.5) for energy in energies]
        else:
            shares = [((energy - low) / (high - low)).clip(0, 1) for energy in energies]
        return [self.min_weight + (1 - self.min_weight) * share for share in shares]

    def _states(self, tokens: Tokens) -> FloatArray:
        states = tokens.hidden(self.layer)
        normed: FloatArray = (states - states.mean(-1, keepdims=True)) / np.sqrt(states.var(-1, keepdims=True) + 1e-5)
        return normed

    def _subspace(self, states: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The states' mean, and their principal directions [directions, width]."""
        if len(states) > self.max_tokens:
            generator = np.random.default_rng(derive_seed("resrl", len(states)))
            states = generator.choice(states, self.max_tokens, replace=False)
        centre = states.mean(0)
        _, sizes, directions = np.linalg.svd(states - centre, full_matrices=False)
        varies = sizes > 1e-5 * np.linalg.norm(states)  # episodes that begin alike repeat their states
        return centre, directions[varies][: min(self.rank, len(states) - 1)]
