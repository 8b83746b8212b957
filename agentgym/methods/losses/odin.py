from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import logsigmoid

from agentgym.methods.pairs import RankBy, check_groups, episode_pairs
from agentgym.seams import Batch, Episode, HeadNeeds, ModelOption, Needs, Pair


@dataclass
class ODIN:
    """ODIN is a reward model with two outputs, of which l takes up the effect of length so that q is free of it.

        ranking = the mean over pairs of -log(sigmoid(q + l of the better - (q + l of the worse) - margin))
        length = |corr(n, q)| + 1 - corr(n, l) + |corr(n, q + l)|
        loss = ranking + length_weight * length + orthogonal_weight * |the cosine of the two weight vectors|

    Both weight vectors have length 1, and read the state before the last reply's end of turn. n is an episode's number
    of sampled tokens, and the correlations are over both sides of all the step's pairs. One that has no value, as with
    equal lengths, counts as 0. `reward_model` pays q alone. The loss reports `odin/accuracy` and `odin/length_corr`,
    which are the share of pairs that q puts in the right order and corr(n, q).

    Source: arXiv 2402.07319.

    Provenance: the authors' code.

    Checked against: cases worked out from the specification.

    Where we differ: the slope of the length term is found once a step, by one more forward pass. So it is exact over
    any number of micro-batches, and further updates of the same step reuse it.

    Args:
        model: A second model to train. By default the recipe's own model becomes the reward model.
        length_weight: The factor on the length term.
        orthogonal_weight: The factor on the cosine.
        by: What makes one side better.
        min_gap: Two episodes are a pair only if they differ by more than this.
        head_learning_rate: The learning rate of the head.
    """

    model: ModelOption = None
    length_weight: NonNegativeFloat = 1.0
    orthogonal_weight: NonNegativeFloat = 1.0
    by: RankBy = "reward"
    min_gap: NonNegativeFloat = 0.0
    head_learning_rate: NonNegativeFloat = 1e-4
    _length_term: float = field(default=0.0, init=False)
    _length_correlation: float = field(default=0.0, init=False)
    _slopes: dict[Episode, Tensor] = field(default_factory=dict, init=False)
    """The length term's slope by an episode's q and l on one side of a pair, times the number of pairs."""

    @property
    def needs(self) -> Needs:
        head = HeadNeeds(outputs=2, learning_rate=self.head_learning_rate, form="unit")
        return Needs(
            pairs=self._pairs,
            head=head,
            trains=self.model,
            old_policy=True,
            begin=self.begin,
            check_recipe=check_groups,
        )

    @torch.enable_grad()
    def begin(self, batch: Batch) -> None:
        self._slopes = {}
        if not batch.pairs:
            return
        assert batch.old_values is not None
        rows = _sides(batch)
        outputs = _at_last_token(batch, batch.old_values)[rows].requires_grad_()
        lengths = batch.mask.sum(-1)[rows].to(outputs)
        of_quality, of_length, of_sum = (_correlation(lengths, each) for each in (*outputs.T, outputs.sum(-1)))
        term = of_quality.abs() + 1 - of_length + of_sum.abs()
        [slopes] = torch.autograd.grad(term, outputs)
        self._length_term = term.item()
        self._length_correlation = of_quality.item()
        self._slopes = {batch.episodes[row]: slope * len(batch.pairs) for row, slope in zip(rows, slopes, strict=True)}

    def __call__(self, batch: Batch) -> Tensor:
        assert batch.values is not None
        assert batch.head_weight is not None
        if not batch.pairs:
            return batch.values.new_zeros(())
        rows = _sides(batch)
        outputs = _at_last_token(batch, batch.values)[rows]
        chosen, rejected = outputs.chunk(2)
        margins = outputs.new_tensor([pair.margin for pair in batch.pairs])
        ranking = -logsigmoid(chosen.sum(-1) - rejected.sum(-1) - margins).sum()

        count = len(batch.pairs)
        slopes = torch.stack([self._slopes[batch.episodes[row]] for row in rows]).to(outputs)
        length = count * self._length_term + (slopes * (outputs - outputs.detach())).sum()
        cosine = count * batch.head_weight.prod(0).sum().abs()

        total = batch.totals.pairs
        batch.report("odin/accuracy", (chosen[:, 0] > rejected[:, 0]).sum() / total)
        batch.report("odin/length_corr", outputs.new_tensor(self._length_correlation * count / total))
        return (ranking + self.length_weight * length + self.orthogonal_weight * cosine) / total

    def _pairs(self, episodes: Sequence[Episode]) -> list[Pair]:
        return episode_pairs(episodes, self.by, self.min_gap)


def _sides(batch: Batch) -> list[int]:
    """The rows of the better sides, and then those of the worse."""
    return [pair.chosen for pair in batch.pairs] + [pair.rejected for pair in batch.pairs]


def _at_last_token(batch: Batch, values: Tensor) -> Tensor:
    is_last = batch.mask & (batch.mask.cumsum(-1) == batch.mask.sum(-1, keepdim=True))
    return values.where(is_last[..., None], 0).sum(1)


def _correlation(first: Tensor, second: Tensor) -> Tensor:
    first = first - first.mean()
    second = second - second.mean()
    squared_scale = first.square().sum() * second.square().sum()
    return (first @ second) * (squared_scale > 1e-12) / squared_scale.clamp_min(1e-12).sqrt()
