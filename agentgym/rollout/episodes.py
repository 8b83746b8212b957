"""Plays the episodes of one task, from the start or from a kept point."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from agentgym.agents.agent import Agent
from agentgym.core.concurrency import finish_anyway
from agentgym.core.env import Env
from agentgym.core.errors import ConfigError, DamagedError, ForkError, InfrastructureError, describe
from agentgym.core.messages import Message, observation_text
from agentgym.core.seeds import derive_seed
from agentgym.core.steps import Result, read_step
from agentgym.core.tree import Ending, Episode, Node, Turn
from agentgym.core.wrappers import innermost
from agentgym.rollout.settings import RolloutSettings

_log = logging.getLogger("agentgym")


def cannot_branch(env: Env) -> ForkError:
    name = env.spec.id if env.spec else type(env).__name__
    return ForkError(f'{name} can be neither forked nor replayed, which this sampler needs. Use sampler="chain".')


@dataclass(frozen=True, eq=False)
class Point:
    """A place between two turns, from which an episode can go on."""

    prompt: Node
    turns: tuple[Turn, ...]
    env: Env | None
    """The state there, or None if it is to be rebuilt by replay."""

    async def keep(self) -> "Point | None":
        """A copy that lasts while the episode moves on, or None if this place cannot be reached again."""
        assert self.env is not None
        if self.env.forkable:
            try:
                return replace(self, env=await self.env.afork())
            except DamagedError:
                return None
        if not self.env.replayable:
            raise cannot_branch(self.env)
        return None if innermost(self.env)._gave_up else replace(self, env=None)

    async def close(self) -> None:
        if self.env is not None:
            await _close(self.env)


Watcher: TypeAlias = Callable[[Point], Awaitable[None]]


@dataclass
class _Progress:
    """What an attempt has done so far, which outlives its failure."""

    prompt: Node | None = None
    turns: list[Turn] = field(default_factory=list)
    gave_up: bool = False

    def episode(self, ending: Ending, **fields: Any) -> Episode:
        return Episode(self.prompt, tuple(self.turns), ending=ending, **fields)


class TaskRunner:
    """What a sampler is given: it plays episodes of one task, all from the same reset."""

    def __init__(
        self,
        make_env: Callable[[], Awaitable[Env]],
        agent: Agent,
        settings: RolloutSettings,
        slots: asyncio.Semaphore,
        task: str,
        seed: int,
    ) -> None:
        self.task, self.seed = task, seed
        self._make_env, self._agent, self._settings, self._slots = make_env, agent, settings, slots
        self._context_limit = min(settings.max_context_tokens, agent.context_length or settings.max_context_tokens)
        self._prompts: list[tuple[object, Node]] = []

    async def run(self, branch: str, *, start: Point | None = None, watch: Watcher | None = None) -> Episode:
        """Play one episode to its end. A fault of the infrastructure comes back as an episode with `error`.

        Args:
            branch: A name that no other episode of this task has. It seeds the agent.
            start: A kept point to continue from, which stays open for the caller to close.
            watch: Called after each turn that does not end the episode.
        """
        async with self._slots:
            retries = 0
            while True:
                progress = _Progress(start.prompt, list(start.turns)) if start else _Progress()
                try:
                    return replace(await self._attempt(branch, start, watch, progress), retries=retries)
                except (ConfigError, DamagedError, ForkError):
                    raise  # the user's to mend, and no better on another try
                except (Exception, SystemExit) as error:
                    _log.debug("Task %s, branch %s failed", self.task, branch, exc_info=True)
                    # The retry has the same seeds, so it would run a call that was given up a second time.
                    if retries == self._settings.retries or progress.gave_up:
                        return progress.episode("error", error=describe(error), retries=retries)
                    retries += 1

    async def _attempt(self, branch: str, start: Point | None, watch: Watcher | None, progress: _Progress) -> Episode:
        async with self._opened(start, progress) as env:
            spent = sum(turn.policy_seconds + turn.env_seconds for turn in progress.turns)
            try:
                async with _time_limit(self._settings.episode_timeout - spent, innermost(env)) as limit:
                    return await self._play(env, branch, watch, progress)
            except TimeoutError:
                if not limit.expired():
                    raise
                return progress.episode("time_limit")
            finally:
                progress.gave_up = innermost(env)._gave_up

    @contextlib.asynccontextmanager
    async def _opened(self, start: Point | None, progress: _Progress) -> AsyncIterator[Env]:
        env = None
        try:
            try:
                async with asyncio.timeout(self._settings.episode_timeout) as limit:
                    if start is not None and start.env is not None:
                        env = await start.env.afork()
                    else:
                        env = await self._make_env()
                        await self._reset(env, progress)
            except TimeoutError as error:
                if not limit.expired():
                    raise
                raise InfrastructureError("The environment did not start within rollout.episode_timeout.") from error
            yield env
        finally:
            if env is not None:
                await _close(env)

    async def _reset(self, env: Env, progress: _Progress) -> None:
        """Start the task, and replay the turns that `progress` already holds."""
        observation, _ = await env.areset(seed=self.seed, options={"task": self.task})
        if getattr(getattr(env, "task", None), "id", None) != self.task:
            # Otherwise held-out tasks would be trained on, with nothing to show it.
            raise ConfigError("reset() ignored the task it was given. Call super().reset(seed=seed, options=options).")
        if not isinstance(observation, str):
            raise ConfigError(f"reset() must return (text, info), and its observation is {observation!r:.60}.")
        prompt = self._prompt(env, observation)
        same = progress.prompt in (None, prompt)
        progress.prompt = prompt
        for turn in progress.turns:
            result = await _step(env, turn.action)
            assert turn.observation is not None
            same = same and not result.ended and result.messages == turn.observation.messages
        if not same:
            raise InfrastructureError("A replay took another course than the episode. Set replayable = False.")

    def _prompt(self, env: Env, observation: str) -> Node:
        """The root, rendered once for all the episodes that begin alike."""
        system = [Message("system", env.system_prompt)] if env.system_prompt else []
        messages = [*system, *env.examples, Message("user", observation)]
        for key, node in self._prompts:
            if key == (messages, env.tools):
                return node
        self._prompts.append(((messages, env.tools), node := self._agent.prompt(messages, env.tools)))
        return node

    async def _play(self, env: Env, branch: str, watch: Watcher | None, progress: _Progress) -> Episode:
        turns, settings, prompt = progress.turns, self._settings, progress.prompt
        assert prompt is not None
        context = (turns[-1].observation if turns else None) or prompt
        if context.length >= self._context_limit:
            return progress.episode("token_limit")
        while True:
            began = time.perf_counter()
            room = min(settings.max_turn_tokens, self._context_limit - context.length)
            action = await self._agent.act(context, env, derive_seed(self.seed, branch, len(turns)), room)
            acted = time.perf_counter()
            turns.append(Turn(action, policy_seconds=acted - began))  # kept even if the step never returns
            result = await _step(env, action)
            observation, fits = self._observe(action, result)
            turns[-1] = Turn(action, observation, result.turn_rewards, acted - began, time.perf_counter() - acted)
            if result.ended:
                ending: Ending = "terminated" if result.terminated else "truncated"
                return progress.episode(ending, outcome_rewards=result.outcome_rewards, success=result.success)
            if not fits or len(turns) >= settings.max_turns:
                return progress.episode("turn_limit" if fits else "token_limit")
            assert observation is not None
            context = observation
            if watch is not None:
                await watch(Point(prompt, tuple(turns), env))
            await asyncio.sleep(0)  # an episode that never waits must still let others and the time limit in

    def _observe(self, action: Node, result: Result) -> tuple[Node | None, bool]:
        """The observation's node, and whether it leaves room for a reply. If not, only its text is kept."""
        if result.ended and not any(message.text for message in result.messages):
            return None, True
        node = self._agent.observe(action, result.messages)
        if node.length < self._context_limit:
            return node, True
        return Node(action, "observation", result.messages, observation_text(result.messages)), False


async def _step(env: Env, action: Node) -> Result:
    [message] = action.messages
    return read_step(await env.astep(message if message.tool_calls else message.content))


async def _close(env: Env) -> None:
    try:
        await finish_anyway(env.aclose())
    except Exception as error:  # the episode's result stands
        _log.warning("An environment did not close cleanly: %s", describe(error))


@contextlib.asynccontextmanager
async def _time_limit(seconds: float, env: Env) -> AsyncIterator[asyncio.Timeout]:
    """A time limit that lets a grader finish, so that a slow one is never mistaken for a reward of 0."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def expire() -> None:
        nonlocal timer
        if env._grading:
            timer = loop.call_later(0.05, expire)
        else:
            limit.reschedule(loop.time())

    async with asyncio.timeout(None) as limit:
        timer = loop.call_later(seconds, expire)
        try:
            yield limit
        finally:
            timer.cancel()
