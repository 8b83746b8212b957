from collections.abc import Sequence

import numpy as np

from agentgym.methods.baselines import centre
from agentgym.methods.steps import step_rewards
from agentgym.seams import Episode, Needs, Tree, with_needs


@with_needs(Needs(groups=True, by_turn=True))
def turnwise(trees: Sequence[Tree]) -> list[list[list[float]]]:
    """MemoPilot's turn-wise advantage compares each turn's own reward with that turn in the other episodes.

        A = the turn's reward - its mean over the episodes that reach that turn

    Source: arXiv 2606.08656.

    Provenance: third-party notes.

    Checked against: cases worked out from notes on the paper.

    Where we differ: episodes of unequal length are our addition.
    """
    return [_turn_advantages(tree) for tree in trees]


def _turn_advantages(tree: Tree) -> list[list[float]]:
    moves = [_move_numbers(episode) for episode in tree.episodes]
    pairs = zip(moves, tree.episodes, strict=True)
    rewards = [np.bincount(numbers, weights=step_rewards(episode)) for numbers, episode in pairs]
    by_move: list[list[float]] = [[] for _ in rewards]
    for move in range(max(map(len, rewards))):
        reaching = [index for index, own in enumerate(rewards) if move < len(own)]
        centred = centre([rewards[index][move] for index in reaching])
        for index, value in zip(reaching, centred, strict=True):
            by_move[index].append(value)
    return [[own[move] for move in numbers] for own, numbers in zip(by_move, moves, strict=True)]


def _move_numbers(episode: Episode) -> list[int]:
    """For each turn, how many moves came before it. A summary so shares the advantage of the move after it."""
    numbers = []
    moves = 0
    for turn in episode.turns:
        numbers.append(moves)
        moves += not turn.summary
    return numbers
