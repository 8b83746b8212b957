from collections.abc import Sequence
from typing import Literal

from pydantic import PositiveInt

from agentgym.methods.advantages.imitate import turn_weights
from agentgym.seams import Episode, Needs, Tree, with_needs


@with_needs(Needs(by_turn=True))
def raft(
    trees: Sequence[Tree],
    *,
    by: Literal["success", "reward"] = "success",
    unique: bool = True,
    most: PositiveInt | None = None,
) -> list[list[list[float] | None]]:
    """Rejection sampling (RAFT) keeps the good episodes, and leaves the others out of training.

        A = max(R, 0)

    Source: arXiv 2504.11343.

    Provenance: the authors' code.

    Checked against: cases worked out from the paper.

    Where we differ: we drop repeated episodes, can cap those of a task, and do not imitate a malformed turn.

    Args:
        by: What R is. "success" gives 1 or 0.
        unique: Whether episodes of a task with the same actions count once.
        most: The most episodes that a task keeps, from the highest reward down. It keeps easy tasks from filling
            the batch.
    """

    def weigh(episodes: Sequence[Episode]) -> list[list[float] | None]:
        weights: list[list[float] | None] = [None] * len(episodes)
        kept: list[list[str]] = []
        for index in sorted(range(len(episodes)), key=lambda index: -episodes[index].reward):
            episode = episodes[index]
            score = float(getattr(episode, by))
            actions = [turn.action.text for turn in episode.turns]
            if score > 0 and len(kept) != most and not (unique and actions in kept):
                kept.append(actions)
                weights[index] = [score * weight for weight in turn_weights(episode)]
        return weights

    return [weigh(tree.episodes) for tree in trees]
