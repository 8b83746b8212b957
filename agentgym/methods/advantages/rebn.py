from collections.abc import Sequence

import numpy as np
from pydantic import NonNegativeFloat

from agentgym.methods.baselines import is_flat
from agentgym.methods.steps import returns
from agentgym.seams import FloatArray, Needs, Share, Tree, with_needs


@with_needs(Needs(by_turn=True))
def rebn(trees: Sequence[Tree], *, gamma: Share = 1.0, eps: NonNegativeFloat = 1e-9) -> list[list[FloatArray]]:
    """ReBN standardises each turn's discounted return over all turns of the step, so it needs no groups.

        A = (G - mean(G)) / (std(G) + eps)

    G is the discounted return from the turn on.

    Source: arXiv 2510.01051.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Args:
        gamma: The discount from one turn to the next.
        eps: Added to the standard deviation.
    """
    groups = [[returns(episode, gamma) for episode in tree.episodes] for tree in trees]
    pool = np.array([value for group in groups for values in group for value in values])
    if is_flat(pool):
        return [[np.zeros_like(values) for values in group] for group in groups]
    mean = pool.mean()
    deviation = pool.std() + eps
    return [[(values - mean) / deviation for values in group] for group in groups]
