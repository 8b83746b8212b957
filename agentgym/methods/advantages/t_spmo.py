from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean
from typing import Literal

import numpy as np

from agentgym.core.images.tokens import model_inputs
from agentgym.methods.baselines import centre
from agentgym.seams import Episode, FloatArray, Needs, Tree, with_needs

Level = Literal["token", "turn"]


@with_needs(Needs(groups=True, by_turn=True))
def t_spmo(trees: Sequence[Tree], *, level: Level = "token") -> list[list[list[FloatArray | float]]]:
    """T-SPMO gives credit only to the tokens at which a group's episodes part.

        A = mean(R of the episodes that share the prefix and the token) - mean(R of those that share the prefix)

    Prefixes are matched by their token ids, whether or not the episodes were branched from each other. An observation
    that differs ends the sharing, and no token gets the credit for it. The method needs large groups.

    Source: the paper on S-GRPO and T-SPMO.

    Provenance: third-party notes.

    Checked against: cases worked out from the formula.

    Where we differ: the level "turn" and the preset's size of a group are ours.

    Args:
        level: With "turn" a whole action is one choice, and all its tokens share the advantage.
    """
    return [_of_group(tree.episodes, level) for tree in trees]


def _of_group(episodes: Sequence[Episode], level: Level) -> list[list[FloatArray | float]]:
    numbers: dict[tuple[int, Hashable], int] = {}
    paths = [_prefixes(episode, level, numbers) for episode in episodes]
    rewards: dict[int, list[float]] = defaultdict(list)
    for path, reward in zip(paths, centre([episode.reward for episode in episodes]), strict=True):
        for prefixes in path:
            for prefix in prefixes:
                rewards[prefix].append(reward)
    values = {prefix: fmean(own) for prefix, own in rewards.items()}

    def credit(prefixes: list[int]) -> FloatArray | float:
        gains = np.diff([values[prefix] for prefix in prefixes])
        return gains if level == "token" else float(gains[0])

    return [[credit(prefixes) for prefixes in path] for path in paths]


def _prefixes(episode: Episode, level: Level, numbers: dict[tuple[int, Hashable], int]) -> list[list[int]]:
    """For each turn, the prefix before its action and after each choice in it. Equal prefixes have equal `numbers`."""
    prefix = -1
    path = []
    for turn in episode.turns:
        assert turn.action.parent is not None
        context = tuple(model_inputs(turn.action.parent))
        choices = turn.action.tokens if level == "token" else [turn.action.tokens]
        prefixes = []
        for piece in (context, *choices):
            prefix = numbers.setdefault((prefix, piece), len(numbers))
            prefixes.append(prefix)
        path.append(prefixes)
    return path
