"""An environment that is lent to another trainer, which asks for its episodes one by one."""

import contextlib
from collections import ChainMap
from collections.abc import Mapping
from typing import Any, cast

from agentgym.agents.agent import Agent
from agentgym.agents.roles import active
from agentgym.agents.roles.role import Role
from agentgym.agents.roles.roles import Roles
from agentgym.base.errors import ConfigError, warn_once
from agentgym.base.seeds import derive_seed
from agentgym.core.parts import by_part
from agentgym.core.tasks import Task
from agentgym.gym.players.seating import Seating
from agentgym.gym.registry import EnvSource, env_factory
from agentgym.rollout.env_info import inspect_env
from agentgym.rollout.settings import RolloutSettings
from agentgym.rollout.task_setup import TaskSetup


class LentEnv:
    """What makes the episodes, and the models that they may ask for. `trainer` is the library's name, for errors."""

    def __init__(
        self, trainer: str, env: EnvSource, env_options: Mapping[str, Any] | None, models: Mapping[str, Any] | None
    ) -> None:
        self.trainer = trainer
        self.roles = Roles(models or {})
        with self.in_play():
            self.make_env = env_factory(env, dict(env_options or {}))
            self.info = inspect_env(self.make_env)
        if self.info.shows_images:
            raise self.refusal("shows pictures")

    def in_play(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds an episode, which then finds this environment's models even while another's are in use.

        Episodes overlap, and the end of one must not take the roles from the rest, so each has its own view of them.
        """
        view = ChainMap(self.roles.by_name)
        return active.using(cast("dict[str, Role]", view))

    def task_setup(self, agent: Agent, settings: RolloutSettings, task: str, seed: int) -> TaskSetup:
        return TaskSetup(self.info.off_the_loop(self.make_env), agent, settings, task, seed)

    def splits(self) -> dict[str, list[Task]]:
        """The tasks of "train", and those of "heldout" if there are any."""
        splits = {name: list(self.info.tasks.split(name)) for name in ("train", "heldout")}
        if not splits["train"]:
            raise ConfigError(f"Every task of {self.info.name} is held out. Give it some tasks to train on.")
        if by_part(splits["train"]):
            warn_once(
                f"{self.trainer} draws every row equally often, so the weights of the mix have no effect. "
                "To change the proportions, leave out or repeat rows."
            )
        return {name: tasks for name, tasks in splits.items() if tasks}

    def check_has_one_seat(self, seating: Seating | None) -> None:
        if seating is not None and len(seating.learners) > 1:
            raise self.refusal("has the model play several seats", "Name an opponent in env_options")

    def refusal(self, what: str, remedy: str = "") -> ConfigError:
        advice = f"{remedy}, or use agentgym.train." if remedy else "Use agentgym.train."
        return ConfigError(f"{self.info.name} {what}, which the adapter for {self.trainer} does not support. {advice}")


def task_seed(seed: int, task: Task) -> int:
    """The seed of every episode of a task, so that a group begins alike. `agentgym.collect` uses the same."""
    return derive_seed(seed, 0, task.id, 1) % 2**32
