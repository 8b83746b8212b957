"""One sample while Inspect runs it. Its requests of the model under test wait here for the episode's actions."""

import asyncio
import functools
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

import anyio
from inspect_ai.dataset import Sample
from inspect_ai.log import EvalSample
from inspect_ai.model import ChatMessage, GenerateConfig, ModelOutput
from inspect_ai.scorer import Score, Scorer, Target
from inspect_ai.solver import TaskState
from inspect_ai.tool import ToolChoice, ToolInfo

from agentgym.agents.roles.model import Model
from agentgym.base.concurrency import lasting_loop
from agentgym.base.errors import AgentGymError, ConfigError, InfrastructureError, describe
from agentgym.base.seeds import derive_seed
from agentgym.core.messages import ChatReply, ChatRequest, before_stop, observation_text
from agentgym.interop.inspect import internals, models
from agentgym.interop.inspect.loading import LoadedTask
from agentgym.interop.inspect.messages import read_request, write_output
from agentgym.interop.proxy.protocol import ClientRequest

_CLEAN_UP_SECONDS = 60.0
_ROLE_MAX_TOKENS = 1024


@dataclass(frozen=True)
class Waiting:
    """A request of the model under test."""

    asked: ClientRequest
    reply: asyncio.Future[ChatReply]
    """Cancelled if the task has stopped waiting, as it does at a time limit."""


_Event: TypeAlias = Waiting | EvalSample | AgentGymError


class RunningSample:
    """`start`, `reply` and `stop` may be awaited on any loop. Everything else happens on Inspect's."""

    def __init__(
        self, loaded: LoadedTask, sample: Sample, roles: Mapping[str, Model], seed: int, reward_timeout: float | None
    ) -> None:
        self._loaded = loaded
        self._sample = sample
        self._roles = roles
        self._seed = seed
        self._reward_timeout = reward_timeout
        # All samples share one loop, as Inspect's limiters require. A tool that blocks it does not block the collector.
        self._loop = lasting_loop("agentgym-inspect")
        self._events: asyncio.Queue[_Event] = asyncio.Queue()
        self._run: asyncio.Task[None] | None = None
        self._deadline: asyncio.TimerHandle | None = None
        self._role_seconds = 0.0
        self._role_requests_began: list[float] = []
        self.grading = False
        """Whether a scorer has begun since the last request of the model under test."""

    @property
    def seconds_waited(self) -> float:
        """The time that has gone in waiting for the models of roles."""
        now = time.perf_counter()
        return self._role_seconds + sum(now - began for began in tuple(self._role_requests_began))

    async def start(self) -> Waiting | EvalSample:
        """Run the sample up to its first request, or to its end."""

        async def on_the_loop() -> Waiting | EvalSample:
            self._run = asyncio.create_task(self._run_to_the_end())
            return await self._next()

        return await self._loop.run(on_the_loop())

    async def reply(self, waiting: Waiting, message: ChatReply) -> Waiting | EvalSample:
        """Answer a request, and run the sample up to the next one, or to its end."""

        async def on_the_loop() -> Waiting | EvalSample:
            if not waiting.reply.done():
                waiting.reply.set_result(message)
            return await self._next()

        return await self._loop.run(on_the_loop())

    async def stop(self) -> None:
        """Cancel the sample unless it has ended, and wait for its clean-up."""

        async def on_the_loop() -> None:
            if self._run is not None and self._run.cancel():
                await asyncio.wait([self._run], timeout=_CLEAN_UP_SECONDS)
            self._end_grading()

        await self._loop.run(on_the_loop())

    async def answer(
        self, model: str, messages: list[ChatMessage], tools: list[ToolInfo], choice: ToolChoice, config: GenerateConfig
    ) -> ModelOutput:
        """Inspect would let the model under test grade itself. Here the grader answers, so that is never trained."""
        if model == models.UNDER_TEST and models.scoring.get():
            model = models.GRADER
        try:
            request = read_request(messages, tools, choice, config)
            if model == models.UNDER_TEST:
                reply = await self._ask_policy(request, config)
            else:
                reply = await self._ask_role(model, request, config)
        except AgentGymError as error:
            self._events.put_nowait(error)  # the task's own code might catch it, and give a score of 0
            raise
        return write_output(reply, model)

    async def _ask_policy(self, request: ChatRequest, config: GenerateConfig) -> ChatReply:
        self._end_grading()
        asked = ClientRequest(request, models.UNDER_TEST, stream=False, one_call=config.parallel_tool_calls is False)
        waiting = Waiting(asked, asyncio.get_running_loop().create_future())
        self._events.put_nowait(waiting)
        return await waiting.reply

    async def _ask_role(self, role: str, request: ChatRequest, config: GenerateConfig) -> ChatReply:
        model = self._roles.get(role) or Model(role)  # which says how to fill the role, if the run lacks it
        began = time.perf_counter()
        self._role_requests_began.append(began)
        try:
            reply = await model.chat(
                request.messages,
                request.tools,
                temperature=config.temperature or 0.0,
                max_tokens=request.max_tokens or _ROLE_MAX_TOKENS,
                seed=derive_seed(self._seed, role, observation_text(request.messages)),
            )
        finally:
            self._role_requests_began.remove(began)
            self._role_seconds += time.perf_counter() - began
        return replace(reply, content=before_stop(reply.content, request.stop))

    async def _next(self) -> Waiting | EvalSample:
        while True:
            event = await self._events.get()
            if isinstance(event, AgentGymError):
                raise event
            if isinstance(event, EvalSample) or not event.reply.done():
                return event

    async def _run_to_the_end(self) -> None:
        # The group passes a cancellation on in anyio's way, which is the one that Inspect's clean-up is shielded from.
        async with anyio.create_task_group() as group:
            group.start_soon(self._run_sample)

    async def _run_sample(self) -> None:
        models.answerer.set(self)
        loaded = self._loaded
        scorers = {name: self._watched(scorer) for name, scorer in loaded.scorers.items()}
        end: _Event
        try:
            end = await internals.run_sample(loaded.task, self._sample, scorers, loaded.sandbox, self._roles)
        except internals.PrerequisiteError as error:
            end = ConfigError(f"The Inspect task cannot run: {error.message}")
        except (Exception, SystemExit) as error:
            end = InfrastructureError(f"The Inspect task raised {describe(error)}")
            end.__cause__ = error
        self._events.put_nowait(end)

    def _watched(self, scorer: Scorer) -> Scorer:
        """The same scorer, but known to be running. A solver may call it too, to decide on another attempt."""

        @functools.wraps(scorer)  # which also copies its entry in Inspect's registry
        async def score(state: TaskState, target: Target) -> Score | None:
            self._begin_grading()
            token = models.scoring.set(True)
            try:
                return await scorer(state, target)
            finally:
                models.scoring.reset(token)

        return score

    def _begin_grading(self) -> None:
        """The episode's own timeout lets a grader finish, so each scorer has a limit here."""
        self.grading = True
        if self._deadline is not None:
            self._deadline.cancel()
        if self._reward_timeout is not None:
            error = InfrastructureError(
                f"An Inspect scorer took over {self._reward_timeout:g} s. Raise reward_timeout."
            )
            loop = asyncio.get_running_loop()
            self._deadline = loop.call_later(self._reward_timeout, self._events.put_nowait, error)

    def _end_grading(self) -> None:
        self.grading = False
        if self._deadline is not None:
            self._deadline.cancel()
