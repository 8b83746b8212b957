"""Ways to find pairs of a better and a worse side among the episodes of a task."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, TypeAlias

from agentgym.core.images.tokens import model_inputs
from agentgym.seams import ConfigError, Episode, Pair, RecipeInfo

RankBy: TypeAlias = Literal["reward", "outcome", "success"]

_ROUNDING = 1e-9


def episode_pairs(episodes: Sequence[Episode], by: RankBy, min_gap: float) -> list[Pair]:
    """Every two episodes whose scores differ by more than `min_gap`. A pair file may give the better one a margin."""
    scores = [float(getattr(episode, by)) for episode in episodes]
    return [
        Pair(better, worse, margin=episodes[better].scores.get("margin", 0.0))
        for better, worse in itertools.permutations(range(len(episodes)), 2)
        if scores[better] - scores[worse] > min_gap + _ROUNDING
    ]


def sibling_pairs(episodes: Sequence[Episode], by: RankBy, min_gap: float) -> list[Pair]:
    """Every two different actions in the same context, if the episodes below them differ in mean score.

    Contexts are compared by their tokens, so episodes that began alike by chance have siblings too.
    """
    below: dict[tuple[int, ...], dict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, episode in enumerate(episodes):
        for number, turn in enumerate(episode.turns):
            assert turn.action.parent is not None
            below[number, *model_inputs(turn.action.parent)][turn.action.tokens].append(index)
    pairs = []
    for (number, *_), siblings in below.items():
        means = {through[0]: fmean(getattr(episodes[index], by) for index in through) for through in siblings.values()}
        for better, worse in itertools.permutations(means, 2):
            if means[better] - means[worse] > min_gap + _ROUNDING:
                pairs.append(Pair(better, worse, turn=number))
    return pairs


def check_groups(recipe: RecipeInfo) -> None:
    if recipe.group_size == 1:
        raise ConfigError(
            "This loss compares a task's episodes, and each task has one. Raise sampler.samples, or give `episodes` "
            'a run folder or a file whose lines have "chosen" and "rejected".'
        )
