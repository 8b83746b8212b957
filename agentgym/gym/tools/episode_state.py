"""Runs a method of a `ToolEnv` with the episode's state: in that state's thread, or on a copy in a worker process."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from agentgym.base.concurrency import is_async
from agentgym.base.isolation import call_isolated
from agentgym.gym.env import Env

_STAYS_IN_PARENT = ("_setup", "_thread", "tasks", "_run_tasks", "spec", "_transcript", "_gym_user")


async def call_in_worker(env: Env, call: Callable[[Env], Any], timeout: float | None) -> Any:
    """Make the call on a copy of the episode, which then takes the state that the call left."""
    state = {name: value for name, value in vars(env).items() if name not in _STAYS_IN_PARENT}
    text, state = await call_isolated(functools.partial(_call_on_state, type(env), state, call), timeout)
    kept = {name: vars(env)[name] for name in (*_STAYS_IN_PARENT, *env.shared) if name in vars(env)}
    env.__dict__ = state | kept
    return text


def _call_on_state(cls: type[Env], state: dict[str, Any], call: Callable[[Env], Any]) -> Any:
    """In a worker: make a call on a copy of the episode, and send back its text and the state that it leaves."""
    env = object.__new__(cls)
    env.__dict__ = state
    state["tasks"] = None  # too large to send with every call; without this it would be the default tasks
    text = call(env)

    async def later() -> tuple[Any, dict[str, Any]]:
        return await text, state

    return (text, state) if not inspect.isawaitable(text) else later()


def where_the_state_is(method: Callable[..., Any]) -> Callable[..., Any]:
    """Whoever calls a sync method, it runs in the thread of `setup` and the tools, as it does in training."""

    @functools.wraps(method)
    def moved(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(method, self, *args, **kwargs)
        return call() if is_async(self.setup) else self._thread.call(call)

    return moved
