from pydantic import NonNegativeFloat
from torch import Tensor

from agentgym.methods.losses.ratios import DualClip, clipped
from agentgym.seams import Batch, Needs, with_needs


@with_needs(Needs(zero_at_zero_advantage=True))
def clip(
    batch: Batch, *, eps_low: NonNegativeFloat = 0.2, eps_high: NonNegativeFloat = 0.2, dual_clip: DualClip = 3.0
) -> Tensor:
    """PPO's clipped objective, with a bound for negative advantages.

        loss = max(-A * r, -A * clip(r, 1 - eps_low, 1 + eps_high))

    Where A is negative, the loss is at most `-A * dual_clip`.

    Source: arXiv 1707.06347, and 1912.09729 for the bound.

    Provenance: a framework's code.

    Checked against: verl.

    Args:
        eps_low: How far the ratio may fall below 1.
        eps_high: How far the ratio may rise above 1.
        dual_clip: The largest ratio that counts where A is negative, or false for no bound.
    """
    return clipped(batch.advantages, batch.ratio, 1 - eps_low, 1 + eps_high, dual_clip)
