"""An agent behind an OpenAI-compatible endpoint. Its nodes hold text and no tokens."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from agentgym.agents.text_agent import TextAgent
from agentgym.chat.formats import attempts_a_call
from agentgym.chat.formats.compact import describe_tools, parse_compact, write_example_call
from agentgym.chat.images.entries import forms, with_places
from agentgym.chat.images.processor import images_in
from agentgym.core.entries import join_user_entries, text_entry, with_system_text
from agentgym.core.images.content import Part, openai_parts
from agentgym.core.messages import Message, Schema, ToolCall, before_stop
from agentgym.core.tree import Node
from agentgym.gym.env import Env
from agentgym.models.served.endpoint import ContextFull, Endpoint
from agentgym.models.served.replies import UNREADABLE_CALL, Reply

_CLOSERS = ("</", ")", "}")


class EndpointAgent(TextAgent):
    remote = True

    def __init__(
        self, endpoint: Endpoint, temperature: float, stop: Sequence[str] = (), max_context_tokens: int | None = None
    ) -> None:
        self._endpoint = endpoint
        self._temperature = temperature
        self._max_context_tokens = max_context_tokens
        self._compact = endpoint.settings.tool_format == "compact"
        # A server drops its stop string. One that closes a tag or a call is part of the reply, and so is applied here.
        self._closers = [text for text in stop if text.startswith(_CLOSERS)]
        self._stop = [text for text in stop if not text.startswith(_CLOSERS)]

    async def act(self, context: Node, env: Env, seed: int, max_tokens: int) -> Node:
        async def ask(with_pictures: bool) -> Reply:
            return await self._endpoint.complete(self._body(context, env.tools, with_pictures), seed, max_tokens)

        conversation = [message for node in context.path() for message in node.messages]
        reply = self._cut_at_stop(await self._endpoint.with_pictures_or_words(conversation, ask))
        if reply.usage and self._max_context_tokens and reply.usage.input_tokens >= self._max_context_tokens:
            raise ContextFull("The conversation is longer than rollout.max_context_tokens.")
        text, message = self._read(reply, context, env.tools)
        return Node(
            context,
            "action",
            (message,),
            text,
            stop_reason=reply.stop_reason,
            reported_usage=reply.usage,
            reasoning_fields=reply.reasoning_fields or None,
            dropped_fields=reply.dropped_fields,
            cached_tokens=reply.cached_tokens,
        )

    def _body(self, context: Node, tools: Sequence[Schema], with_pictures: bool) -> dict[str, Any]:
        write = _compact_messages if self._compact else _native_messages
        messages = write(context, tools, with_pictures)
        return {
            # A lone surrogate, as from a badly decoded file, cannot be sent.
            "messages": json.loads(json.dumps(messages, ensure_ascii=False).encode(errors="replace")),
            "tools": list(tools) if tools and not self._compact else None,
            "temperature": self._temperature,
            "stop": self._stop or None,
        }

    def _cut_at_stop(self, reply: Reply) -> Reply:
        """The strings that the server was given are applied too, since it may have refused or ignored them."""
        whole = reply.text.lstrip()
        text = before_stop(whole, self._stop)
        for closer in self._closers:
            before, found, _ = text.partition(closer)
            text = before + found
        return reply if text == whole else replace(reply, text=text, stop_reason="stop")

    def _read(self, reply: Reply, context: Node, tools: Sequence[Schema]) -> tuple[str, Message]:
        """The text of the action's node, and its message."""
        if tools and self._compact:
            content, written = parse_compact(reply.text, tools)
            if not written and attempts_a_call(content, tools):
                written = [ToolCall("", error="write it as name(arguments)")]
            return reply.text, Message.from_action(Message("assistant", content, written, reply.reasoning))
        calls = reply.calls
        if tools and not calls and attempts_a_call(reply.text, tools):
            calls = (UNREADABLE_CALL,)  # the server could not parse it
        message = Message("assistant", reply.text.strip(), _with_distinct_ids(calls, context), reply.reasoning)
        return message.text, message


def _with_distinct_ids(calls: Sequence[ToolCall], context: Node) -> tuple[ToolCall, ...]:
    """A call with no id, or with that of another call in the reply, gets one that is new to the conversation."""
    earlier = [call for node in context.path() for message in node.messages for call in message.tool_calls]
    taken = {call.id for call in (*earlier, *calls)}
    # Nine letters and digits, which is what the strictest servers take.
    numbered = (f"call{number:05d}" for number in itertools.count())
    unused = (call_id for call_id in numbered if call_id not in taken)
    distinct: dict[str, ToolCall] = {}
    for call in calls:
        call_id = call.id if call.id and call.id not in distinct else next(unused)
        distinct[call_id] = replace(call, id=call_id)
    return tuple(distinct.values())


