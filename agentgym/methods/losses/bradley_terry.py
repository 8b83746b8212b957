from collections.abc import Sequence
from dataclasses import dataclass

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import logsigmoid

from agentgym.methods.pairs import RankBy, check_groups, episode_pairs
from agentgym.seams import Batch, Episode, HeadNeeds, ModelOption, Needs, Pair


@dataclass(frozen=True)
class BradleyTerry:
    """A reward model learns one number s for a whole episode, which is higher for the better side of a pair.

        loss = weight * the mean over pairs of
            -log(sigmoid(s of the better - s of the worse - margin)) + center * (s of the better + s of the worse)^2

    A head gives s from the state before the last reply's end of turn. The margin comes from a pair file's column of
    that name. It reports `bradley_terry/accuracy`, which is the share of pairs that s puts in the right order.

    Provenance: a framework's code.

    Checked against: TRL.

    Args:
        weight: The factor on the loss.
        model: A second model to train. By default the recipe's own model becomes the reward model.
        center: Only differences of s mean anything, and this keeps its level near 0.
        by: What makes one side better.
        min_gap: Two episodes are a pair only if they differ by more than this.
        head_learning_rate: The learning rate of the head.
    """

    weight: NonNegativeFloat = 1.0
    model: ModelOption = None
    center: NonNegativeFloat = 0.0
    by: RankBy = "reward"
    min_gap: NonNegativeFloat = 0.0
    head_learning_rate: NonNegativeFloat = 1e-4

    @property
    def needs(self) -> Needs:
        head = HeadNeeds(learning_rate=self.head_learning_rate)
        return Needs(pairs=self._pairs, head=head, trains=self.model, check_recipe=check_groups)

    def __call__(self, batch: Batch) -> Tensor:
        assert batch.values is not None
        is_last = batch.mask.cumsum(-1) == batch.mask.sum(-1, keepdim=True)
        chosen, rejected = batch.pair_sums(torch.where(is_last, batch.values[..., 0], 0))
        margins = chosen.new_tensor([pair.margin for pair in batch.pairs])
        pairs = max(batch.totals.pairs, 1)
        batch.report("bradley_terry/accuracy", (chosen > rejected).sum() / pairs)
        losses = -logsigmoid(chosen - rejected - margins) + self.center * (chosen + rejected) ** 2
        return self.weight * losses.sum() / pairs

    def _pairs(self, episodes: Sequence[Episode]) -> list[Pair]:
        return episode_pairs(episodes, self.by, self.min_gap)
