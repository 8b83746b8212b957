import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt

from agentgym.methods.advantages.second_stage import warn_if_refined
from agentgym.methods.tasks.order import at_most
from agentgym.methods.tasks.shuffled import shuffled
from agentgym.seams import (
    ConfigError,
    Episode,
    FloatArray,
    InfrastructureError,
    Needs,
    Nested,
    RecipeInfo,
    RunContext,
    Runner,
    Snapshot,
    Task,
    Tree,
    Turn,
    finish_anyway,
    gather,
)

_log = logging.getLogger("agentgym")
_NOTE = "reasoning_rank"


@dataclass
class ReasoningTrees:
    """Re-Schedule's survey ranks tasks by how much a few better choices would raise their success rate.

        gain = the most that the tree's share of successful leaves rises when one node keeps only one child
        R = the largest sum of the gains of up to `edits` nodes, none of which is pruned by another's choice

    Before the first step it grows a tree of up to `branches ** depth` episodes for each task. The rank of R, from 0 to
    1, goes into the memory as the note "reasoning_rank", for the advantage `re_schedule`. The tasks are then shuffled.

    Source: ICLR 2026, OpenReview V4zln7XiJj.

    Provenance: third-party notes.

    Checked against: cases worked out from those notes.

    Where we differ: the paper branches every 200 tokens, and we branch at each turn, so a task of one turn branches
    only at its start. The number of edits, the rule for conflicts and the bound on tasks are ours.

    Args:
        branches: The children of each node.
        depth: How many turns are branched at.
        edits: The most nodes whose gains are added.
        survey: The most tasks that are surveyed. Training stays on these.
    """

    branches: Annotated[int, Field(ge=2)] = 4
    depth: PositiveInt = 4
    edits: PositiveInt = 4
    survey: PositiveInt = 256
    state: list[str] = field(default_factory=list, init=False)
    """The ids of the surveyed tasks."""

    @property
    def needs(self) -> Needs:
        return Needs(state=True, check_tasks=self._warn_of_unused)

    async def __call__(self, tasks: Sequence[Task], count: int, step: int, seed: int, run: RunContext) -> list[Task]:
        if not self.state:
            await self._rank(at_most(tasks, self.survey, seed), run)
        return shuffled([run.task(id) for id in self.state], count, step, seed)

    async def _rank(self, tasks: Sequence[Task], run: RunContext) -> None:
        scores = {}
        for start in range(0, len(tasks), 8):  # the trees are large, so only a few are held at once
            for tree in await run.play(tasks[start : start + 8], self._full_tree):
                if leaves := tree.by_seat()[0].scored:
                    scores[tree.task] = reasoning_score(leaves, self.edits)
        if not scores:
            raise InfrastructureError("Every episode of the survey had an error.")
        for id, rank in zip(scores, _percentiles(np.array(list(scores.values()))), strict=True):
            run.memory.note(id, **{_NOTE: float(rank)})
        self.state = list(scores)

    async def _full_tree(self, runner: Runner) -> list[Episode]:
        subtrees = await gather([self._grow(runner, str(number), None) for number in range(self.branches)])
        return [episode for episodes in subtrees for episode in episodes]

    async def _grow(self, runner: Runner, branch: str, start: Snapshot | None) -> list[Episode]:
        """One episode from a place, and all the others that share its first turn from there."""
        kept: list[Snapshot] = []

        async def watch(place: Snapshot) -> None:
            if sum(not turn.summary for turn in place.turns) < self.depth and (copy := await place.keep()):
                kept.append(copy)

        try:
            episode = await runner.run(branch, start=start, watch=watch)
            on_its_path = [place for place in kept if place.turns == episode.turns[: len(place.turns)]]  # not a retry's
            others = [
                self._grow(runner, f"{branch}/{len(place.turns)}.{number}", place)
                for place in on_its_path
                for number in range(1, self.branches)
            ]
            return [episode, *(other for below in await gather(others) for other in below)]
        finally:
            await finish_anyway(gather([place.close() for place in kept]))

    def _warn_of_unused(self, tasks: Sequence[Task]) -> None:
        if len(tasks) > self.survey:
            _log.warning("Only %d of %d tasks are trained on. Raise task_sampler.survey.", self.survey, len(tasks))


