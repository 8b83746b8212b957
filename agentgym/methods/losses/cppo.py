import math

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from agentgym.seams import Batch, Needs, Share, with_needs


@with_needs(Needs(zero_at_zero_advantage=True))
def cppo(batch: Batch, *, delta: PositiveFloat = 0.15, w_min: Share = 0.8, delta_b: NonNegativeFloat = 0.02) -> Tensor:
    """CPPO gives each token a budget to move by, less what the tokens before it have overspent.

        loss = -A * r

    The loss is 0 once p has moved beyond its budget in the direction that A favours.

    Source: arXiv 2606.10968.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Where we differ: positions count sampled tokens only, so observations between them change nothing.

    Args:
        delta: A token's budget, when nothing has been overspent.
        w_min: The weight of a move at the episode's last token. At its first token the weight is 1.
        delta_b: A token may spend its episode's 90th percentile of moves for free, kept between this and twice this.
    """
    mask = batch.mask
    ratio = batch.ratio
    moved = (batch.logp.detach().exp() - batch.old_logp.exp()).abs()
    position = (mask.cumsum(-1) - 1).to(moved.dtype) / (mask.sum(-1, keepdim=True) - 1).clamp_min(1)
    weight = (1 - (1 - w_min) * position) * mask
    usual = moved.masked_fill(~mask, math.nan).nanquantile(0.9, dim=-1, keepdim=True).nan_to_num()
    saved = weight * (usual.clamp(delta_b, 2 * delta_b) - moved)
    budget = delta + (saved.cumsum(-1) - saved).clamp(max=0)
    moved_against_advantage = batch.advantages * (ratio - 1) <= 0
    return -batch.advantages * ratio * (moved_against_advantage | (weight * moved <= budget))
