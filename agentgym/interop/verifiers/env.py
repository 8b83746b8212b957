"""An environment of the `verifiers` library as one of ours. Its runner is the program behind the proxy."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from pydantic import Field

from agentgym.base.errors import ConfigError, InfrastructureError, describe, require_extra
from agentgym.base.readings import read_once
from agentgym.base.validation import Number, Share, validate
from agentgym.core.messages import Action
from agentgym.core.tasks import DEFAULT_HELDOUT, Task
from agentgym.gym.env import Step
from agentgym.interop.proxy.program_env import ProgramEnv

if TYPE_CHECKING:
    from agentgym.interop.verifiers.runner import Runner, Scores

_Taskset: TypeAlias = Annotated[str, Field(description="an id or a path, and its options as config.taskset.KEY")]


class VerifiersEnv(ProgramEnv):
    """Plays an environment of the `verifiers` library, with its own turns, tools and rewards. It is `Verifiers-v0`.

    verifiers runs each episode in this process, and each request that it makes for the policy is one turn. The
    weighted rewards of the policy's trace are the outcome, and its metrics are the episode's scores. An episode in
    which verifiers records a failure is an error. This class needs the `verifiers` extra.

    Args:
        taskset: The id of an installed taskset, or the path of a Python file that exports one.
        config: What verifiers' own `[env]` table would hold, such as `{"agent": {"max_turns": 5}}`.
        select: What its `[select]` table would hold, such as `{"limit": 1000}`.
        heldout: The share of tasks to hold out.
        success_at: The least reward that counts as a success.
        replayable: Whether the same replies always lead to the same episode, and playing it again is harmless.
            Tree samplers need this.
        shows_images: Whether it sends pictures, so that a model is checked for that at the start.
        timeout: Seconds that verifiers may work without making a request or ending, or None. More is an error.
    """

    _fork_advice = "If the same replies always lead to the same episode in verifiers, pass replayable=True."

    def __init__(
        self,
        taskset: str,
        config: Mapping[str, Any] | None = None,
        *,
        select: Mapping[str, Any] | None = None,
        heldout: float = DEFAULT_HELDOUT,
        success_at: float = 1.0,
        replayable: bool = False,
        shows_images: bool = False,
        timeout: float | None = 600.0,
    ) -> None:
        require_extra("verifiers", "An environment of verifiers", "verifiers")
        self._success_at = validate("success_at", success_at, Number)
        self._runner = _runner_for(
            validate("taskset", taskset, _Taskset),
            validate("config", config or {}, Mapping[str, Any]),
            validate("select", select or {}, Mapping[str, Any]),
            validate("heldout", heldout, Share),
        )
        self._classes = self._runner.classes  # a run notices edits to the code that an environment holds
        self._scores: Scores | ConfigError | None = None
        super().__init__(
            self._play,
            self._runner.tasks,
            self._total,
            success=self._is_solved,
            replayable=replayable,
            shows_images=shows_images,
            timeout=timeout,
        )

    async def astep(self, action: Action) -> Step:
        """Give verifiers the action as the model's reply, and wait for its next request or its scores."""
        observation, reward, terminated, truncated, info = await super().astep(action)
        if truncated:  # the wait may have been for a judge or a simulated user
            raise InfrastructureError(
                f"verifiers neither made a request nor ended in {self.timeout:g} s. Raise timeout."
            )
        if terminated:
            info |= {"outcome_rewards": self._final.rewards, "episode_scores": self._final.metrics}
        return observation, reward, terminated, truncated, info

    async def _play(self, prompt: str, base_url: str, api_key: str) -> str:
        self._scores = None
        try:
            self._scores = await self._runner.play(self.task.id, base_url, api_key)
        except ConfigError as error:
            self._scores = error
            raise
        except Exception as error:  # a program's crash would count as the agent's failure
            raise InfrastructureError(describe(error)) from error
        return self._scores.last_reply

    @property
    def _final(self) -> "Scores":
        assert self._scores is not None
        if isinstance(self._scores, ConfigError):
            raise self._scores
        return self._scores

    async def _total(self, output: str, task: Task) -> float:
        return math.fsum(self._final.rewards.values())

    async def _is_solved(self, output: str, task: Task) -> bool:
        total = await self._total(output, task)
        return total >= self._success_at or math.isclose(total, self._success_at)

    def _evaluation_notes(self, tasks: Sequence[Task]) -> dict[str, str]:
        return dict(self._runner.notes)


def _runner_for(taskset: str, config: Mapping[str, Any], select: Mapping[str, Any], heldout: float) -> "Runner":
    """All the episodes of a run share one, with its tasks and its tool servers."""
    from agentgym.interop.verifiers.runner import Runner

    key = json.dumps(["verifiers", taskset, config, select, heldout], default=repr)
    return read_once(key, lambda: Runner(taskset, config, select, heldout))
