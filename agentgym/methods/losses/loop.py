from pydantic import NonNegativeFloat
from torch import Tensor

from agentgym.methods.losses.ratios import clipped
from agentgym.seams import Batch, Needs, with_needs


@with_needs(Needs(zero_at_zero_advantage=True))
def loop(batch: Batch, *, epsilon: NonNegativeFloat = 0.1) -> Tensor:
    """LOOP's clip, whose lower bound is the reciprocal of the upper.

        loss = max(-A * r, -A * clip(r, 1 / (1 + epsilon), 1 + epsilon))

    Source: arXiv 2502.01600.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Args:
        epsilon: How far the ratio may rise above 1.
    """
    ratio = batch.log_ratio.clamp(max=80).exp()  # only so that float32 stays finite
    return clipped(batch.advantages, ratio, 1 / (1 + epsilon), 1 + epsilon)
