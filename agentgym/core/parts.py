"""The tasks and trees of a mix, by the part that they belong to, and the trees of a game by seat."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from agentgym.base.seeds import derive_seed
from agentgym.core.tasks import Task
from agentgym.core.tree import Tree


class PartTask(Task):
    """A part's task as the mix lists it. It carries its part, so task samplers need only the tasks."""

    __slots__ = ("part", "weight")

    def __init__(self, part: str, weight: float, task: Task) -> None:
        super().__init__(f"{part}/{task.id}", task.prompt, task, task.split)
        self._take_surroundings(task)
        self.part = part
        self.weight = weight


def by_part(tasks: Sequence[Task]) -> dict[str, list[PartTask]]:
    """The tasks of each part, in order. Empty unless they are those of a mix."""
    groups: dict[str, list[PartTask]] = {}
    for task in tasks:
        if not isinstance(task, PartTask):
            return {}
        groups.setdefault(task.part, []).append(task)
    return groups


def trees_by_part(trees: Sequence[Tree]) -> dict[str, list[Tree]]:
    """The trees of each part of a mix, whose `env` is "ID/PART". Empty for any other environment."""
    parts = defaultdict(list)
    for tree in trees:
        if part := tree.env.partition("/")[2]:
            parts[part].append(tree)
    return dict(parts)


def seat_groups(trees: Sequence[Tree]) -> list[Tree]:
    return [group for tree in trees for group in tree.by_seat()]


def rejoined(trees: Sequence[Tree], groups: Sequence[Tree]) -> list[Tree]:
    """The trees again, with the episodes of what has become of their `seat_groups`."""
    remaining = iter(groups)
    joined = []
    for tree in trees:
        first, *others = itertools.islice(remaining, len(tree.by_seat()))
        episodes = [episode for group in (first, *others) for episode in group.episodes]
        joined.append(replace(first, episodes=tuple(episodes)) if others else first)
    return joined


def spread(tasks: Sequence[Task]) -> list[str]:
    """The ids in their order, except that the parts of a mix take turns: any first few are even over them."""
    parts = by_part(tasks)
    if not parts:
        return [task.id for task in tasks]
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(*parts.values()))
    return [task.id for task in in_turn if task is not None]


def heldout_sample(tasks: Sequence[Task], count: int) -> list[str]:
    """Ids of held-out tasks: from all over the file, which may be sorted by subject, and the same in every run."""
    heldout = [task for task in tasks if task.split == "heldout"]
    shuffled = sorted(heldout, key=lambda task: derive_seed("eval", task.id))
    return spread(shuffled)[:count]
