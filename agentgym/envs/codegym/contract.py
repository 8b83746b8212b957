"""What a family of problems must provide, and the check that accepts it."""

import copy
import functools
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, ClassVar, TypeAlias, TypeVar

from agentgym.base.errors import ConfigError, describe
from agentgym.base.seeds import derive_seed
from agentgym.core.messages import ToolCall
from agentgym.core.tasks import Task
from agentgym.gym.tools.functions import Tool, method_tools

T = TypeVar("T")
Call: TypeAlias = Callable[..., Any]

INPUTS = 100
FEWEST_CALLS = 10
MOST_CALLS = 256
FEWEST_TOOLS = 4
_NO_TASK = Task("")


class Problem(ABC):
    """A family of problems. An instance holds one hidden input, and its `@agentgym.tool` methods are the tools.

    A tool returns plain data. If it raises an exception, whatever it had changed is undone.
    """

    question: ClassVar[str]
    """The prompt, which is the same for every input."""

    @abstractmethod
    def __init__(self, rng: Random) -> None:
        """Draw the input from `rng`."""

    @abstractmethod
    def observe(self) -> dict[str, Any]:
        """What the agent needs to begin, such as sizes. If it showed the whole input, the tools could be skipped."""

    @abstractmethod
    def answer(self) -> int:
        """The right answer, worked out from the input without the tools."""

    @staticmethod
    @abstractmethod
    def solve(call: Call) -> int:
        """Find the answer with nothing but `call(name, **arguments)`, which runs `observe` or a tool."""


def item(items: Sequence[T], index: int) -> T:
    """An item for a tool to use. A negative index is an error too."""
    if not 0 <= index < len(items):
        raise IndexError(f"{index} is not from 0 to {len(items) - 1}")
    return items[index]


@functools.cache
def tools_of(family: type[Problem]) -> dict[str, Tool]:
    return {tool.name: tool for tool in method_tools(family)}


def draw(family: type[Problem], number: int) -> Problem:
    """The family's input of this number."""
    return family(Random(derive_seed("CodeGym", family.__name__, number)))


def solution(family: type[Problem], number: int) -> list[ToolCall]:
    """The calls that `solve` makes on an input, and then `done` with its answer."""
    problem = draw(family, number)
    calls = []

    def call(name: str, /, **arguments: Any) -> Any:
        calls.append(ToolCall(name, copy.deepcopy(arguments)))
        if name == "observe":
            result = problem.observe()
        else:
            tool = tools_of(family)[name]
            args, kwargs = tool.bind(arguments, _NO_TASK)
            result = tool.function(problem, *args, **kwargs)
        return json.loads(json.dumps(result))  # so that it learns only what an agent could read

    answer = family.solve(call)
    return [*calls, ToolCall("done", {"answer": answer})]


@functools.cache
def accept(family: type[Problem]) -> dict[int, int]:
    """The answers of the inputs that make good tasks, by number.

    A family is refused unless `solve` is right on every input. An input is kept if the solution takes from 10 to 256
    calls and uses at least 4 tools, of which `observe` and `done` are two.
    """
    name = family.__name__
    if not isinstance(getattr(family, "question", None), str):
        raise ConfigError(f"The family {name} has no prompt. Give the class a text named question.")
    for taken in tools_of(family).keys() & {"observe", "done"}:
        raise ConfigError(f'The family {name} marks "{taken}" as a tool, which CodeGym-v0 adds itself. Unmark it.')
    kept = {}
    for number in range(INPUTS):
        try:
            expected = draw(family, number).answer()
            calls = solution(family, number)
        except Exception as error:
            raise ConfigError(f"The family {name} fails on input {number}: {describe(error)}. Mend it.") from error
        found = calls[-1].arguments["answer"]
        if type(expected) is not int or found != expected:
            raise ConfigError(
                f"On input {number} of the family {name}, solve() gives {found!r} and answer() gives {expected!r}. "
                "Make both give the same whole number."
            )
        if FEWEST_CALLS <= len(calls) <= MOST_CALLS and len({call.name for call in calls}) >= FEWEST_TOOLS:
            kept[number] = expected
    if not kept:
        raise ConfigError(
            f"No input of the family {name} takes {FEWEST_CALLS} to {MOST_CALLS} calls of at least {FEWEST_TOOLS} "
            "tools. Change the size of its inputs, or cut its tools into smaller steps."
        )
    return kept
