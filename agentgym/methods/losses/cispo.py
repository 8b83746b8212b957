from pydantic import NonNegativeFloat
from torch import Tensor

from agentgym.seams import Batch, Needs, with_needs


@with_needs(Needs(zero_at_zero_advantage=True))
def cispo(batch: Batch, *, eps_low: NonNegativeFloat = 10.0, eps_high: NonNegativeFloat = 0.2) -> Tensor:
    """CISPO clips the weight and not the update, so that no token loses its gradient.

        loss = -sg(clip(r, 1 - eps_low, 1 + eps_high)) * A * log(p)

    Source: arXiv 2506.13585.

    Provenance: a framework's code.

    Checked against: verl.

    Args:
        eps_low: How far the weight may fall below 1. The default sets no bound.
        eps_high: How far the weight may rise above 1.
    """
    weight = batch.ratio.detach().clamp(1 - eps_low, 1 + eps_high)
    return -weight * batch.advantages * batch.logp
