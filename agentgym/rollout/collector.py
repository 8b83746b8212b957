"""Collects a tree for each task, with every episode moving at its own pace."""

import asyncio
import copy
import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from agentgym.agents.agent import Agent
from agentgym.agents.model_agent import ModelAgent
from agentgym.agents.scripted import NoOracle
from agentgym.base.concurrency import gather
from agentgym.base.seeds import derive_seed
from agentgym.core.assignments import Assignment
from agentgym.core.tasks import Task
from agentgym.core.tree import Episode, Tree
from agentgym.gym.env import Env
from agentgym.rollout.assigned import env_for
from agentgym.rollout.contexts import load_context
from agentgym.rollout.env_info import EnvInfo
from agentgym.rollout.runner import TaskRunner
from agentgym.rollout.scaffolds import load_scaffold
from agentgym.rollout.seats import episodes_by_seat
from agentgym.rollout.settings import RolloutSettings
from agentgym.rollout.task_setup import TaskSetup
from agentgym.seams import Runner, Sampler


class Collector:
    """Plays tasks with one agent and one sampler.

    Args:
        on_episode: Called as soon as an episode ends, with a tree that holds that episode alone.
    """

    def __init__(
        self,
        make_env: Callable[[], Env],
        agent: Agent,
        sampler: Sampler,
        settings: RolloutSettings,
        env: EnvInfo | None = None,
        on_episode: Callable[[Tree], None] | None = None,
    ) -> None:
        self._agent = agent
        self._sampler = sampler
        self._settings = settings
        self._manage_context = load_context(settings)
        self._scaffold = load_scaffold(settings)
        self._env = env or EnvInfo()
        if self._env.shows_images and isinstance(agent, ModelAgent):
            agent.chat.check_sees_images()
        self._make_env = make_env
        self._on_episode = on_episode
        self._trees_at_once = settings.concurrency  # bounded as well as episodes, since each may hold forks

    def with_sampler(self, sampler: Sampler) -> "Collector":
        """The same with another sampler. It plays in this process."""
        return Collector(self._make_env, self._agent, sampler, self._settings, self._env)

    async def collect(
        self,
        tasks: Sequence[str | Assignment],
        *,
        seed: int = 0,
        step: int = 0,
        on_tree: Callable[[Tree], None] | None = None,
    ) -> list[Tree]:
        """A tree for each task id, in their order. Cancelling it closes every environment that it opened."""
        trees: dict[int, Tree] = {}

        def keep(index: int, tree: Tree) -> None:
            trees[index] = tree
            if on_tree is not None:
                on_tree(tree)

        await self.play_all(tasks, seed=seed, step=step, keep=keep)
        return [trees[index] for index in range(len(tasks))]

    async def play_all(
        self,
        tasks: Sequence[str | Assignment],
        *,
        seed: int = 0,
        step: int = 0,
        keep: Callable[[int, Tree], None] | None = None,
    ) -> None:
        """Play every task, and hold on to no tree. `keep` is given each, with the index of its task."""
        slots = asyncio.Semaphore(self._settings.concurrency)
        times_played: Counter[str] = Counter()
        queue = iter(enumerate(tasks))

        async def work() -> None:
            for index, task in queue:
                id = task if isinstance(task, str) else task.task.id
                times_played[id] += 1  # a task that comes twice in a step must not be played the same way twice
                task_seed = derive_seed(seed, step, id, times_played[id]) % 2**32  # the widest that libraries take
                if isinstance(task, str):
                    tree = await self.play(task, task_seed, step, slots)
                else:
                    tree = await self._play_assigned(task, task_seed, step, slots)
                if keep is not None:
                    keep(index, tree)

        await gather([work() for _ in range(min(len(tasks), self._trees_at_once))])

    async def play_rounds(
        self, tasks: Sequence[str], rounds: int, seed: int, done: Mapping[tuple[str, int], Tree] | None = None
    ) -> list[Tree]:
        """Play every task once in each round, in place of the sampler, and let the scaffold learn after each.

        It learns only between rounds, so the result does not depend on which episode ends first.

        Args:
            done: Trees of one episode that need not be played again, by their task and their round.
        """
        assert self._scaffold is not None
        assert self._scaffold.needs.observe is not None
        done = done or {}
        by_round = []
        for number in range(rounds):
            once = copy.copy(self)
            once._sampler = functools.partial(_play_sample, number)
            fresh = iter(await once.collect([task for task in tasks if (task, number) not in done], seed=seed))
            trees = [done.get((task, number)) or next(fresh) for task in tasks]
            self._scaffold.needs.observe(trees)
            by_round.append(trees)
        return [
            replace(own[0], episodes=tuple(episode for tree in own for episode in tree.episodes))
            for own in zip(*by_round, strict=True)
        ]

    async def play(self, task: str, seed: int, step: int, slots: asyncio.Semaphore) -> Tree:
        """One tree, from the task's own seed. Each episode in play takes a slot."""
        return await self._play_here(self._make_env, self._env, task, seed, step, slots)

    async def play_oracle(self, task: Task, seed: int) -> Episode | None:
        """The reference solution from the reset with that seed, or None if there is none. It plays in this process."""
        make_env, info = env_for(Assignment(task), self._make_env, self._env)
        setup = TaskSetup(info.off_the_loop(make_env), self._agent, self._settings, task.id, seed)
        try:
            return await TaskRunner(setup, asyncio.Semaphore()).run_oracle()
        except NoOracle:
            return None

    async def _play_assigned(self, assignment: Assignment, seed: int, step: int, slots: asyncio.Semaphore) -> Tree:
        make_env, info = env_for(assignment, self._make_env, self._env)
        return await self._play_here(make_env, info, assignment.task.id, seed, step, slots, assignment.guidance)

    async def _play_here(
        self,
        make_env: Callable[[], Env],
        info: EnvInfo,
        task: str,
        seed: int,
        step: int,
        slots: asyncio.Semaphore,
        guidance: str = "",
    ) -> Tree:
        env = info.name_for(task)
        new_env = info.off_the_loop(make_env)
        setup = TaskSetup(new_env, self._agent, self._settings, task, seed, self._manage_context, step, guidance)
        if info.tasks.has(task):
            setup.fields = info.tasks.by_id(task)
        setup.scaffold = self._scaffold.call if self._scaffold else None

        def tree_of(played: Sequence[Episode]) -> Tree:
            return Tree(env, task, tuple(episodes_by_seat(played, setup.learners)), step, seed)

        def report(episode: Episode) -> None:
            if self._on_episode is not None:
                self._on_episode(tree_of([episode]))

        return tree_of(await self._sampler(TaskRunner(setup, slots, report)))


async def _play_sample(number: int, runner: Runner) -> list[Episode]:
    return [await runner.run(str(number), subtree=number)]
