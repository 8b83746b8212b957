from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from agentgym.core.batch import needed_horizon
from agentgym.seams import Batch, ConfigError, Episode, Needs, Share


@dataclass(frozen=True)
class Echo:
    """ECHO trains the model to predict what the environment replies.

        loss = -weight * log(p)   on the tokens of observations

    It uses the same forward pass as the policy loss. Observations are scored at temperature 1, whatever the sampling
    temperature, and the prompt is never a target. The loss has no advantage in it, so it also learns from failures
    and from groups of equal rewards. With `policy_loss = "none"` it is the paper's verifier-free mode. An episode that
    a filter or an advantage leaves out is left out of this loss too.

    Source: arXiv 2605.24517.

    Provenance: the authors' code.

    Checked against: a public fork of the authors' code.

    Where we differ: the exact shape of the schedules is ours.

    Args:
        weight: The factor on the loss.
        aggregation: How the tokens' losses become one number. The default averages within each episode, and then
            over all episodes.
        normalization: Whether an episode's sum is divided by all its body and warning tokens, or by its targets.
        horizon: The divisor of "seq-mean-token-sum-norm".
        targets: "body" is tool results and error replies, and "warning" is the harness's notes. "message" is both,
            together with what the chat template puts round them.
        max_tokens: The most targets in one observation, counted from its start.
        min_well_formed: An episode with a lower share of well-formed actions has no targets.
        schedule: "linear" moves the weight to `final_weight` over `schedule_steps`, and "step" jumps to it after them.
        final_weight: The weight at the end of the schedule.
        schedule_steps: The training steps that the schedule lasts.
    """

    weight: NonNegativeFloat = 0.05
    aggregation: Literal["seq-mean-token-mean", "token-mean", "seq-mean-token-sum-norm"] = "seq-mean-token-mean"
    normalization: Literal["full_observation_tokens", "selected_tokens"] = "full_observation_tokens"
    horizon: PositiveInt | None = None
    targets: Literal["body", "warning", "both", "message"] = "body"
    max_tokens: PositiveInt | None = None
    min_well_formed: Share = 0.0
    schedule: Literal["constant", "linear", "step"] = "constant"
    final_weight: NonNegativeFloat = 0.0
    schedule_steps: PositiveInt | None = None

    def __post_init__(self) -> None:
        if self.aggregation == "seq-mean-token-sum-norm":
            needed_horizon(self.horizon)
        if (self.schedule == "constant") != (self.schedule_steps is None):
            raise ConfigError('ECHO\'s schedule_steps goes with schedule = "linear" or "step". Set both, or neither.')

    @property
    def needs(self) -> Needs:
        has_weight = self.weight > 0 or self.final_weight > 0
        return Needs(observations=True, template_tokens=self.targets == "message", teaches=has_weight)

    def __call__(self, batch: Batch) -> Tensor:
        targets = self._targets(batch)
        episodes = max(batch.totals.episodes, 1)
        sums = self._weight(batch.step) * torch.where(targets, -batch.logp, 0).sum(-1)
        if self.aggregation == "token-mean":
            return sums.sum() / (batch.count(self._targets) + 1e-3)
        if self.aggregation == "seq-mean-token-sum-norm":
            return sums.sum() / (episodes * needed_horizon(self.horizon))
        counted = targets if self.normalization == "selected_tokens" else batch.body_mask | batch.warning_mask
        # An empty observation still has template tokens, whose loss must not be divided by 1e-3 alone.
        divisors = counted.sum(-1).clamp_min(1).to(sums.dtype) + 1e-3
        return (sums / divisors).sum() / episodes

    def _targets(self, batch: Batch) -> Tensor:
        both = batch.body_mask | batch.warning_mask
        chosen = {
            "body": batch.body_mask,
            "warning": batch.warning_mask,
            "both": both,
            "message": both | batch.template_mask,
        }[self.targets]
        if self.max_tokens:
            chosen = chosen & (_place_in_turn(chosen, batch.turns) <= self.max_tokens)
        if self.min_well_formed:
            enough = [_well_formed_share(episode) >= self.min_well_formed for episode in batch.episodes]
            chosen = chosen & chosen.new_tensor(enough)[:, None]
        return chosen

    def _weight(self, step: int) -> float:
        done = min((step - 1) / self.schedule_steps, 1) if self.schedule_steps else 0
        if self.schedule != "linear":
            done = int(done)
        return (1 - done) * self.weight + done * self.final_weight


def _place_in_turn(chosen: Tensor, turns: Tensor) -> Tensor:
    """For each chosen token, its number among the chosen tokens of its turn, counted from 1."""
    so_far = chosen.cumsum(-1)
    opens_a_turn = torch.nn.functional.pad(turns.diff() != 0, (1, 0))
    before_the_turn = ((so_far - chosen.long()) * opens_a_turn).cummax(-1).values
    return so_far - before_the_turn


def _well_formed_share(episode: Episode) -> float:
    return fmean(not turn.malformed for turn in episode.turns) if episode.turns else 0.0
