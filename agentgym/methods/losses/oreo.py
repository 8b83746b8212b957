from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat

from agentgym.methods.partners import check_alike, partner
from agentgym.methods.whole_episodes import episode_sums, mean_over_episodes
from agentgym.seams import Batch, Estimate, HeadNeeds, ModelOption, Needs, RecipeInfo, Tokens, Tree

if TYPE_CHECKING:
    from torch import Tensor

Level: TypeAlias = Literal["token", "turn"]


@dataclass(frozen=True)
class OREO:
    """OREO learns from stored successes and failures without pairs, by making a policy and a value model agree.

        e = V - R + beta * the sum from this state to the end of log(p) - log(p at the start of the stage)
        loss = the mean over episodes of the mean of e^2 over their states

    V is the value of the state. The gradient goes only through the state's own token or turn. It needs the advantage
    `oreo_targets` and the loss `oreo_value`. The preset adds 0.01 times the KL divergence from the starting weights
    over the whole vocabulary.

    Source: arXiv 2412.16145.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Where we differ: each model sees the other as it was before the training step. That differs from their code only
    if a step has several updates.

    Args:
        beta: How strongly the policy is held to where it started. `oreo_targets` must have the same.
        level: Whether every sampled token is a state, or only the first of each turn. `oreo_value` must have the same.
    """

    beta: PositiveFloat = 0.03
    level: Level = "token"

    @property
    def needs(self) -> Needs:
        return Needs(reference=True, aggregation="seq-mean-token-mean", check_recipe=self._check_recipe)

    def __call__(self, batch: Batch) -> "Tensor":
        assert batch.ref_logp is not None
        log_ratio = (batch.logp - batch.ref_logp).where(batch.mask, 0)
        own = log_ratio
        if self.level == "turn":
            by_turn = log_ratio.new_zeros(len(log_ratio), int(batch.turns.max()) + 1)
            own = by_turn.scatter_add(1, batch.turns, log_ratio).gather(1, batch.turns)
        later = (log_ratio.flip(-1).cumsum(-1).flip(-1) - own).detach()
        errors = self.beta * (own + later) - batch.advantages
        return _mean_square(batch, errors, self.level)[:, None].expand_as(batch.logp)

    def _check_recipe(self, recipe: RecipeInfo) -> None:
        targets = partner(recipe, OREOTargets, _INCOMPLETE)
        value = partner(recipe, OREOValue, _INCOMPLETE)
        check_alike({"policy_loss.beta": self.beta, "advantage.beta": targets.beta})
        check_alike({"policy_loss.level": self.level, "auxiliary.oreo_value.level": value.level})


@dataclass(frozen=True)
class OREOTargets:
    """OREO's advantage tells each of its two models what the other leaves for it to explain.

        A = R - V
        return = R - beta * the sum from this token to the end of log(p) - log(p at the start of the stage)

    Stored trees show R, and not A.

    Source: arXiv 2412.16145.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Args:
        beta: As for the loss `oreo`.
    """

    beta: PositiveFloat = 0.03

    @property
    def needs(self) -> Needs:
        return Needs(reference=True, refine_step=self.refine_step, check_recipe=_check_for_policy_loss)

    def __call__(self, trees: Sequence[Tree]) -> list[list[float]]:
        return [[episode.reward for episode in tree.episodes] for tree in trees]

    def refine_step(self, episodes: Sequence[Tokens]) -> list[Estimate]:
        estimates = []
        for tokens in episodes:
            assert tokens.values is not None
            assert tokens.ref_logp is not None
            reward = tokens.episode.reward
            to_the_end = np.cumsum((tokens.logp - tokens.ref_logp)[::-1])[::-1]
            estimates.append(Estimate(reward - tokens.values[:, 0], reward - self.beta * to_the_end))
        return estimates


@dataclass(frozen=True)
class OREOValue:
    """OREO's value model has the same loss as its policy, with a gradient through V alone.

        loss = weight * the mean over episodes of the mean of (V - return)^2 over their states

    Source: arXiv 2412.16145.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Where we differ: the head has a learning rate of its own, whose default is ours.

    Args:
        weight: The factor on the loss.
        model: The model under the head. The preset makes it a copy of the policy.
        level: As for the loss `oreo`.
        head_learning_rate: The learning rate of the head.
    """

    weight: NonNegativeFloat = 1.0
    model: ModelOption = "critic"
    level: Level = "token"
    head_learning_rate: NonNegativeFloat = 1e-4

    @property
    def needs(self) -> Needs:
        head = HeadNeeds(learning_rate=self.head_learning_rate)
        return Needs(head=head, trains=self.model, teaches=False, check_recipe=_check_for_policy_loss)

    def __call__(self, batch: Batch) -> "Tensor":
        assert batch.values is not None
        assert batch.returns is not None
        errors = batch.values[..., 0] - batch.returns
        return self.weight * mean_over_episodes(batch, _mean_square(batch, errors, self.level))


def _mean_square(batch: Batch, errors: "Tensor", level: Level) -> "Tensor":
    """Each episode's mean over its states."""
    states = batch.mask
    if level == "turn":
        turn_before = batch.turns.where(batch.mask, -1).cummax(-1).values.roll(1, -1)
        turn_before[:, 0] = -1
        states = batch.mask & (batch.turns > turn_before)
    return episode_sums(batch, errors.where(states, 0) ** 2) / states.sum(-1).clamp_min(1)


_INCOMPLETE = 'The plug-ins "oreo", "oreo_targets" and "oreo_value" work only together. Use the preset "oreo".'


def _check_for_policy_loss(recipe: RecipeInfo) -> None:
    partner(recipe, OREO, _INCOMPLETE)
