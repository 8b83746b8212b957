from pydantic import PositiveFloat
from torch import Tensor

from agentgym.seams import Batch, Needs, with_needs


@with_needs(Needs(zero_at_zero_advantage=True))
def drpo(batch: Batch, *, epsilon: PositiveFloat = 12.5) -> Tensor:
    """DRPO replaces the clip with a quadratic penalty.

        loss = -A * r + abs(A) * q * (r - 1)^2 / (2 * epsilon)

    Source: arXiv 2606.09821.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Args:
        epsilon: The penalty wins once a probability has moved by this much.
    """
    ratio = batch.ratio
    penalty = batch.advantages.abs() * batch.old_logp.exp() * (ratio - 1) ** 2 / (2 * epsilon)
    return -batch.advantages * ratio + penalty
