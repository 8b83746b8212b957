"""What a loss is written on: plain rows, one for each episode, whatever the packing."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from agentgym.trainers.recipe import Aggregation, needed_horizon
from agentgym.trainers.rows import Kind, Row


@dataclass(frozen=True)
class Totals:
    """Counts over the whole optimiser step. Dividing by these makes a loss the same however it is split."""

    episodes: int
    episodes_with_actions: int
    action_tokens: int
    body_tokens: int

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Totals":
        actions = [row.kinds.count(Kind.ACTION) for row in rows]
        return cls(len(rows), sum(map(bool, actions)), sum(actions), sum(row.kinds.count(Kind.BODY) for row in rows))


@dataclass(frozen=True)
class Batch:
    """One micro-batch. Every tensor is [episodes, scored tokens], padded on the right."""

    logp: Tensor
    """Under the present weights, with gradient: at the sampling temperature for actions, and else at 1."""
    old_logp: Tensor
    advantages: Tensor
    mask: Tensor
    """True on the tokens that the policy sampled."""
    body_mask: Tensor
    warning_mask: Tensor
    turns: Tensor
    entropy: Tensor
    totals: Totals
    aggregation: Aggregation = "token-mean"
    horizon: int | None = None
    ref_logp: Tensor | None = None
    """Under the starting weights, if a loss declares `needs_reference`."""

    def aggregate(self, token_loss: Tensor) -> Tensor:
        """This micro-batch's share of the step's loss over sampled tokens. 0 if there are none."""
        sums = torch.where(self.mask, token_loss, 0).sum(-1)
        episodes = max(self.totals.episodes_with_actions, 1)
        match self.aggregation:
            case "token-mean":
                return sums.sum() / max(self.totals.action_tokens, 1)
            case "token-sum":
                return sums.sum()
            case "seq-mean-token-sum":
                return sums.sum() / episodes
            case "seq-mean-token-mean":
                return (sums / self.mask.sum(-1).clamp_min(1)).sum() / episodes
            case "seq-mean-token-sum-norm":
                return sums.sum() / (episodes * needed_horizon(self.horizon))
