"""Trees that the policy plays."""

import inspect
import itertools
import queue
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from agentgym.agents.roles.settings import POLICY
from agentgym.base.concurrency import Running
from agentgym.base.errors import ConfigError
from agentgym.base.seeds import derive_seed
from agentgym.core.assignments import Assignment
from agentgym.core.tree import Episode, Tree, Usage
from agentgym.methods.samplers.chain import ChainSampler
from agentgym.rollout.collector import Collector
from agentgym.rollout.env_info import EnvInfo
from agentgym.seams import Chosen, RunContext, Sampler, TaskSampler
from agentgym.trainers.engines import Engine
from agentgym.trainers.progress import Progress
from agentgym.trainers.recipes.recipe import Recipe
from agentgym.trainers.sources.memory import RunMemory
from agentgym.trainers.sources.source import TreeSource

OnTree = Callable[[Tree], None]


async def _awaited(tasks: Awaitable[Chosen]) -> Chosen:
    return await tasks


@dataclass
class PlayedTrees(TreeSource):
    """Trees that the policy plays, either when they are needed or some steps ahead of the update.

    A step trains on its own tasks and on all of them, so a slow episode is waited for and never left out.
    """

    recipe: Recipe
    task_sampler: TaskSampler
    task_seed: int
    env: EnvInfo
    collector: Collector
    engine: Engine
    progress: Progress
    run: RunContext
    memory: RunMemory | None = None
    on_finished: Callable[[list[Tree], int], None] | None = None
    """Is given a step's trees and its number as the trees finish, while the others are still played."""
    _playing: dict[int, Running[list[Tree]]] = field(default_factory=dict)
    _made: list[str] = field(default_factory=list)
    """The ids of the tasks that plug-ins have made in this step."""
    _to_remember: list[Tree] = field(default_factory=list)
    _latest: tuple[Sequence[str | Assignment], int] = ((), 0)
    """The tasks that were last played for a step, and that step."""

    def __post_init__(self) -> None:
        self._tasks = self.env.tasks.split("train")
        self.run._play = self._play_on_the_side
        self.run._play_oracle = self._play_oracle

    def trees(self, step: int) -> list[Tree]:
        played = self._played(step)
        if self.memory is None:
            return played
        return [*self._joined(played), *self.memory.replayed_groups(played, self.recipe.seed, self.env)]

    def _joined(self, played: list[Tree]) -> list[Tree]:
        """Each group with any remembered episodes that the recipe adds to it."""
        if self.memory is None:
            return played
        self._to_remember += played
        return [self.memory.with_replays(tree) for tree in played]

    def finish_step(self) -> None:
        if self.memory is not None:
            self.memory.remember(self._to_remember)
            self._to_remember = []

    def _played(self, step: int) -> list[Tree]:
        for id in self._made:
            self.run._tasks.pop(id, None)
        self._made = []
        with self.progress.doing(f"Step {step}, playing") as tick:
            if self.on_finished:
                return self._streamed(step, tick, self.on_finished)
            if self.recipe.staleness:
                return self._played_ahead(step)
            return self.engine.run(self._play(self._draw(), step, tick))

    def more(self, step: int) -> Iterator[list[Tree]]:
        for number in itertools.count(1):
            seed = derive_seed(self.recipe.seed, "round", number)
            with self.progress.doing(f"Step {step}, playing more") as tick:
                trees = self.engine.run(self.collector.collect(self._draw(), seed=seed, step=step, on_tree=tick))
            yield self._joined(trees)

    def again(self, collector: Collector) -> list[Tree]:
        """The latest step's tasks from the same resets, as another collector plays them."""
        tasks, step = self._latest
        trees = self.engine.run(collector.collect(tasks, seed=self.recipe.seed, step=step))
        self._count_under_policy(trees)
        return trees

    def close(self) -> None:
        while self._playing:
            _, playing = self._playing.popitem()
            playing.stop()

    def _draw(self) -> list[str | Assignment]:
        self.draws += 1
        tasks = self.task_sampler(self._tasks, self.recipe.tasks_per_step, self.draws, self.task_seed)
        return self._to_play(self.engine.run(_awaited(tasks)) if inspect.isawaitable(tasks) else tasks)

    def _draw_ids(self) -> list[str]:
        """A checkpoint holds only the ids of the tasks that are played ahead."""
        tasks = self._draw()
        ids = [task for task in tasks if isinstance(task, str)]
        if len(ids) < len(tasks):
            raise ConfigError("The task sampler makes or changes tasks, which cannot be played ahead. Set staleness=0.")
        return ids

    def _to_play(self, tasks: Chosen) -> list[str | Assignment]:
        return [self._registered(task if isinstance(task, Assignment) else Assignment(task)) for task in tasks]

    def _registered(self, assignment: Assignment) -> str | Assignment:
        """An ordinary task is played by its id. A new one becomes known to `run.task`."""
        task = assignment.task
        if not self.env.tasks.has(task.id):
            self.run._tasks[task.id] = task
            self._made.append(task.id)
            return assignment
        if assignment.env is not None:
            raise ConfigError(f'A task for another environment has the id "{task.id}" of one of the run\'s. Rename it.')
        return assignment if assignment.guidance else task.id

    async def _play_on_the_side(self, tasks: Chosen, sampler: int | Sampler, seed: int) -> list[Tree]:
        collector = self.collector.with_sampler(ChainSampler(sampler) if isinstance(sampler, int) else sampler)
        own_seed = derive_seed(self.task_seed, "on the side", self.run.step, seed)
        trees = await collector.collect(self._to_play(tasks), seed=own_seed, step=self.run.step)
        self._count_under_policy(trees)
        return trees

    def _count_under_policy(self, trees: Sequence[Tree]) -> None:
        for action in (node for tree in trees for node in tree.nodes() if node.kind == "action" and node.usage):
            self.run.models[POLICY]._find_role().count(cast(Usage, action.usage))

    async def _play_oracle(self, tree: Tree) -> Episode | None:
        """None if the environment has no oracle, or if the task was made for another environment."""
        is_known = self.env.tasks.has(tree.task)
        if not is_known and (self.env.mixed or tree.env != self.env.name_for(tree.task)):
            return None
        return await self.collector.play_oracle(self.run.task(tree.task), tree.seed)

    def _play(
        self, tasks: Sequence[str | Assignment], step: int, on_tree: OnTree | None
    ) -> Coroutine[Any, Any, list[Tree]]:
        self._latest = (tasks, step)
        return self.collector.collect(tasks, seed=self.recipe.seed, step=step, on_tree=on_tree)

    def _played_ahead(self, step: int) -> list[Tree]:
        furthest = min(step + self.recipe.staleness, self.last_step)
        for later in range(step, furthest + 1):
            if later not in self._playing:
                tasks = self.drawn_ahead.get(str(later)) or self._draw_ids()  # a resumed run has drawn them already
                self.drawn_ahead[str(later)] = tasks
                self._playing[later] = Running(self._play(tasks, later, None))
        trees = self._playing[step].future.result()
        del self._playing[step]
        del self.drawn_ahead[str(step)]
        return trees

    def _streamed(self, step: int, tick: OnTree, on_finished: Callable[[list[Tree], int], None]) -> list[Tree]:
        finished: queue.SimpleQueue[Tree | None] = queue.SimpleQueue()  # None comes last
        playing = self._playing[step] = Running(self._play(self._draw(), step, finished.put))
        playing.future.add_done_callback(lambda _: finished.put(None))
        over = False
        while not over:
            arrived = [finished.get()]
            arrived += [finished.get() for _ in range(finished.qsize())]
            over = arrived[-1] is None
            if over:
                playing.future.result()  # a failure is raised before any more work is done
            trees = [tree for tree in arrived if tree is not None]
            for tree in trees:
                tick(tree)
            on_finished(trees, step)
        return self._playing.pop(step).future.result()