def request_messages(
    messages: Sequence[Message], tools: Sequence[Schema], with_pictures: bool = True
) -> list[dict[str, Any]]:
    """A conversation as a request holds it."""
    return _native_messages(Node(None, "prompt", tuple(messages), ""), tools, with_pictures)


def _shown(node: Node, with_pictures: bool) -> Sequence[Message]:
    return node.messages if with_pictures else [replace(message, images=()) for message in node.messages]


def _native_messages(context: Node, tools: Sequence[Schema], with_pictures: bool) -> list[dict[str, Any]]:
    """Servers insist on one result for every call. An environment may answer fewer, or answer as the user.

    OpenAI takes no picture in a tool's message, so those of a turn's results follow the last of them, from the user.
    """
    sent: list[dict[str, Any]] = []
    waiting: list[str] = []
    moved: list[Part] = []
    numbers = itertools.count(1)

    def close_turn() -> None:
        sent.extend({"role": "tool", "tool_call_id": id, "content": "No result."} for id in waiting)
        waiting.clear()
        if moved:
            sent.append({"role": "user", "content": openai_parts(moved)})
            moved.clear()

    for node in context.path():
        for message in _shown(node, with_pictures):
            if waiting and (message.role == "tool" or node.kind == "observation"):
                answered = message.call_id if message.call_id in waiting else waiting[0]
                waiting.remove(answered)
                text, pictures = _take_out_pictures(message, numbers)
                sent.append({"role": "tool", "tool_call_id": answered, "content": text})
                moved += pictures
                continue
            close_turn()
            sent.append(_native_message(message, node.reasoning_fields or {}, tools))
            waiting += [call.id for call in message.tool_calls]
    close_turn()
    return sent


def _take_out_pictures(result: Message, numbers: Iterator[int]) -> tuple[str, list[Part]]:
    """The result's text with a label in the place of each picture, and the pictures, each after its label."""
    if not result.images:
        return result.text, []
    text = ""
    labelled: list[Part] = []
    for part in result.parts:
        if isinstance(part, str):
            text += part
        else:
            label = f"[picture {next(numbers)}]"
            text += label
            labelled += [label, part]
    return text, labelled


def _native_message(message: Message, reasoning_fields: Mapping[str, Any], tools: Sequence[Schema]) -> dict[str, Any]:
    role = "user" if message.role == "tool" else message.role
    content = openai_parts(message.parts) if message.images else replace(message, tool_calls=()).text
    entry = {"role": role, "content": content, **reasoning_fields}
    fields_of_calls = dict(enumerate(entry.pop("tool_calls", ())))
    if message.tool_calls:
        calls = enumerate(message.tool_calls)
        entry["tool_calls"] = [_native_call(call, tools) | fields_of_calls.get(index, {}) for index, call in calls]
    return entry


def _native_call(call: ToolCall, tools: Sequence[Schema]) -> dict[str, Any]:
    """A call that could not be read goes back in a form that the server will not refuse in its turn."""
    name = call.name
    if not any(tool["function"]["name"] == name for tool in tools):
        name = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:64] or "unreadable"
    strict = json.loads(json.dumps(dict(call.arguments), default=repr), parse_constant=str)  # JSON has no NaN
    arguments = json.dumps(strict, ensure_ascii=False)
    return {"id": call.id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _compact_messages(context: Node, tools: Sequence[Schema], with_pictures: bool) -> list[dict[str, Any]]:
    """The conversation as a local model with no tools in its template sees it, with replies as they were written."""
    messages = [
        Message("assistant", node.text) if node.kind == "action" else message
        for node in context.path()
        for message in _shown(node, with_pictures)
    ]
    if not images_in(messages):
        return compact_entries(messages, tools)
    pictures = iter(openai_parts(images_in(messages)))
    entries = next(forms(compact_entries(list(map(with_places, messages)), tools), marked=""))
    for entry in entries:
        if isinstance(entry["content"], list):
            entry["content"] = [next(pictures) if part["type"] == "image" else part for part in entry["content"]]
    return entries


def compact_entries(messages: Sequence[Message], tools: Sequence[Schema]) -> list[dict[str, Any]]:
    """A whole conversation with its tools and calls as text."""
    shown = with_system_text(messages, describe_tools(tools)) if tools else messages
    return join_user_entries(
        text_entry(message, (write_example_call(call, tools) for call in message.tool_calls)) for message in shown
    )
