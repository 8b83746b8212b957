"""Adds a last turn to any environment, in which the agent says how sure it is that it succeeded."""

import copy
import re
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from agentgym.base.errors import ConfigError
from agentgym.core.messages import Action, Message, observation_info, observation_text
from agentgym.gym.env import Env, Start, Step, not_running, tasks_of
from agentgym.gym.registry import env_factory
from agentgym.gym.steps import StepResult, read_step
from agentgym.gym.wrappers import innermost

_QUESTION = "How likely is it that you solved the task? Reply with only a number from 0 to 1."
_NUMBER = re.compile(r"(\d+(?:\.\d+)?|\.\d+) ?(%?)\.?")
_SHARED_ATTRIBUTES = ("system_prompt", "tools", "examples", "forkable", "reads_reasoning")


class Confidence(Env):
    """The inner environment is played to its end. Its last observation is withheld, since it may show the result.

    Args:
        inner: The id of the environment whose tasks are played.
        options: Keywords for that environment.
    """

    def __init__(self, inner: str = "Lookup-v1", options: Mapping[str, Any] | None = None) -> None:
        self._inner = env_factory(inner, dict(options or {}))()
        self.tasks = tasks_of(self._inner)
        self.replayable = self._inner.replayable
        self.shows_images = self._inner.shows_images
        self.blocking = self._inner.blocking
        self.reward_floors = self._inner.reward_floors
        self._data_digests = innermost(self._inner)._data_digests
        self._result: StepResult | None = None
        """The inner environment's last step, once it has ended."""
        self._running = False
        self._copy_attributes()

    async def areset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        await super().areset(seed=seed, options=options)
        innermost(self._inner)._run_tasks = self._run_tasks
        inner_seed = int(self.np_random.integers(2**32)) if seed is None else seed
        observation, info = await self._inner.areset(seed=inner_seed, options={**(options or {}), "task": self.task.id})
        if innermost(self._inner)._gym_seating or "request" in info:
            raise ConfigError(
                "Confidence-v0 cannot add a turn to a program or a game with seats. Choose another inner."
            )
        self._result = None
        self._running = True
        self._copy_attributes()
        return observation, info

    async def astep(self, action: Action) -> Step:
        if not self._running:
            raise not_running()
        if self._result is not None:
            return self._grade(Message.from_action(action), self._result)
        step = await self._inner.astep(action)
        self._copy_attributes()
        result = read_step(step)
        if not result.ended:
            return step
        self._result = result
        messages = [Message("tool", "Done.", call_id=call.id) for call in Message.from_action(action).tool_calls]
        messages.append(Message("user", _QUESTION))
        reward = sum(result.turn_rewards.values(), 0.0)
        info = observation_info(messages) | {"turn_rewards": result.turn_rewards, "turn_notes": result.notes}
        return observation_text(messages), reward, False, False, info

    def _grade(self, reply: Message, result: StepResult) -> Step:
        self._running = False
        stated = _read_chance(reply)
        error = 1.0 if stated is None else (stated - result.success) ** 2
        rewards = result.outcome_rewards | {"calibration": -error}
        info = {"outcome_rewards": rewards, "success": result.success, "episode_scores": result.scores}
        return "", sum(rewards.values()), result.terminated, result.truncated, info

    def _copy_attributes(self) -> None:
        for name in _SHARED_ATTRIBUTES:
            setattr(self, name, getattr(self._inner, name))

    async def afork(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _inner=await self._inner.afork())
        vars(twin).pop("_thread", None)
        twin.np_random = copy.deepcopy(self.np_random)
        return twin

    async def aclose(self) -> None:
        await self._inner.aclose()

    def oracle(self) -> Action:
        return self._inner.oracle() if self._result is None else str(int(self._result.success))

    def random_action(self, rng: np.random.Generator) -> Action:
        return self._inner.random_action(rng) if self._result is None else f"{rng.random():.2f}"

    @property
    def _grading(self) -> bool:  # type: ignore[override]
        return innermost(self._inner)._grading

    @property
    def _gave_up(self) -> bool:  # type: ignore[override]
        return innermost(self._inner)._gave_up

    @property
    def _gym_user_name(self) -> str | None:
        return innermost(self._inner)._gym_user_name

    @property
    def _gym_seconds_waited(self) -> float:
        return innermost(self._inner)._gym_seconds_waited


def _read_chance(reply: Message) -> float | None:
    found = None if reply.tool_calls else _NUMBER.fullmatch(reply.content.strip())
    if found is None:
        return None
    chance = float(found[1]) / (100 if found[2] else 1)
    return chance if chance <= 1 else None
