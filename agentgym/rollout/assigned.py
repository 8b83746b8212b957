"""Finds the environment that plays an `Assignment`."""

from collections.abc import Callable
from dataclasses import replace

from agentgym.base.errors import ConfigError
from agentgym.core.assignments import Assignment
from agentgym.core.tasks import Tasks
from agentgym.gym.env import Env
from agentgym.gym.registry import env_factory
from agentgym.gym.wrappers import innermost
from agentgym.rollout.env_info import EnvInfo


def env_for(assignment: Assignment, make_env: Callable[[], Env], info: EnvInfo) -> tuple[Callable[[], Env], EnvInfo]:
    """What makes its environments, and what is known of them, given the same for the run's own."""
    task = assignment.task
    if assignment.env is None and info.tasks.has(task.id):
        return make_env, info
    if assignment.env is None and info.mixed:
        raise ConfigError(f'The task "{task.id}" is new, so a mix cannot tell which part plays it. Name its env.')
    if assignment.env is not None:
        make_env = env_factory(assignment.env, dict(assignment.env_options))
        info = EnvInfo(
            assignment.env if isinstance(assignment.env, str) else getattr(assignment.env, "__name__", "made")
        )
    tasks = Tasks([task])

    def make_with_the_task() -> Env:
        env = make_env()
        env._run_tasks = tasks
        innermost(env)._run_tasks = tasks
        return env

    return make_with_the_task, replace(info, tasks=tasks)
