import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np
from pydantic import PositiveInt

from agentgym.methods.baselines import is_flat
from agentgym.methods.tasks.companions import require
from agentgym.seams import (
    ConfigError,
    Episode,
    InfrastructureError,
    Needs,
    RecipeInfo,
    RunContext,
    Task,
    Tree,
    derive_seed,
    gather,
)

_KINDS = ("deduction", "abduction", "induction")
_JOBS = tuple(itertools.product(("propose", "solve"), _KINDS))
_MALFORMED = -1.0
_WRONG = -0.5
_EPS = 1e-8


@dataclass
class AbsoluteZero:
    """Absolute Zero trains one model to propose puzzles about programs and to solve them, with no outside data.

        pool = pool + the valid proposals of each step

    Each of three kinds has a pool: finding a program's output, finding an input that gives an output, and writing a
    program from examples. A step's tasks go in turn to proposing and to solving each kind. A proposer sees earlier
    puzzles of its kind, or for the third kind one program of the other two. A solver gets a puzzle from the pool. It
    plays `ProgramPuzzles-v0`, with the reward `absolute_zero_reward` and the advantage `task_relative`.

    Source: arXiv 2505.03335.

    Provenance: the authors' code.

    Checked against: cases worked out from a description of that code.

    Where we differ: the pools begin with a few of the environment's own puzzles. A proposal joins its pool after the
    step, and every draw from a pool is uniform. The prompts, the rules for a valid program and `pool_size` are ours.

    Args:
        references: How many earlier puzzles a proposer sees, which is also how many each pool begins with.
        pool_size: The most puzzles in a pool. The oldest go first.
    """

    references: PositiveInt = 6
    pool_size: PositiveInt = 4096
    state: dict[str, list[dict[str, Any]]] = field(init=False, default_factory=dict)

    @property
    def needs(self) -> Needs:
        return Needs(state=True, observe=self._observe, check_tasks=_check_tasks, check_recipe=_check_recipe)

    def __call__(self, tasks: Sequence[Task], count: int, step: int, seed: int) -> list[Task]:
        if not self.state:
            for kind in _KINDS:
                self.state[kind] = [task["puzzle"] for task in tasks if task["kind"] == kind][: self.references]
        rng = np.random.default_rng(derive_seed(seed, "absolute zero", step))
        made = []
        for number in range((step - 1) * count, step * count):
            role, kind = _JOBS[number % len(_JOBS)]
            pool = self.state[kind]
            if (role, kind) == ("propose", "induction"):
                pool = self.state["deduction"] + self.state["abduction"]
            drawn = [pool[index] for index in rng.permutation(len(pool))[: self.references]]
            fields = {"role": role, "kind": kind, "puzzle": drawn[0], "references": drawn}
            made.append(Task(f"{role}-{kind}-{number}", "", fields))
        return made

    def _observe(self, trees: Sequence[Tree]) -> None:
        for episode in (episode for tree in trees for episode in tree.scored if not episode.replayed):
            if puzzle := _noted(episode, "puzzle"):
                pool = self.state[episode.notes["kind"]]
                if puzzle not in pool:
                    pool.append(puzzle)
                    del pool[: -self.pool_size]


@dataclass(frozen=True)
class AbsoluteZeroReward:
    """Absolute Zero pays a proposer for puzzles that the policy solves only sometimes.

        proposer: R = 1 - p if 0 < p < 1, and otherwise -0.5
        solver:   R = 1 if it is right, and otherwise -0.5

    p is the policy's rate of success on the proposed puzzle, in attempts that are not trained on. A malformed reply,
    or a proposal that is not valid, gets -1. R replaces the environment's outcome.

    Source: arXiv 2505.03335.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Args:
        attempts: How many attempts measure p.
    """

    attempts: PositiveInt = 8

    def __post_init__(self) -> None:
        if self.attempts < 2:
            raise ConfigError("One attempt gives a rate of 0 or 1, so no proposal could earn anything. Raise attempts.")

    @property
    def needs(self) -> Needs:
        return Needs(check_recipe=lambda recipe: require(recipe, "absolute-zero", "task_sampler", AbsoluteZero))

    async def __call__(self, tree: Tree, run: RunContext) -> Tree:
        task = run.task(tree.task)
        rewards = await gather([self._reward(task, index, episode, run) for index, episode in enumerate(tree.episodes)])
        job = {"role": task["role"], "kind": task["kind"]}
        unpaid = [replace(episode, outcome_rewards={}, notes={**episode.notes, **job}) for episode in tree.episodes]
        return replace(tree, episodes=tuple(unpaid)).with_rewards(task["role"], rewards)

    async def _reward(self, task: Task, index: int, episode: Episode, run: RunContext) -> float:
        if not _noted(episode, "well_formed"):
            return _MALFORMED
        if task["role"] == "solve":
            return 1.0 if episode.success else _WRONG
        fields = {"role": "solve", "kind": task["kind"], "puzzle": _noted(episode, "puzzle")}
        [attempts] = await run.play([Task(f"{task.id}-trial-{index}", "", fields)], self.attempts)
        if not attempts.scored:
            raise InfrastructureError(f"Every attempt at a proposed puzzle failed: {attempts.episodes[0].error}")
        rate = fmean(attempt.success for attempt in attempts.scored)
        return 1 - rate if 0 < rate < 1 else _WRONG


def task_relative(trees: Sequence[Tree]) -> list[list[float]]:
    """Task-relative REINFORCE++ standardises rewards over the step, apart for each role and kind of task.

        A = (R - mean(R)) / sqrt(var(R) + 1e-8)

    The mean and the sample variance are over tokens, so a long episode counts more. Episodes are pooled by their notes
    `role` and `kind`, and those that have neither make one pool. One episode for each task is enough.

    Source: arXiv 2505.03335.

    Provenance: the authors' code.

    Checked against: the authors' code, and verl.
    """
    pools: dict[tuple[Any, Any], list[Episode]] = defaultdict(list)
    for episode in (episode for tree in trees for episode in tree.episodes):
        pools[episode.notes.get("role"), episode.notes.get("kind")].append(episode)
    advantages: dict[Episode, float] = {}
    for pool in pools.values():
        lengths = [sum(len(turn.action.tokens) for turn in episode.turns) for episode in pool]
        by_token = np.repeat([episode.reward for episode in pool], lengths)
        if not is_flat(by_token):
            mean = by_token.mean()
            deviation = np.sqrt(by_token.var(ddof=1) + _EPS)
            advantages |= {episode: float((episode.reward - mean) / deviation) for episode in pool}
    return [[advantages.get(episode, 0.0) for episode in tree.episodes] for tree in trees]


def _noted(episode: Episode, name: str) -> Any:
    """What the environment noted when it graded the episode, or None if it never did."""
    return episode.turns[-1].notes.get(name) if episode.turns else None


def _check_tasks(tasks: Sequence[Task]) -> None:
    if not all("puzzle" in task and task.get("kind") in _KINDS for task in tasks):
        raise ConfigError("absolute_zero makes puzzles that this environment cannot play. Set env=ProgramPuzzles-v0.")


def _check_recipe(recipe: RecipeInfo) -> None:
    require(recipe, "absolute-zero", "rewards", AbsoluteZeroReward)
    if recipe.group_size == 1 and recipe.tasks_per_step < 2 * len(_JOBS):
        raise ConfigError(
            f"absolute_zero compares episodes within each of {len(_JOBS)} pools, and a pool of one teaches nothing. "
            f"Set tasks_per_step to {2 * len(_JOBS)} or more."
        )
