"""A Python function as a tool, described by its signature and docstring."""

import contextlib
import dis
import functools
import inspect
import re
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from agentgym.base.concurrency import is_async
from agentgym.base.errors import ConfigError, describe
from agentgym.core.messages import Schema
from agentgym.core.tasks import Task
from agentgym.gym.tools import annotations
from agentgym.gym.tools.arguments import Arguments, Parameter

Function = TypeVar("Function", bound=Callable[..., Any])

_MARK = "__agentgym_tool__"
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_WRAPPER_NAME = re.compile(r"_*(a?sync_)?(wrap|wrapper|wrapped|inner|decorated|decorator)(_func|_function|_fn)?")


def tool(method: Function) -> Function:
    """Mark a method of a `ToolEnv` subclass as a tool. Other methods stay hidden from the agent."""
    setattr(method, _MARK, True)
    return method


class Tool:
    """A function with the schema that its signature and docstring give. Read-only once made."""

    def __init__(self, function: Callable[..., Any], *, is_method: bool = False) -> None:
        self.function = function
        self.is_method = is_method
        self.is_async = is_async(function)
        named = function.func if isinstance(function, functools.partial) else function
        self.name: str = getattr(named, "__name__", type(named).__name__)
        if not callable(function) or not self.name.isidentifier():
            raise ConfigError(f"{function!r:.60} cannot be a tool. Write a function with def, so that it has a name.")
        definition = _definition(named)
        _refuse_bare_wrapper(definition)
        returns = str(getattr(definition, "__annotations__", {}).get("return", ""))
        self.shows_images = re.search(r"\bPIL\.Image\b|\bImage\.Image\b|\bagentgym\.[\w.]*Image\b", returns) is not None
        description, notes = _documentation(named)
        try:
            parameters = self._parameters(definition)
            self._task_names = [p.name for p in parameters if p.annotation in (Task, Task | None)]
            self._positional = [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY]
            visible = [
                Parameter(p.name, p.annotation, ... if p.default is p.empty else p.default, notes.get(p.name))
                for p in parameters
                if p.name not in self._task_names
            ]
            self._arguments = Arguments(self.name, visible)
            self.schema = tool_schema(self.name, description, self._arguments.schema())
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(
                f"Tool {self.name}: no schema can be made from its signature ({describe(error).splitlines()[0]}). "
                "Annotate it with types that JSON can carry, defined at module level."
            ) from error

    def _parameters(self, definition: Callable[..., Any]) -> list[inspect.Parameter]:
        """The parameters that a call fills in: not `self`, `*args`, `**kwargs`, or those that a partial has bound."""
        bound = self.function.keywords if isinstance(self.function, functools.partial) else {}
        parameters = list(annotations.signature(self.function).parameters.values())
        if self.is_method and parameters and parameters[0].kind not in _VARIADIC:
            parameters = parameters[1:]
        if not bound:
            _refuse_unnamed_arguments(self.name, parameters, definition)
        return [
            p.replace(annotation=Any if p.annotation is p.empty else annotations.resolve(p.annotation, definition))
            for p in parameters
            if p.kind not in _VARIADIC and p.name not in bound
        ]

    def __deepcopy__(self, memo: object) -> typing.Self:
        return self

    def bind(self, arguments: Mapping[str, Any], task: Task) -> tuple[list[Any], dict[str, Any]]:
        """Checked arguments for the function, or an `AgentGymError` that tells the agent what to mend."""
        keywords = self._arguments.read(arguments) | dict.fromkeys(self._task_names, task)
        positional = [keywords.pop(name) for name in self._positional]
        return positional, keywords


