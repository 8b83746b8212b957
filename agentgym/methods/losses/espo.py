import math

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from agentgym.methods.losses.ratios import clipped, mean_over, shared_ratio
from agentgym.seams import Batch, Needs, Share, with_needs


@with_needs(Needs(aggregation="seq-mean-token-mean", old_policy=True, zero_at_zero_advantage=True))
def espo(batch: Batch, *, alpha: NonNegativeFloat = 0.02, high_share: Share = 0.2) -> Tensor:
    """ESPO splits an episode into its uncertain tokens and the rest, and clips one ratio for each set.

        eps = alpha * mean(H) / log(vocabulary)
        loss = max(-A * s, -A * clip(s, 1 - eps, 1 + eps))

    Here s is the geometric mean of r over the set, and H is the entropy before the step.

    Source: arXiv 2512.00499.

    Provenance: the paper.

    Checked against: cases worked out from the paper.

    Where we differ: where the paper's formulas and its prose disagree, we follow the prose.

    Args:
        alpha: The scale of the clipping range.
        high_share: The share of an episode's tokens, those with most entropy, that count as uncertain.
    """
    mask = batch.mask
    count = mask.sum(-1, keepdim=True)
    order = batch.old_entropy.masked_fill(~mask, -math.inf).argsort(dim=-1, descending=True, stable=True)
    uncertain = mask & (order.argsort() < high_share * count - 1e-4)  # rounded up, but 0.2 * 15 is not above 3
    sets = [uncertain, mask & ~uncertain]
    filled_sets = torch.stack([members.any(-1, keepdim=True) for members in sets]).sum(0)
    loss = torch.zeros_like(batch.logp)
    for members in sets:
        eps = alpha * mean_over(batch.old_entropy, members) / math.log(batch.vocabulary)
        own = clipped(batch.advantages, shared_ratio(batch, members), 1 - eps, 1 + eps)
        # Scaled so that the mean over an episode's tokens is the mean over its sets.
        loss = loss + members * own * count / (filled_sets * members.sum(-1, keepdim=True)).clamp_min(1)
    return loss
