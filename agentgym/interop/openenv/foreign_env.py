"""How the JSON actions and observations of an OpenEnv server that is not ours become messages and tools."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from agentgym.base.errors import ConfigError, suggest
from agentgym.core.images.content import Content
from agentgym.core.messages import Message, Schema, ToolCall, observation_info, observation_text, with_content
from agentgym.core.observations import bound
from agentgym.gym.env import Info, Step
from agentgym.gym.grading import finite, yes_or_no
from agentgym.interop.foreign_tools import plain_schema, result_content, tool_schemas
from agentgym.interop.openenv.client import Description
from agentgym.interop.openenv.foreign_pictures import json_content
from agentgym.interop.openenv.wire import Json, Refused

Send: TypeAlias = Callable[[Json], Awaitable[Json]]

_MAX_CALLS = 8
_AGENTS_FAULT = {"VALIDATION_ERROR": "arguments", "EXECUTION_ERROR": "raised"}
_TOOL_ERRORS = {"tool_not_found": "unknown_tool", "invalid_args": "arguments", "timeout": "timeout"}


class _Result(NamedTuple):
    """What came of one action that was meant for the server."""

    shown: Content
    error: str | None = None
    reward: float = 0.0
    done: bool = False


@dataclass(frozen=True)
class ForeignSettings:
    """The options of `RemoteEnv` that say how another project's server is played."""

    max_turns: int = 50
    max_observation_chars: int = 4000
    success_reward: float = 1.0
    observation: str | None = None


class Translator:
    """Turns the agent's turns into a server's actions, and its replies into observations. It never changes.

    An action with one free text field is the agent's text. One that calls the server's tools gives those
    tools, and text ends the episode. Any other becomes a single tool, `act`.
    """

    def __init__(self, server: Description, settings: ForeignSettings) -> None:
        self._settings = settings
        self._has_tools = server.tools is not None
        action = plain_schema(server.action or {})
        fields = {name: schema for name, schema in action.get("properties", {}).items() if name != "metadata"}
        needed = action.get("required") or list(fields)
        is_text = len(needed) == 1 and not self._has_tools and _is_free_text(fields.get(needed[0], {}))
        self._text_field: str | None = needed[0] if is_text else None
        parameters = {"properties": fields, "required": action.get("required", [])}
        act = {"name": "act", "description": action.get("description", "Take an action."), "inputSchema": parameters}
        schemas = tool_schemas(server.tools or ([] if is_text else [act]))
        self._names = {schema["function"]["name"]: own for own, schema in schemas.items()}
        self.tools: list[Schema] = list(schemas.values())

    def content(self, reply: Json) -> Content:
        """An observation with one field is that field, and one with several is JSON."""
        fields = dict(reply.get("observation") or {})
        metadata = fields.pop("metadata", None) or reply.get("metadata")
        chosen = self._settings.observation
        if chosen is not None:
            if chosen not in fields:
                raise ConfigError(f'The server\'s observation has no field "{chosen}". {suggest(chosen, fields)}')
            fields = {chosen: fields[chosen]}
        fields = {name: value for name, value in fields.items() if value is not None}
        values = list(fields.values())
        if len(values) == 1 and isinstance(values[0], str):
            return _encodable(json_content(values[0]))
        # A tool environment's reset has no fields, and says what it has to say in the metadata.
        shown = fields or (metadata if self._has_tools else None)
        return _encodable(json_content(shown)) if shown else Content("")

    async def step(self, message: Message, turn: int, send: Send) -> Step:
        results = await self._play(message, send)
        replies = [
            with_content(Message("tool" if call_id else "user", call_id=call_id, error=result.error), result.shown)
            for call_id, result in results
        ]
        if len(results) == _MAX_CALLS and len(message.tool_calls) > _MAX_CALLS:
            replies[0] = replace(replies[0], warning=f"Only the first {_MAX_CALLS} calls ran.")
        replies = bound(replies, self._settings.max_observation_chars)
        _, last = results[-1]
        reward = sum(result.reward for _, result in results)
        truncated = not last.done and turn >= self._settings.max_turns
        info: Info = observation_info(replies)
        info["turn_rewards"] = {"turn": reward - last.reward if last.done else reward}
        if last.done or truncated:
            info["outcome_rewards"] = {"outcome": last.reward} if last.done else {}
            info["success"] = last.done and last.reward >= self._settings.success_reward
        return observation_text(replies), reward, last.done, truncated, info

    async def _play(self, message: Message, send: Send) -> list[tuple[str | None, _Result]]:
        """Send a turn's actions. Each result comes with the id of its call, if it was one."""
        if self._text_field is not None:
            return [(None, await self._act({self._text_field: message.text}, send))]
        if not message.tool_calls and self._has_tools:
            return [(None, _Result(Content(""), done=True))]
        if not message.tool_calls:
            return [(None, _Result(_error("reply with a call to act."), "malformed"))]
        results: list[tuple[str | None, _Result]] = []
        for call in message.tool_calls[:_MAX_CALLS]:
            result = await self._call(call, send)
            results.append((call.id, result))
            if result.done:
                break
        return results

    async def _call(self, call: ToolCall, send: Send) -> _Result:
        if call.error:
            return _Result(_error(f"could not read the call: {call.error}"), "malformed")
        if call.name not in self._names:
            return _Result(_error(f'there is no tool "{call.name}". {suggest(call.name, self._names)}'), "unknown_tool")
        if not self._has_tools:
            return await self._act(dict(call.arguments), send)
        action = {"type": "call_tool", "tool_name": self._names[call.name], "arguments": call.arguments}
        return await self._act(action, send)

    async def _act(self, action: Json, send: Send) -> _Result:
        try:
            reply = await send(action)
        except Refused as error:
            if error.code not in _AGENTS_FAULT:
                raise
            return _Result(_error(str(error)), _AGENTS_FAULT[error.code])
        reward = finite("step", reply.get("reward") or 0.0)
        done = yes_or_no("The server's done", reply.get("done") or False)
        observation = reply.get("observation") or {}
        if not self._has_tools or "tool_name" not in observation:
            return _Result(self.content(reply), None, reward, done)
        failure = observation.get("error")
        if not isinstance(failure, Mapping):
            return _Result(_encodable(result_content(observation.get("result"))), None, reward, done)
        if failure.get("error_type") == "transport_error":
            raise Refused(str(failure.get("message")))
        kind = _TOOL_ERRORS.get(str(failure.get("error_type")), "raised")
        return _Result(_error(str(failure.get("message"))), kind, reward, done)


def _is_free_text(schema: Schema) -> bool:
    return schema.get("type") == "string" and not {"enum", "const"} & schema.keys()


def _error(text: str) -> Content:
    return _encodable(Content(f"Error: {text}"))


def _encodable(content: Content) -> Content:
    """One character takes the place of one, so the pictures stay at theirs."""
    return content._replace(text=content.text.encode(errors="replace").decode())
