"""One training step, which is the same for every method and every source of trees."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol, TypeAlias

from agentgym.core.tree import Tree
from agentgym.trainers.recipes.methods import Methods
from agentgym.trainers.sources.source import TreeSource

Metrics: TypeAlias = dict[str, float]
Recording: TypeAlias = Callable[[int, list[Tree]], AbstractContextManager[Metrics]]
"""Surrounds an update. It stores the step's trees before it, and its metrics after it."""


class Learns(Protocol):
    """The learner, or what runs a recipe's updater."""

    def update(self, trees: list[Tree], step: int, /) -> Metrics: ...


def take_step(
    step: int, step_in_stage: int, source: TreeSource, methods: Methods, learner: Learns, recording: Recording
) -> Metrics:
    trees = source.trees(step)
    trees = methods.score(trees)
    trees = methods.assign_credit(trees, replacements=map(methods.score, source.more(step)))
    trees, *extra_updates = methods.updates(trees)
    with recording(step, trees) as metrics:
        metrics |= learner.update(trees, step_in_stage)
        for extra in extra_updates:
            made = learner.update(extra, step_in_stage)["updates"]
            metrics["updates/extra"] = metrics.get("updates/extra", 0) + made
    return metrics
