import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt

from agentgym.core.replies import last_boxed
from agentgym.methods.tasks.companions import require
from agentgym.seams import (
    Assignment,
    ConfigError,
    Env,
    Episode,
    FloatArray,
    ModelOption,
    Needs,
    RecipeInfo,
    RunContext,
    Runner,
    Share,
    Task,
    Tree,
    derive_seed,
    gather,
)

_OPENING = "Here is a job in mathematics."
_POSE = (
    "This is an earlier problem:\n\n{}\n\nWrite a new problem that rests on other ideas, takes several steps and has "
    "one short answer. Put it between <problem> and </problem>, and do not solve it."
)
_SOLVE = "{}\n\nSolve this step by step, and put the final answer in \\boxed{{}}."


class PosedProblems(Env):
    """Takes one reply and pays nothing, since no one knows the answer to a problem that has just been posed."""

    blocking = False

    def step(self, action: Any) -> tuple[str, float, bool, bool, dict[str, Any]]:
        return "", 0.0, True, False, {}


@dataclass
class OpenSIR:
    """OpenSIR trains one model to pose new problems and to solve them, starting from one trivial problem.

        pool = pool + the posed problems whose solvability is above 0

    Each task is a problem from the pool, after which the sampler `pose_and_solve` has new ones posed and solved, and
    `opensir_reward` pays for both. The recipe's environment is used only for evaluation. The majority's answer counts
    as right and nothing checks it, so a mistake that most attempts share is reinforced.

    Source: github.com/EdinburghNLP/OpenSIR.

    Provenance: the authors' code.

    Checked against: cases worked out from a description of that code.

    Where we differ: the prompts, the first problem, the rule for joining the pool and `pool_size` are ours.

    Args:
        first_problem: What the pool begins with.
        pool_size: The most problems in the pool, which is embedded in every step. The oldest go first.
    """

    first_problem: str = "What is 1 + 1?"
    pool_size: PositiveInt = 1024
    state: list[str] = field(init=False)

    def __post_init__(self) -> None:
        if not self.first_problem.strip():
            raise ConfigError("task_sampler.first_problem is empty. Give a problem, however simple.")
        self.state = [self.first_problem]

    @property
    def needs(self) -> Needs:
        return Needs(state=True, observe=self._observe, check_recipe=_check_recipe)

    def __call__(self, tasks: Sequence[Task], count: int, step: int, seed: int) -> list[Assignment]:
        pool = tuple(self.state)
        drawn = np.random.default_rng(derive_seed(seed, "opensir", step)).integers(len(pool), size=count)
        made = [
            Task(f"pose-{step}-{number}", _OPENING, {"reference": pool[index], "pool": pool})
            for number, index in enumerate(drawn)
        ]
        return [Assignment(task, env=PosedProblems) for task in made]

    def _observe(self, trees: Sequence[Tree]) -> None:
        episodes = [episode for tree in trees for episode in tree.scored if not episode.replayed]
        solvable = [episode.notes["problem"] for episode in episodes if episode.seat == "proposer" and episode.success]
        self.state = list(dict.fromkeys([*self.state, *solvable]))[-self.pool_size :]


@dataclass(frozen=True)
class PoseAndSolve:
    """OpenSIR's sampler has the policy pose problems, and then solve each of them several times.

        p = the attempts that give the commonest answer / the attempts that give an answer

    The episodes have the seats "proposer" and "solver". A solver sees only its problem, and succeeds if it gives the
    commonest answer. The attempts at one problem make a subtree, and the proposals make another, so `tree_grpo` with
    `inter = 0` compares each with its like.

    Source: github.com/EdinburghNLP/OpenSIR.

    Provenance: the authors' code.

    Checked against: cases worked out from a description of that code.

    Where we differ: two answers agree if their last boxes hold the same text apart from spaces, and of equally common
    answers the first wins. Every attempt is trained on. The default of `samples` is ours.

    Args:
        samples: The problems that are posed for each task.
        attempts: The attempts at each problem.
    """

    samples: PositiveInt = 8
    attempts: PositiveInt = 8

    @property
    def needs(self) -> Needs:
        return Needs(group_size=self.samples * (1 + self.attempts), check_recipe=_check_recipe)

    async def __call__(self, runner: Runner) -> list[Episode]:
        groups = await gather([self._pose_and_solve(runner, number) for number in range(1, self.samples + 1)])
        return [group[0] for group in groups] + [solver for group in groups for solver in group[1:]]

    async def _pose_and_solve(self, runner: Runner, number: int) -> list[Episode]:
        """A proposal, and then the attempts at it."""
        assert runner.fields is not None
        played = await runner.run(str(number), guidance=_POSE.format(runner.fields["reference"]))
        proposer = replace(played, seat="proposer")
        inside, closing, _ = _reply(proposer).partition("<problem>")[2].partition("</problem>")
        problem = inside.strip()
        if not (problem and closing):
            return [proposer]
        request = _SOLVE.format(problem)
        attempts = await gather(
            [runner.run(f"{number}.{index}", subtree=number, guidance=request) for index in range(self.attempts)]
        )
        answers = ["".join((last_boxed(_reply(attempt)) or "").split()) for attempt in attempts]
        votes = Counter(filter(None, answers))
        majority = max(votes, key=votes.__getitem__, default=None)
        solvers = [
            replace(attempt, seat="solver", success=answer == majority, notes={"answer": answer})
            for attempt, answer in zip(attempts, answers, strict=True)
        ]
        lengths = [sum(len(turn.action.tokens) for turn in each.turns) for each in attempts if each.error is None]
        if not lengths:
            error = f"Every attempt at the posed problem failed: {attempts[0].error}"
            return [replace(proposer, ending="error", error=error), *solvers]
        notes = {
            "problem": problem,
            "attempts": self.attempts,
            "solve_rate": votes[majority] / votes.total() if majority else 0.0,
            "solution_tokens": fmean(lengths),
        }
        return [replace(proposer, notes=notes), *solvers]


