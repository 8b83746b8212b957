"""Plays the episodes of one task, from the start or from a kept snapshot."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from typing import TypeAlias

from agentgym import seams
from agentgym.agents.scripted import oracle_agent
from agentgym.base.errors import ConfigError, DamagedError, ForkError, describe
from agentgym.core.tasks import Task
from agentgym.core.tree import Ending, Episode, Node
from agentgym.gym.snapshots import Snapshot
from agentgym.gym.steps import StepResult
from agentgym.models.served.endpoint import ContextFull
from agentgym.rollout.attempts import Attempt
from agentgym.rollout.task_setup import TaskSetup

_log = logging.getLogger("agentgym")
_SLICE_SECONDS = 0.001

Watcher: TypeAlias = Callable[[Snapshot], Awaitable[None]]
TurnTaker: TypeAlias = Callable[[seams.Attempt], Awaitable[StepResult]]


class TaskRunner:
    """What a sampler is given. `agentgym.seams.Runner` describes its methods."""

    def __init__(
        self, setup: TaskSetup, slots: asyncio.Semaphore, on_episode: Callable[[Episode], None] | None = None
    ) -> None:
        self.task = setup.task
        self.seed = setup.seed
        self.step = setup.step
        self._setup = setup
        self._settings = setup.settings
        self._slots = slots
        self._on_episode = on_episode

    @property
    def fields(self) -> Task | None:
        return self._setup.fields

    async def run_oracle(self) -> Episode:
        setup = TaskSetup(self._setup.make_env, oracle_agent(), self._settings, self.task, self.seed)
        return await TaskRunner(setup, self._slots).run("oracle")

    async def run(
        self,
        branch: str,
        *,
        subtree: int = 0,
        start: Snapshot | None = None,
        watch: Watcher | None = None,
        take_turn: TurnTaker | None = None,
        guidance: str = "",
        preface: str = "",
    ) -> Episode:
        if not isinstance(start, Snapshot | None):
            raise ConfigError(f"start must be a Snapshot, and is {start!r:.60}. Write `await snapshot.keep()`.")
        if take_turn and self._setup.scaffold:
            raise ConfigError('This sampler takes its own turns, and so does rollout.scaffold. Use sampler="chain".')
        take_turn = take_turn or self._setup.scaffold
        async with self._slots:
            for retries in range(self._settings.retries + 1):
                attempt = Attempt(self._setup, branch, subtree, guidance, preface)
                try:
                    episode = await self._try(attempt, start, watch, take_turn or _take_ordinary_turn)
                except (ConfigError, DamagedError, ForkError):
                    raise  # the user's to mend, and no better on another try
                except (Exception, SystemExit) as error:
                    _log.debug("Task %s, branch %s failed", self.task, branch, exc_info=True)
                    episode = attempt.episode("error", error=describe(error), retries=retries)
                    if attempt.gave_up:
                        break  # the next try has the same seeds, so it would run that call a second time
                else:
                    episode = replace(episode, retries=retries) if retries else episode
                    break
        if self._on_episode is not None:
            self._on_episode(episode)
        return episode

    async def _try(
        self, attempt: Attempt, start: Snapshot | None, watch: Watcher | None, take_turn: TurnTaker
    ) -> Episode:
        try:
            await attempt.go_to(start)
            spent = sum(turn.policy_seconds + turn.env_seconds for turn in attempt.turns)
            try:
                async with _time_limit(self._settings.episode_timeout - spent, attempt) as limit:
                    return await self._play(attempt, watch, take_turn)
            except TimeoutError:
                if not limit.expired():
                    raise
                return self._out_of_time(attempt)
            except ContextFull:  # how an agent that has no tokens of its own finds out
                return attempt.episode("token_limit")
        finally:
            await attempt.close()

    def _out_of_time(self, attempt: Attempt) -> Episode:
        """Time that went in waiting for a server, or for another model, is not the agent's failure."""
        turns = attempt.turns
        limit = self._settings.episode_timeout
        if attempt.seconds_waited > limit / 2:
            error = "Most of rollout.episode_timeout went in waiting for the user's or the opponent's model. Raise it."
            return attempt.episode("error", error=error)
        if turns and turns[-1].observation is None:  # it ran out inside a step
            waited = sum(turn.policy_seconds for turn in turns)
        else:
            waited = limit - sum(turn.env_seconds for turn in turns)
        if waited <= limit / 2 or not self._setup.agent.remote:
            return attempt.episode("time_limit")
        error = "Most of rollout.episode_timeout went in waiting for the endpoint. Raise it, or lower the concurrency."
        return attempt.episode("error", error=error)

    async def _play(self, attempt: Attempt, watch: Watcher | None, take_turn: TurnTaker) -> Episode:
        if attempt.has_too_many_images:
            return attempt.episode("image_limit")
        if attempt.room < 1:
            return attempt.episode("token_limit")
        rested = time.perf_counter()
        while True:
            result = await take_turn(attempt)
            if result.ended:
                ending = _ending(result, attempt.turns[-1].action)
                return attempt.episode(
                    ending, outcome_rewards=result.outcome_rewards, success=result.success, scores=result.scores
                )
            if any(message.images for message in result.messages) and attempt.has_too_many_images:
                return attempt.episode("image_limit")
            is_last = attempt.steps >= self._settings.max_turns
            if not is_last:
                await attempt.prepare_context(result.tools_changed)
            if not attempt.fits and not (is_last and self._setup.manage_context):
                return attempt.episode("token_limit")
            if is_last:
                return attempt.episode("turn_limit")
            if watch is not None:
                await watch(attempt.here())
            if time.perf_counter() - rested > _SLICE_SECONDS:
                await asyncio.sleep(0)  # an episode that never waits must still let others and the time limit in
                rested = time.perf_counter()


def _ending(result: StepResult, last: Node) -> Ending:
    """A failure in which the environment never got the agent's answer is told apart from a wrong answer."""
    if not result.success:
        if last.stop_reason == "content_filter":
            return "content_filter"
        if last.stop_reason == "length" and not last.messages[0].text.strip():
            return "reply_limit"
    return "terminated" if result.terminated else "truncated"


async def _take_ordinary_turn(attempt: seams.Attempt) -> StepResult:
    return await attempt.step(await attempt.act())


@contextlib.asynccontextmanager
async def _time_limit(seconds: float, attempt: Attempt) -> AsyncIterator[asyncio.Timeout]:
    """A time limit that lets a grader finish, so that a slow one is never mistaken for a reward of 0."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def expire() -> None:
        nonlocal timer
        if attempt.grading:
            timer = loop.call_later(0.05, expire)
        else:
            limit.reschedule(loop.time())

    async with asyncio.timeout(None) as limit:
        timer = loop.call_later(seconds, expire)
        try:
            yield limit
        finally:
            timer.cancel()
