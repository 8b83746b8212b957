from collections.abc import Sequence
from typing import Literal

from pydantic import NonNegativeFloat

from agentgym.seams import Tree


def w_reinforce(
    trees: Sequence[Tree],
    *,
    positive_weight: NonNegativeFloat = 0.1,
    keep: Literal["all", "negative", "positive"] = "all",
    by: Literal["success", "reward"] = "success",
) -> list[list[float | None]]:
    """W-REINFORCE has no baseline, and weighs successes less than failures.

        A = positive_weight for a success, and -1 for a failure

    Source: arXiv 2506.01347.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Where we differ: they go by the reward, and our default goes by success.

    Args:
        positive_weight: The advantage of a success.
        keep: "negative" gives NSR and "positive" gives PSR. The other episodes leave the batch and its divisor.
        by: What tells a success from a failure. "reward" needs rewards of 0 or 1.
    """

    def weigh(score: float) -> float | None:
        if keep != "all" and (score > 0) != (keep == "positive"):
            return None
        return {1.0: positive_weight, 0.0: -1.0}.get(score, score)

    return [[weigh(float(getattr(episode, by))) for episode in tree.episodes] for tree in trees]