@dataclass
class OpenSIRReward:
    """OpenSIR pays for problems that are new, long to solve and neither easy nor hopeless, and for agreeing answers.

        solvability = 1 - (1 - 1 / N) * |p - middle| / (high - middle)  if low <= p <= high, and otherwise 0
        diversity   = (1 - mean of the highest cosines to other problems) / 2
        proposer:   R = solvability + diversity + min(L, max_tokens) / max_tokens + format_weight
        solver:     R = agrees + format_weight

    p is the majority's share of the answers, middle is halfway from low to high, and N is how many of the rates
    k / attempts lie between those. L is the mean length of the solutions in tokens. A reply with no problem or no boxed
    answer gets 0. A proposer succeeds if its solvability is above 0.

    Source: github.com/EdinburghNLP/OpenSIR.

    Provenance: the authors' code.

    Checked against: cases worked out from a description of that code.

    Where we differ: the other problems are the pool and the proposals of the same task, and not of the whole step.

    Args:
        embedder: The model that embeds problems.
        low: The lowest p that is paid.
        high: The highest p that is paid.
        neighbours: How many of the highest cosines are averaged.
        max_tokens: The length of solutions beyond which a problem earns no more.
        format_weight: The reward for a reply of the right form.
    """

    embedder: ModelOption = "embedder"
    low: Share = 0.5
    high: Share = 0.9
    neighbours: PositiveInt = 5
    max_tokens: PositiveInt = 1000
    format_weight: NonNegativeFloat = 0.1
    _embedded_pool: tuple[object, asyncio.Future[FloatArray]] | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        if self.low >= self.high:
            raise ConfigError(f"opensir_reward pays rates from low={self.low} to high={self.high}. Raise high.")

    @property
    def needs(self) -> Needs:
        return Needs(check_recipe=self._check_recipe)

    async def __call__(self, tree: Tree, run: RunContext) -> Tree:
        episodes = tree.episodes
        if episodes[0].seat == "solver":
            tree = tree.with_rewards("agreement", [float(episode.success) for episode in episodes])
            return tree.with_rewards("format", [self.format_weight * bool(each.notes["answer"]) for each in episodes])
        posed = [episode for episode in episodes if "problem" in episode.notes]
        problems = [episode.notes["problem"] for episode in posed]
        diversities = await self._diversities(problems, run.task(tree.task)["pool"], run.step) if posed else []
        paid = {}
        for episode, diversity in zip(posed, diversities, strict=True):
            parts = {
                "solvability": self._solvability(episode.notes["solve_rate"], episode.notes["attempts"]),
                "diversity": diversity,
                "length": min(episode.notes["solution_tokens"] / self.max_tokens, 1.0),
                "format": self.format_weight,
            }
            rewards = {**episode.outcome_rewards, **parts}
            paid[episode] = replace(episode, outcome_rewards=rewards, success=parts["solvability"] > 0)
        return replace(tree, episodes=tuple(paid.get(episode, episode) for episode in episodes))

    def _paid_rates(self, attempts: int) -> int:
        return sum(self.low <= agreeing / attempts <= self.high for agreeing in range(attempts + 1))

    def _solvability(self, rate: float, attempts: int) -> float:
        if not self.low <= rate <= self.high:
            return 0.0
        middle = (self.low + self.high) / 2
        return 1 - (1 - 1 / self._paid_rates(attempts)) * abs(rate - middle) / (self.high - middle)

    async def _diversities(self, problems: Sequence[str], pool: Sequence[str], step: int) -> list[float]:
        if self._embedded_pool is None or self._embedded_pool[0] != (step, pool):  # once for all the step's groups
            self._embedded_pool = ((step, pool), asyncio.ensure_future(self.embedder.embed(list(pool))))
        known = await self._embedded_pool[1]
        new = await self.embedder.embed(problems)
        diversities = []
        for index, vector in enumerate(new):
            cosines = np.concatenate([known @ vector, np.delete(new @ vector, index)])
            diversities.append(float(1 - np.sort(cosines)[-self.neighbours :].mean()) / 2)
        return diversities

    def _check_recipe(self, recipe: RecipeInfo) -> None:
        _check_recipe(recipe)
        sampler = recipe.plugins["sampler"][0].call
        if not self._paid_rates(sampler.attempts):
            raise ConfigError(
                f"With sampler.attempts={sampler.attempts} no rate lies from {self.low} to {self.high}, so no problem "
                "could be solvable. Raise sampler.attempts."
            )


def _reply(episode: Episode) -> str:
    return episode.turns[-1].action.messages[0].content if episode.turns and episode.error is None else ""


def _check_recipe(recipe: RecipeInfo) -> None:
    require(recipe, "opensir", "task_sampler", OpenSIR)
    require(recipe, "opensir", "sampler", PoseAndSolve)
    require(recipe, "opensir", "rewards", OpenSIRReward)
