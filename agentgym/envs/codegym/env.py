"""`CodeGym-v0`."""

import copy
import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

from agentgym.base.concurrency import call_limited
from agentgym.base.errors import ConfigError, suggest
from agentgym.base.imports import load_object
from agentgym.core.messages import Action, Message, ToolCall
from agentgym.core.tasks import Split, Task, Tasks
from agentgym.envs.codegym import graphs, lists, tables
from agentgym.envs.codegym.contract import MOST_CALLS, Problem, accept, draw, solution, tools_of
from agentgym.gym.tool_env import ToolEnv
from agentgym.gym.tools import Tool, tool
from agentgym.gym.tools.results import call_for_text

Families: TypeAlias = str | Sequence[str | type[Problem]]

_TRAINING: tuple[type[Problem], ...] = (
    lists.BinarySearch,
    lists.MergeIntervals,
    lists.LargestSum,
    lists.Inversions,
    graphs.Reachability,
    graphs.ShortestPath,
    graphs.HeaviestBranch,
    tables.CoinChange,
    tables.Knapsack,
)
_HELDOUT: tuple[type[Problem], ...] = (lists.Brackets, graphs.SpanningTree, tables.EditDistance)
BUILT_IN = {family.__name__: family for family in (*_TRAINING, *_HELDOUT)}


def _family(given: object) -> type[Problem]:
    if isinstance(given, str) and ":" in given:
        given = load_object(given)
    elif isinstance(given, str):
        if given not in BUILT_IN:
            raise ConfigError(f'CodeGym-v0 has no family "{given}". {suggest(given, BUILT_IN)}')
        return BUILT_IN[given]
    if not (isinstance(given, type) and issubclass(given, Problem)):
        raise ConfigError(f"{given!r:.60} is no family. Subclass agentgym.envs.codegym.contract.Problem.")
    return given


def _families(option: str, given: object) -> tuple[type[Problem], ...]:
    if isinstance(given, str):
        given = [name.strip() for name in given.split(",") if name.strip()]
    if not isinstance(given, list | tuple):
        raise ConfigError(f'{option} is {given!r:.60}. Give a list of whole families, such as ["Knapsack"].')
    return tuple(map(_family, given))


@functools.cache
def _tasks(training: tuple[type[Problem], ...], heldout: tuple[type[Problem], ...]) -> Tasks:
    tasks = []
    for family in (*training, *heldout):
        split: Split = "heldout" if family in heldout else "train"
        for number, answer in accept(family).items():
            fields = {"family": family.__name__, "input": number, "answer": answer}
            tasks.append(Task(f"{family.__name__}-{number}", family.question, fields, split))
    return Tasks(sorted(tasks, key=lambda task: task["input"]))  # so that the first few come from every family


class CodeGym(ToolEnv):
    """Carry out an algorithm on a hidden input, one tool call at a time.

    The design follows third-party notes on CodeGym (arXiv 2509.17325). The families are our own.

    Args:
        families: The families to train on: built-in names, subclasses of `Problem`, or their import paths. By default
            they are the built-in ones that are not held out.
        heldout: The families to hold out. By default they are those of `Brackets`, `SpanningTree` and `EditDistance`
            that are not trained on.
    """

    system_prompt = "The input is hidden. Call observe, work with the other tools, and give the answer to done."

    def __init__(
        self,
        *,
        families: Families | None = None,
        heldout: Families | None = None,
        max_turns: int = MOST_CALLS,
        **options: Any,
    ) -> None:
        if "data" in options:
            raise ConfigError("CodeGym-v0 makes its own tasks. Leave out data, and name your own in families.")
        if options.get("isolation") == "process":
            raise ConfigError('CodeGym-v0 runs its tools in a thread. Leave out isolation="process".')
        super().__init__(max_turns=max_turns, **options)
        training = () if families is None else _families("families", families)
        if heldout is None:
            held = tuple(family for family in _HELDOUT if family not in training)
        else:
            held = _families("heldout", heldout)
        if families is None:
            training = tuple(family for family in BUILT_IN.values() if family not in held)
        self._by_name = {family.__name__: family for family in (*training, *held)}
        if not self._by_name or len(self._by_name) < len(training) + len(held):
            raise ConfigError("CodeGym-v0 needs families with different names. List each once, in families or heldout.")
        self.tasks = _tasks(training, held)

    def setup(self, task: Task) -> None:
        family = self._by_name[task["family"]]
        self._problem = draw(family, task["input"])
        self._calls_left = solution(family, task["input"])
        self.tools = [*self.tools, *(own.schema for own in tools_of(family).values())]

    @tool
    def observe(self) -> dict[str, Any]:
        """See what is known of the input."""
        return self._problem.observe()

    @tool
    def done(self, answer: int) -> None:
        """Give the final answer."""
        self.finish(str(answer))

    def _offered_tools(self) -> dict[str, Tool]:
        return super()._offered_tools() | tools_of(type(self._problem))

    async def _run_calls(self, calls: Sequence[ToolCall], offered: Any) -> list[Message]:
        for call in calls[: self.max_calls]:
            expected = self._calls_left[0]
            if len(self._calls_left) > 1 and (call.name, call.arguments) == (expected.name, expected.arguments):
                del self._calls_left[0]
        return await super()._run_calls(calls, offered)

    async def _invoke(self, tool: Tool, args: list[Any], kwargs: dict[str, Any]) -> str | Message:
        """A family's tool runs on a copy of the state, which is kept only if the call succeeds."""
        if tool.name not in tools_of(type(self._problem)):
            return await super()._invoke(tool, args, kwargs)
        trial = copy.deepcopy(self._problem)
        limit = self.max_observation_chars
        call = functools.partial(call_for_text, tool.name, limit, tool.function, args, kwargs, trial)
        result = await call_limited(call, self.tool_timeout, self._thread)
        self._problem = trial
        return str(result)

    def oracle(self) -> Action:
        """The next call of the family's own solution, which sees only the results of the tools."""
        return self._calls_left[0]
