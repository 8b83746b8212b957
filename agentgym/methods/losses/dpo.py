from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn.functional import logsigmoid

from agentgym.methods.pairs import RankBy, check_groups, episode_pairs, sibling_pairs
from agentgym.seams import Batch, Episode, Needs, Pair


@dataclass(frozen=True)
class DPO:
    """Direct preference optimisation makes the better side of each pair likelier, and the worse less likely.

        h = the sum over a side's sampled tokens of log(p) - log(p at the start of the stage)
        loss = weight * the mean over pairs of -log(sigmoid(beta * (h of the better - h of the worse)))

    The loss starts at log(2). Both sides can lose probability together, which `sft_weight` works against. It reports
    `dpo/accuracy`, which is the share of pairs in which the better side has the higher h, and `dpo/margin`.

    Source: arXiv 2305.18290, and 2406.18629 for steps.

    Provenance: a framework's code.

    Checked against: TRL.

    Where we differ: Step-DPO has a judge find the first wrong step. We take sibling turns of a tree whose episodes
    differ in mean reward.

    Args:
        weight: The factor on the loss.
        beta: How strongly the policy is held to where it started.
        level: "episode" compares whole episodes of a task. "turn" compares different actions in the same context.
        by: What makes one side better.
        min_gap: Two sides are a pair only if they differ by more than this.
        length_normalised: Whether each h is divided by its number of tokens.
        sft_weight: The factor on one more term, which is the mean of -log(p) over the tokens of the better sides.
    """

    weight: NonNegativeFloat = 1.0
    beta: PositiveFloat = 0.1
    level: Literal["episode", "turn"] = "episode"
    by: RankBy = "reward"
    min_gap: NonNegativeFloat = 0.0
    length_normalised: bool = False
    sft_weight: NonNegativeFloat = 0.0

    @property
    def needs(self) -> Needs:
        return Needs(pairs=self._pairs, reference=True, teaches=self.weight > 0, check_recipe=check_groups)

    def __call__(self, batch: Batch) -> Tensor:
        assert batch.ref_logp is not None
        chosen, rejected = batch.pair_sums(batch.logp - batch.ref_logp)
        if self.length_normalised:
            chosen_tokens, rejected_tokens = batch.pair_sums(torch.ones_like(batch.logp))
            chosen = chosen / chosen_tokens.clamp_min(1)
            rejected = rejected / rejected_tokens.clamp_min(1)
        margins = self.beta * (chosen - rejected)
        pairs = max(batch.totals.pairs, 1)
        batch.report("dpo/accuracy", (margins > 0).sum() / pairs)
        batch.report("dpo/margin", margins.sum() / pairs)
        loss = -logsigmoid(margins).sum() / pairs
        if self.sft_weight:
            chosen_logp, _ = batch.pair_sums(batch.logp)
            loss = loss - self.sft_weight * chosen_logp.sum() / max(batch.count(_chosen_tokens), 1)
        return self.weight * loss

    def _pairs(self, episodes: Sequence[Episode]) -> list[Pair]:
        find = sibling_pairs if self.level == "turn" else episode_pairs
        return find(episodes, self.by, self.min_gap)


def _chosen_tokens(batch: Batch) -> Tensor:
    return batch.pair_sums(torch.ones_like(batch.logp))[0]
