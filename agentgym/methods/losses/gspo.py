from pydantic import NonNegativeFloat
from torch import Tensor

from agentgym.methods.losses.ratios import clipped, shared_ratio
from agentgym.seams import Batch, Needs, with_needs


@with_needs(Needs(aggregation="seq-mean-token-mean", zero_at_zero_advantage=True))
def gspo(batch: Batch, *, eps_low: NonNegativeFloat = 3e-4, eps_high: NonNegativeFloat = 4e-4) -> Tensor:
    """GSPO clips one ratio for the whole episode.

        loss = max(-A * s, -A * clip(s, 1 - eps_low, 1 + eps_high))

    Here s is the geometric mean of r over the episode's sampled tokens.

    Source: arXiv 2507.18071.

    Provenance: a framework's code.

    Checked against: verl.

    Args:
        eps_low: How far s may fall below 1.
        eps_high: How far s may rise above 1.
    """
    return clipped(batch.advantages, shared_ratio(batch, batch.mask), 1 - eps_low, 1 + eps_high)
