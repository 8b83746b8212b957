"""The tool objects of LangChain and smolagents, which declare their schema. Neither library is imported."""

import functools
import inspect
import operator
import re
import types
from collections.abc import Callable, Mapping
from typing import Any, Literal

import pydantic

from agentgym.base.concurrency import is_async
from agentgym.base.errors import ConfigError
from agentgym.core.messages import Schema
from agentgym.core.tasks import Task
from agentgym.gym.tools.arguments import Arguments, Parameter, without_titles
from agentgym.gym.tools.functions import Tool, cached_tool, tool_schema

_JSON_TYPES = {
    "string": str,
    "integer": int,
    "number": float,
    "boolean": bool,
    "array": list,
    "object": dict,
    "null": type(None),
}


def as_tool(value: Any) -> Tool:
    """An item of `ToolEnv(tools=...)` as a tool."""
    if hasattr(value, "tool_call_schema") and hasattr(value, "invoke"):
        return _from_langchain(_instance(value))
    if isinstance(getattr(value, "inputs", None), Mapping) and hasattr(value, "forward"):
        return _from_smolagents(_instance(value))
    try:
        hash(value)
    except TypeError:
        return Tool(value)
    return cached_tool(value, False)


def _instance(value: Any) -> Any:
    if isinstance(value, type):
        raise ConfigError(f"{value.__name__} is a class of tools. Pass one of them: {value.__name__}().")
    return value


class _DeclaredTool(Tool):
    """It is passed only the arguments that the agent gave, so that its own defaults hold.

    Args:
        owner: The object, which has a `name` and a `description`.
        function: Runs the tool, given the arguments as keywords.
        parameters: Their JSON schema.
        model: Checks them more deeply than the types in the schema do.
    """

    def __init__(
        self,
        owner: Any,
        function: Callable[..., Any],
        parameters: Schema,
        model: type[pydantic.BaseModel] | None = None,
    ) -> None:
        self.function = function
        self.is_method = False
        self.shows_images = getattr(owner, "output_type", None) == "image"
        self.is_async = is_async(function)
        self.name = re.sub(r"\W|^(?=\d)", "_", owner.name)  # some formats write a call as Python does
        parameters = {"type": "object", "properties": {}} | without_titles(parameters)
        parameters.pop("description", None)  # a copy of the tool's
        self.schema = tool_schema(self.name, inspect.cleandoc(owner.description), parameters)
        required = parameters.get("required", ())
        fields = [
            Parameter(name, _annotation(schema), ... if name in required else None)
            for name, schema in parameters["properties"].items()
        ]
        self._arguments = Arguments(self.name, fields)
        self._model = model

    def bind(self, arguments: Mapping[str, Any], task: Task) -> tuple[list[Any], dict[str, Any]]:
        given = {name: value for name, value in self._arguments.read(arguments).items() if name in arguments}
        if self._model is not None:
            self._arguments.validate(self._model, given)
        return [], given


def _annotation(schema: Schema) -> Any:
    """The Python type for a JSON schema, which leaves bounds and the fields of objects unchecked."""
    if schema.get("enum"):
        return Literal[tuple(schema["enum"])]
    if schema.get("anyOf"):  # smolagents puts `items` beside it
        choices = [_annotation({"items": schema.get("items")} | choice) for choice in schema["anyOf"]]
        return functools.reduce(operator.or_, choices)
    if schema.get("type") == "array" and isinstance(schema.get("items"), dict):
        return types.GenericAlias(list, _annotation(schema["items"]))
    kinds = schema.get("type", "any")
    kinds = [kinds] if isinstance(kinds, str) else kinds
    return functools.reduce(operator.or_, [_JSON_TYPES.get(kind, Any) for kind in kinds])


def _from_langchain(tool: Any) -> Tool:
    only_async = getattr(tool, "coroutine", None) and not getattr(tool, "func", None)
    function = functools.partial(_ainvoke if only_async else _invoke, tool)
    declared = tool.tool_call_schema
    if isinstance(declared, dict):
        return _DeclaredTool(tool, function, declared)
    if not issubclass(declared, pydantic.BaseModel):
        raise ConfigError(f"Tool {tool.name}: its args_schema is not a model of pydantic 2. Make it one.")
    parameters = declared.model_json_schema()
    if set(tool.args) != set(parameters["properties"]):  # the class `Tool`, whose one input only `args` tells of
        return _DeclaredTool(tool, function, {"properties": tool.args, "required": list(tool.args)})
    for name, field in tool.get_input_schema().model_fields.items():
        if field.is_required() and name not in declared.model_fields:
            raise ConfigError(f"Tool {tool.name} needs LangChain to inject {name}. Call it from a function that does.")
    return _DeclaredTool(tool, function, parameters, declared)


def _invoke(tool: Any, /, **arguments: Any) -> Any:
    return tool.invoke(arguments)


async def _ainvoke(tool: Any, /, **arguments: Any) -> Any:
    return await tool.ainvoke(arguments)


def _from_smolagents(tool: Any) -> Tool:
    if getattr(tool, "output_type", None) != "image":
        _refuse_media(tool.name, "its result", getattr(tool, "output_type", None))
    signature = inspect.signature(tool.forward).parameters
    properties = {}
    required = []
    for name, declared in tool.inputs.items():
        schema = {key: value for key, value in declared.items() if key not in ("type", "nullable")}
        kinds = declared.get("type", "any")
        kinds = [kinds] if isinstance(kinds, str) else list(kinds)
        for kind in kinds:
            _refuse_media(tool.name, name, kind)
        # "nullable" stands both for an input that has a default and for one that may be None.
        default = signature[name].default if name in signature else None
        has_default = default is not inspect.Parameter.empty
        if not (declared.get("nullable") and has_default):
            required.append(name)
        if declared.get("nullable") and (default is None or not has_default) and "null" not in kinds:
            kinds.append("null")
        if "null" in kinds and "enum" in schema:
            schema["enum"] = list(dict.fromkeys([*schema["enum"], None]))
        if "any" not in kinds:
            schema |= {"type": kinds[0]} if len(kinds) == 1 else {"anyOf": [{"type": kind} for kind in kinds]}
        properties[name] = schema
    function = tool if callable(tool) else tool.forward
    return _DeclaredTool(tool, function, {"properties": properties, "required": required})


def _refuse_media(tool_name: str, place: str, kind: object) -> None:
    if kind in ("image", "audio"):
        raise ConfigError(
            f'Tool {tool_name}: {place} is of type "{kind}", which an agent can neither write nor hear. Leave it out.'
        )