def tool_schema(name: str, description: str, parameters: Schema) -> Schema:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _definition(function: Any) -> Any:
    """The `def` that a call ends up in, behind honest decorators, a bound method or an object's `__call__`."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _definition(function.func)
    if inspect.ismethod(function):
        return _definition(function.__func__)
    if inspect.isroutine(function) or inspect.isclass(function):
        return function
    return inspect.unwrap(type(function).__call__)


def _documentation(function: Any) -> tuple[str, dict[str, str | None]]:
    """The description, and the notes on parameters. For an object, `__call__` comes before its class."""
    import docstring_parser  # here, because `import agentgym` would otherwise load it for every command

    texts = [inspect.getdoc(function)]
    if not hasattr(function, "__name__"):
        texts = [_definition(function).__doc__, *texts, getattr(function, "description", None)]
    description = ""
    notes: dict[str, str | None] = {}
    for docstring in [docstring_parser.parse(text) for text in texts if isinstance(text, str)]:
        paragraphs = filter(None, [docstring.short_description, docstring.long_description])
        description = description or "\n\n".join(paragraphs)
        notes = {parameter.arg_name: parameter.description for parameter in docstring.params} | notes
    return description, notes


def _enclosed_functions(function: object) -> list[Callable[..., Any]]:
    """The other functions that a nested function holds, as a decorator's wrapper holds the one that it wraps."""
    enclosed = []
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # the variable has no value yet
            enclosed.append(cell.cell_contents)
    return [value for value in enclosed if inspect.isfunction(value) and value is not function]


def _refuse_bare_wrapper(function: Callable[..., Any]) -> None:
    """A decorator without `functools.wraps` would show the agent its wrapper's name and signature."""
    for inner in _enclosed_functions(function):
        if inner.__name__ == function.__name__ or hasattr(function, "__signature__"):
            continue  # the decorator has copied what matters by hand
        took_its_name = inner.__globals__.get(inner.__name__) is function
        if took_its_name or (_WRAPPER_NAME.fullmatch(function.__name__) and not function.__doc__):
            raise _hidden_by_decorator(inner.__name__, function)


def _hidden_by_decorator(name: str, wrapper: Callable[..., Any]) -> ConfigError:
    return ConfigError(
        f"Tool {name}: a decorator hides its name, docstring and signature. "
        f"Put @functools.wraps(...) above the decorator's `def {wrapper.__name__}`."
    )


def _refuse_unnamed_arguments(name: str, parameters: list[inspect.Parameter], definition: Callable[..., Any]) -> None:
    """A function that gets its input through `*args` or `**kwargs` would be offered as one that takes none."""
    variadic = [p for p in parameters if p.kind in _VARIADIC]
    named = [p for p in parameters if p.kind not in _VARIADIC]
    if not variadic or any(p.kind is not p.KEYWORD_ONLY or p.default is p.empty for p in named):
        return
    if named and variadic[0].kind is inspect.Parameter.VAR_KEYWORD:
        return
    if inspect.isfunction(definition):
        used = {word for step in dis.get_instructions(definition) for word in step.argrepr.split(", ")}
        variadic = [p for p in variadic if p.name in used]
    if variadic:
        raise ConfigError(
            f"Tool {name} takes its input as {' and '.join(map(str, variadic))}, so the agent cannot be told what "
            "to give. Name each parameter, or call it from a function that does. A decorator needs functools.wraps."
        )


@functools.lru_cache(maxsize=1024)
def cached_tool(function: Callable[..., Any], is_method: bool) -> Tool:
    return Tool(function, is_method=is_method)


def _marked_names(cls: type) -> list[str]:
    marked: list[str] = []
    for base in reversed(cls.__mro__):
        marked += [name for name, value in vars(base).items() if _is_marked(name, value) and name not in marked]
    return marked


def method_tools(cls: type) -> list[Tool]:
    """The marked methods in the order of their definition. An override of a tool is a tool."""
    tools = []
    for name in _marked_names(cls):
        method = getattr(cls, name)
        if method is None:  # which removes an inherited tool
            continue
        if getattr(method, "__name__", name) != name and name in [f.__name__ for f in _enclosed_functions(method)]:
            raise _hidden_by_decorator(name, method)
        takes_self = not isinstance(inspect.getattr_static(cls, name), staticmethod | classmethod)
        tools.append(cached_tool(method, takes_self))
    return tools


def _is_marked(name: str, value: object) -> bool:
    """The mark may lie under `staticmethod`, or under a decorator that did not pass it on."""
    if hasattr(value, _MARK):
        return True
    if isinstance(value, staticmethod | classmethod):
        return hasattr(value.__func__, _MARK)
    if not inspect.isfunction(value) or value.__name__ == name:
        return False
    return any(inner.__name__ == name and hasattr(inner, _MARK) for inner in _enclosed_functions(value))
