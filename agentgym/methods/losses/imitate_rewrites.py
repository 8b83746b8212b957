from pydantic import NonNegativeFloat
from torch import Tensor

from agentgym.seams import Batch, Needs, with_needs


@with_needs(Needs(rewrites=True))
def imitate_rewrites(batch: Batch, *, weight: NonNegativeFloat = 0.1) -> Tensor:
    """Cross-entropy on the replies that a reward has rewritten, beside the policy loss.

        loss = weight * mean(-log(p))

    The mean is over the tokens of all the `rewrites` in the optimiser step. Without any, the loss is 0.

    Provenance: our own.

    Checked against: the model's own cross-entropy on the same tokens.

    Args:
        weight: The factor on the loss.
    """
    total = -batch.logp.where(_rewritten(batch), 0).sum()
    return weight * total / max(batch.count(_rewritten), 1)


def _rewritten(batch: Batch) -> Tensor:
    assert batch.rewrite_mask is not None
    return batch.rewrite_mask
