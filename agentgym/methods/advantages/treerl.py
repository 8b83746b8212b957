import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from pydantic import PositiveInt

from agentgym.core.tree import Credit
from agentgym.methods.baselines import leave_one_out
from agentgym.seams import Episode, Needs, Node, Tree, derive_seed, with_needs

_Token = tuple[Node, int]


@with_needs(Needs(groups=True, by_turn=True))
def treerl(trees: Sequence[Tree], *, leaves: PositiveInt | None = None) -> list[list[list[Credit] | None]]:
    """TreeRL gives credit to each stretch of tokens between two forks, from the episodes below it.

        W = mean(L) / sqrt(n)
        A = W + (W - W of the stretch before)

    For each episode that runs through the stretch, L is its reward minus the mean reward of the group's other
    episodes. n is how many of the episodes through the stretch are trained on.

    Source: arXiv 2506.11902.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Where we differ: there is no final centring over the padded batch.

    Args:
        leaves: How many episodes of each tree are trained on, with a success among them if there is one. By default
            all are. Every episode informs the values.
    """
    return [segment_credit(tree.episodes, _choose(tree, leaves)) for tree in trees]


def _choose(tree: Tree, count: int | None) -> list[int]:
    order = sorted(range(len(tree.episodes)), key=lambda index: derive_seed(tree.seed, "treerl", index))
    chosen = order[:count]
    winners = [index for index in order if tree.episodes[index].success]
    if winners and winners[0] not in chosen:
        chosen[-1] = winners[0]
    return chosen


def _tokens(action: Node) -> list[_Token]:
    """Each token, named by where it was first sampled. An action with no tokens counts as one."""
    inherited = _tokens(action.source)[: action.reused] if action.source else []
    own = [(action, index) for index in range(len(inherited), max(len(action.tokens), 1))]
    return inherited + own


def segment_credit(episodes: Sequence[Episode], chosen: Collection[int]) -> list[list[Credit] | None]:
    """For each chosen episode, each token's segment value plus its rise over the segment before."""
    gains = leave_one_out([episode.reward for episode in episodes])
    paths = [[token for turn in episode.turns for token in _tokens(turn.action)] for episode in episodes]
    below: dict[_Token, list[int]] = defaultdict(list)
    for index, path in enumerate(paths):
        for token in path:
            below[token].append(index)

    def credit(index: int) -> list[Credit]:
        values: list[float] = []
        before = rise = 0.0
        for members, segment in itertools.groupby(paths[index], key=below.__getitem__):
            trained = sum(member in chosen for member in members)
            value = float(gains[members].mean()) / math.sqrt(trained)
            if abs(value - before) >= 1e-8 or not values:  # a segment that changes nothing inherits the last rise
                rise = value - before
            values += [value + rise for _ in segment]
            before = value
        rest = iter(values)
        actions = [turn.action for turn in episodes[index].turns]
        return [[next(rest) for _ in action.tokens] if action.tokens else next(rest) for action in actions]

    return [credit(index) if index in chosen else None for index in range(len(episodes))]
