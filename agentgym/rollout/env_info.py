"""Looks an environment over once, so that a run that cannot work stops before a model loads."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from agentgym.agents.roles.finding import check_roles
from agentgym.base.errors import ForkError
from agentgym.core.tasks import Tasks, task_images
from agentgym.gym.env import Env, make_in_thread, tasks_of
from agentgym.gym.mix import Mix
from agentgym.gym.snapshots import cannot_branch
from agentgym.gym.wrappers import innermost
from agentgym.seams import Needs


@dataclass(frozen=True)
class EnvInfo:
    name: str = ""
    tasks: Tasks = field(default_factory=lambda: Tasks(()))
    blocking: bool = True
    mixed: bool = False
    shows_images: bool = False

    def name_for(self, task: str) -> str:
        """A tree names its part of a mix here, since the ids of ordinary tasks may hold a slash too."""
        return f"{self.name}/{task.partition('/')[0]}" if self.mixed else self.name

    def off_the_loop(self, make_env: Callable[[], Env]) -> Callable[[], Awaitable[Env]]:
        """`make_env` as a coroutine function, which makes an environment that blocks in a thread."""

        async def new_env() -> Env:
            return await make_in_thread(make_env) if self.blocking else make_env()

        return new_env


def inspect_env(make_env: Callable[[], Env], sampler_needs: Needs | None = None) -> EnvInfo:
    with contextlib.closing(make_env()) as env:
        return look_over(env, sampler_needs or Needs())


def look_over(env: Env, needs: Needs) -> EnvInfo:
    inner = innermost(env)
    check_roles(inner)
    if needs.forks and isinstance(inner, Mix):
        for part in inner.parts.values():
            inspect_env(part.make, needs)
    elif needs.forks:
        _check_branches(env)
    if needs.check_env:
        needs.check_env(env)
    name = env.spec.id if env.spec else type(env).__name__
    tasks = tasks_of(env)
    shows_images = env.shows_images or any(map(task_images, tasks))
    return EnvInfo(name, tasks, env.blocking, isinstance(inner, Mix), shows_images)


def _check_branches(env: Env) -> None:
    """An environment whose reset asks a model is not tried, since the run's models are not loaded yet."""
    if env.forkable and not innermost(env)._gym_asks_models:
        env.reset(seed=0)
        env.fork().close()
    elif not (env.forkable or env.replayable):
        advice = getattr(innermost(env), "_fork_advice", "")
        raise ForkError(f"{cannot_branch(env)} {advice}".rstrip())
