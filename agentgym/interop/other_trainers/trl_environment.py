"""The object that TRL's `environment_factory` makes, and the reward function that reads it."""

import asyncio
import atexit
import logging
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from agentgym.base.concurrency import Running, gather, run_sync
from agentgym.base.errors import ConfigError, InfrastructureError, describe
from agentgym.core.entries import join_user_entries, native_entry
from agentgym.core.messages import Schema, ToolCall
from agentgym.interop.other_trainers.lent_env import LentEnv
from agentgym.interop.other_trainers.trl_episode import OVER, TrlEpisode

_log = logging.getLogger("agentgym")

T = TypeVar("T")


class _Tool(dict[str, Any]):
    """A schema that can be called.

    transformers shows a dict to the model as it is. From a function it would derive a schema of its own, which loses
    limits and nested types. TRL recognises an async tool by the attributes of a function, so this has them too.
    """

    def __init__(self, schema: Schema, environment: "TrlEnvironment") -> None:
        super().__init__(schema)
        self._environment = environment
        self.__name__ = schema["function"]["name"]
        self.__code__ = _Tool.__call__.__code__
        self.__defaults__ = None
        self.__kwdefaults__ = None

    async def __call__(self, /, **arguments: Any) -> str:
        return await self._environment._call(ToolCall(self.__name__, arguments))


class TrlEnvironment:
    """Holds one episode at a time. TRL makes a tool of every public method but `reset`, so the others are private."""

    def __init__(self, lent: LentEnv, tools: Sequence[Schema], text_tool: str | None) -> None:
        self._lent = lent
        self._tools = list(tools)
        self._text_tool = text_tool
        self._episode: TrlEpisode | None = None
        self._failure: Exception | None = None
        self._prompt: list[dict[str, Any]] = []
        self._calls: list[ToolCall] = []
        self._turn: asyncio.Task[list[str]]
        for index, schema in enumerate(tools):
            setattr(self, _method_name(index), _Tool(schema, self))

    def reset(self, **row: Any) -> None:
        """Start the row's task.

        What this returns could only extend the last message. The system prompt and the examples may depend on the
        episode too, so the row's prompt is rewritten in place.
        """
        if missing := [column for column in ("prompt", "task", "seed") if column not in row]:
            raise ConfigError(
                f'A row has no "{missing[0]}". Keep the columns of the data set from for_trl, '
                "and leave remove_unused_columns at False."
            )
        self._close()
        self._failure = None
        self._episode = TrlEpisode(self._lent, row["task"], row["seed"], self._text_tool)
        atexit.register(self._close)  # for a training that is interrupted
        run_sync(self._unless_it_fails(self._start(self._episode)))
        if isinstance(self._failure, ConfigError):
            self._close()
            raise self._failure
        if self._failure is None:
            row["prompt"][:] = join_user_entries(map(native_entry, self._episode.prompt))
        self._prompt = list(row["prompt"])

    async def _start(self, episode: TrlEpisode) -> None:
        await episode.start()
        if episode.tools != self._tools:
            raise self._lent.refusal("chooses its tools in each episode", 'List them in a "tools" field of the tasks')

    async def _call(self, call: ToolCall) -> str:
        """TRL schedules all the calls of a reply together, so a task that the first of them makes finds them all."""
        index = len(self._calls)
        self._calls.append(call)
        if index == 0:
            self._turn = asyncio.create_task(self._take_turn())
        return (await self._turn)[index]

    async def _take_turn(self) -> list[str]:
        assert self._episode is not None
        calls = self._calls
        self._calls = []
        results = None
        if self._failure is None:
            # This is TRL's event loop, and what the environment opened in its reset may be tied to ours.
            playing = Running(self._unless_it_fails(self._episode.take_calls(calls)))
            results = await asyncio.wrap_future(playing.future)
        return results or [OVER] * len(calls)

    async def _finish(self, completion: Sequence[dict[str, Any]]) -> TrlEpisode | Exception:
        """The episode once it is scored and closed, or what made it fail."""
        episode = self._episode
        assert episode is not None
        try:
            if self._failure is None:
                await self._unless_it_fails(episode.catch_up(completion))
        finally:
            await self._aclose()
        return self._failure or episode

    async def _unless_it_fails(self, work: Coroutine[Any, Any, T]) -> T | None:
        """A failure is kept for the reward, since TRL would show a tool's exception to the model and train on."""
        try:
            return await work
        except Exception as error:
            self._failure = error
            return None

    def _close(self) -> None:
        if self._episode is not None:
            run_sync(self._aclose())

    async def _aclose(self) -> None:
        episode = self._episode
        self._episode = None
        atexit.unregister(self._close)
        if episode is not None:
            await episode.close()


def environment_factory(lent: LentEnv, tools: Sequence[Schema], text_tool: str | None) -> Callable[[], TrlEnvironment]:
    """TRL finds the names of tools among a class's functions, and then takes each from the instance."""
    placeholders = {_method_name(index): _Tool.__call__ for index in range(len(tools))}
    with_tools: type[TrlEnvironment] = type("TrlEnvironment", (TrlEnvironment,), placeholders)
    return lambda: with_tools(lent, tools, text_tool)


def _method_name(index: int) -> str:
    """TRL sorts tools by this name. It is not the tool's own, which may be "reset" and would change their order."""
    return f"tool_{index:05}"


def episode_reward(
    prompts: Sequence[Any],
    completions: Sequence[Sequence[dict[str, Any]]],
    log_metric: Callable[[str, float], None],
    environments: Sequence[Any] = (),
    **_: Any,
) -> list[float | None]:
    """Each episode's turn rewards and outcome together. One that failed gets None, which TRL leaves out."""
    if not environments or not all(isinstance(environment, TrlEnvironment) for environment in environments):
        raise ConfigError("This reward needs the environment_factory from for_trl. Give the trainer both.")
    pairs = zip(environments, completions, strict=True)
    results = run_sync(gather([environment._finish(completion) for environment, completion in pairs]))
    if list(prompts) != [environment._prompt for environment in environments]:
        raise ConfigError("This version of TRL did not show the model the environment's prompt. Install trl 1.20.")
    failures = [result for result in results if isinstance(result, Exception)]
    for failure in failures:
        if isinstance(failure, ConfigError):
            raise failure
    if len(failures) == len(results):
        raise InfrastructureError(f"Every episode of the batch failed: {describe(failures[0])}") from failures[0]
    if failures:
        _log.warning(
            "%d of %d episodes failed and are left out: %s", len(failures), len(results), describe(failures[0])
        )
    successes = [result.success for result in results if isinstance(result, TrlEpisode)]
    log_metric("success_rate", sum(successes) / len(successes))
    log_metric("error_rate", len(failures) / len(results))
    return [result.reward if isinstance(result, TrlEpisode) else None for result in results]
