import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from agentgym.seams import Batch, Needs, with_needs


@with_needs(Needs(zero_at_zero_advantage=True))
def pnpo(batch: Batch, *, eps_low: NonNegativeFloat = 0.2, eps_high: NonNegativeFloat = 0.2) -> Tensor:
    """PNPO weighs each token by the geometric mean of the ratios of its prefix.

        w = exp(the mean of log(r) over the episode's sampled tokens up to this one)
        loss = -w * A * log(p), or 0 where w has left its range on the side that A favours

    w has no gradient. It spreads like r at the first token and like GSPO's ratio at the last, so no one range suits
    a whole episode. With one update a step, w is 1 and the loss is the plain policy gradient.

    Source: arXiv 2608.01418.

    Provenance: the abstract, with constants of ours.

    Checked against: cases worked out from the specification.

    Where we differ: only w is theirs. The range, the rule at its ends and the stopped gradient are ours.

    Args:
        eps_low: How far w may fall below 1.
        eps_high: How far w may rise above 1.
    """
    prefix_mean = batch.log_ratio.detach().cumsum(-1) / batch.mask.cumsum(-1).clamp_min(1)
    weight = prefix_mean.clamp(max=20).exp()
    is_inside = torch.where(batch.advantages >= 0, weight <= 1 + eps_high, weight >= 1 - eps_low)
    return -weight.where(is_inside, 0) * batch.advantages * batch.logp
