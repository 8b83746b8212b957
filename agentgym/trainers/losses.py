"""Policy losses, which give a value for each token, and auxiliary losses, which give one number.

An auxiliary loss that sets `needs_observations` or `needs_reference` finds those log-probs in its batch.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from agentgym.trainers.batch import Batch
from agentgym.trainers.recipe import needed_horizon


def clip(
    batch: Batch,
    *,
    eps_low: NonNegativeFloat = 0.2,
    eps_high: NonNegativeFloat = 0.2,
    dual_clip: Annotated[float, Field(gt=1)] = 3.0,
) -> Tensor:
    """PPO's clipped objective (arXiv 1707.06347), bounded for negative advantages (arXiv 1912.09729)."""
    ratio = (batch.logp - batch.old_logp).clamp(-20, 20).exp()
    gain = batch.advantages
    return -gain * torch.where(gain >= 0, ratio.clamp(max=1 + eps_high), ratio.clamp(1 - eps_low, dual_clip))


@dataclass(frozen=True)
class KL:
    """Keeps the policy near the starting weights, by the k3 estimator on sampled tokens."""

    weight: NonNegativeFloat = 0.001

    @property
    def needs_reference(self) -> bool:
        return self.weight > 0

    def __call__(self, batch: Batch) -> Tensor:
        if batch.ref_logp is None:
            return batch.logp.new_zeros(())
        gap = (batch.logp - batch.ref_logp).clamp(-20, 20)
        return self.weight * batch.aggregate(((-gap).exp() + gap - 1).clamp(max=10))


@dataclass(frozen=True)
class Echo:
    """Cross-entropy on the bodies of observations (ECHO, arXiv 2605.24517).

    It has no advantage in it, so it also learns from groups whose rewards are all equal.
    """

    weight: NonNegativeFloat = 0.05
    aggregation: Literal["seq-mean-token-mean", "token-mean", "seq-mean-token-sum-norm"] = "seq-mean-token-mean"
    normalization: Literal["full_observation_tokens", "selected_tokens"] = "full_observation_tokens"
    """Whether an episode's warnings, which are never targets, count in its divisor."""
    horizon: PositiveInt | None = None
    needs_observations = True

    def __post_init__(self) -> None:
        if self.aggregation == "seq-mean-token-sum-norm":
            needed_horizon(self.horizon)

    def __call__(self, batch: Batch) -> Tensor:
        sums = torch.where(batch.body_mask, -batch.logp, 0).sum(-1)
        episodes = max(batch.totals.episodes, 1)
        if self.aggregation == "token-mean":
            return self.weight * sums.sum() / (batch.totals.body_tokens + 1e-3)
        if self.aggregation == "seq-mean-token-sum-norm":
            return self.weight * sums.sum() / (episodes * needed_horizon(self.horizon))
        counted = batch.body_mask if self.normalization == "selected_tokens" else batch.body_mask | batch.warning_mask
        return self.weight * (sums / (counted.sum(-1).to(sums.dtype) + 1e-3)).sum() / episodes


POLICY_LOSSES = {"clip": clip}
AUXILIARY_LOSSES = {"echo": Echo, "kl": KL}