def reasoning_score(leaves: Sequence[Episode], edits: int) -> float:
    """R of a tree, whose episodes hold the same turns above each branch."""
    successes = sum(episode.success for episode in leaves)

    def gain(below: Sequence[Episode], kept: Sequence[Episode]) -> float:
        lost = sum(episode.success for episode in below) - sum(episode.success for episode in kept)
        return (successes - lost) / (len(leaves) - len(below) + len(kept)) - successes / len(leaves)

    def best_sums(below: Sequence[Episode], turn: int) -> list[float]:
        """For each number of edits from 0, the largest sum of gains at a node and below it."""
        children: dict[Turn, list[Episode]] = defaultdict(list)
        for episode in below:
            if turn < len(episode.turns):
                children[episode.turns[turn]].append(episode)
        best = [0.0] * (edits + 1)
        if len(below) < 2 or not children:
            return best
        of_children = [best_sums(child, turn + 1) for child in children.values()]
        for sums in of_children:  # this node is left alone, and its children share the edits
            best = [max(best[used - own] + sums[own] for own in range(used + 1)) for used in range(edits + 1)]
        gains = [gain(below, child) for child in children.values()]
        for child_gain, sums in zip(gains, of_children, strict=True):  # it keeps a best child, and prunes the others
            if child_gain == max(gains):
                best = [0.0, *(max(best[used], child_gain + sums[used - 1]) for used in range(1, edits + 1))]
        return best

    return round(best_sums(leaves, 0)[edits], 12)  # so that equal trees tie


def _percentiles(values: FloatArray) -> FloatArray:
    """Each value's rank from 0 to 1. Equal values share their mean rank."""
    if len(values) == 1:
        return np.array([0.5])
    ordered = np.sort(values)
    ranks = (np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right") - 1) / 2
    return ranks / (len(values) - 1)


@dataclass(frozen=True)
class ReSchedule:
    """Re-Schedule weighs the tasks that a few better choices would improve most at first, and the others later.

        a = (1 - g) * R + g * (1 - R)
        A = base * (low + (high - low) * percentile(a))

    R is the task's score from the task sampler `reasoning_trees`, and g is the share of the stage's steps that have
    been taken. A percentile ignores scale, so the weights stay the same until g = 0.5, where their order reverses.

    Source: ICLR 2026, OpenReview V4zln7XiJj.

    Provenance: third-party notes.

    Checked against: cases worked out from those notes.

    Where we differ: the weight is on the advantage, so it does not scale an auxiliary loss. The paper's sigmoid
    schedule for g gives the same weights, and is no option.

    Args:
        base: Another advantage, by name or as a table with options.
        low: The weight of the last task in the order.
        high: The weight of the first.
    """

    base: Nested = "grpo"
    low: NonNegativeFloat = 0.5
    high: NonNegativeFloat = 2.0

    def __post_init__(self) -> None:
        warn_if_refined(self.base)

    @property
    def needs(self) -> Needs:
        return Needs(groups=self.base.needs.groups, by_turn=self.base.needs.by_turn, check_recipe=_check_recipe)

    def __call__(self, trees: Sequence[Tree], run: RunContext) -> list[Any]:
        pairs = zip(trees, self.base.call(trees), strict=True)
        return [_scaled(advantages, self._weight(tree.task, run)) for tree, advantages in pairs]

    def _weight(self, task: str, run: RunContext) -> float:
        notes = run.memory[task].notes
        if _NOTE not in notes:
            raise ConfigError(f"The memory has forgotten the rank of task {task}. Raise memory.tasks.")
        direction = np.sign(run.steps - 2 * (run.step - 1))  # how a changes with R
        percentile = 0.5 + direction * (notes[_NOTE] - 0.5)
        return float(self.low + (self.high - self.low) * percentile)


def _scaled(advantages: Any, weight: float) -> Any:
    """Advantages by episode, turn or token, each times the weight."""
    if advantages is None:
        return None
    if hasattr(advantages, "__len__"):
        return [_scaled(each, weight) for each in advantages]
    return advantages * weight


def _check_recipe(recipe: RecipeInfo) -> None:
    if recipe.plugins["task_sampler"][0].name != "reasoning_trees":
        raise ConfigError('re_schedule weighs tasks by a survey of their trees. Set task_sampler="reasoning_trees".')
