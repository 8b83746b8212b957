"""Gymnasium wrappers round an environment: forking and driving them without losing one."""

import copy
from typing import Any, Self, TypeVar

import gymnasium
import numpy as np

from agentgym.base.errors import ConfigError, ForkError, describe
from agentgym.core.messages import Action, observation_entry, observation_messages
from agentgym.gym.env import Env, Start, Step
from agentgym.gym.grading import finite

AnyEnv = TypeVar("AnyEnv", bound=gymnasium.Env[Any, Any])


def fork(env: AnyEnv) -> AnyEnv:
    """Fork an environment together with its Gymnasium wrappers, or raise `ForkError`."""
    if isinstance(env, Env):
        return env.fork()
    inner = env.unwrapped
    if not isinstance(inner, Env):
        raise ForkError(f"{type(inner).__name__} is not an agentgym.Env, so it has no fork().")
    inner_fork = inner.fork()
    try:
        return copy.deepcopy(env, {id(inner): inner_fork, id(inner.spec): inner.spec})
    except Exception as error:
        inner_fork.close()
        raise ForkError(
            f"A wrapper in {env} could not be copied ({describe(error)}). Fork first, then wrap each fork."
        ) from error


class _Wrapped(Env):
    """Gives a stack of wrappers, which has only sync methods, the whole contract."""

    def __init__(self, outer: gymnasium.Env[Any, Any], inner: Env) -> None:
        self.outer = outer
        self.inner = inner
        self.spec = inner.spec
        self.tasks = inner.tasks
        self.shows_images = inner.shows_images
        self.replayable = inner.replayable
        self.reward_floors = inner.reward_floors
        self._copy_attributes()

    def _copy_attributes(self) -> None:
        """Bring up to date the attributes that a reset or a step may change."""
        for name in ("system_prompt", "tools", "examples", "forkable", "reads_reasoning", "task", "_np_random"):
            setattr(self, name, getattr(self.inner, name, None))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        start = self.outer.reset(seed=seed, options=options)
        self._copy_attributes()
        return start

    def step(self, action: Action) -> Step:
        observation, reward, terminated, truncated, info = self.outer.step(action)
        self._copy_attributes()
        if "messages" in info and isinstance(observation, str):  # a wrapper may have changed the text that they split
            info["messages"] = list(map(observation_entry, observation_messages(observation, info)))
        if truncated:
            info.setdefault("success", False)  # a wrapper's time limit knows nothing of success
        return observation, finite("step", reward), terminated, truncated, info

    def fork(self) -> Self:
        outer = fork(self.outer)
        assert isinstance(outer.unwrapped, Env)
        return type(self)(outer, outer.unwrapped)

    def close(self) -> None:
        self.outer.close()

    def oracle(self) -> Action:
        return self.inner.oracle()

    def random_action(self, rng: np.random.Generator) -> Action:
        return self.inner.random_action(rng)


def innermost(env: Env) -> Env:
    """The environment inside any Gymnasium wrappers."""
    return env.inner if isinstance(env, _Wrapped) else env


def as_env(env: object) -> Env:
    """The environment itself, or an adapter if it is inside Gymnasium wrappers."""
    if isinstance(env, Env):
        return env
    if isinstance(env, gymnasium.Wrapper) and isinstance(env.unwrapped, Env):
        return _Wrapped(env, env.unwrapped)
    raise ConfigError(f"{type(env).__name__} is not an environment. Subclass agentgym.Env or agentgym.ToolEnv.")
