"""Messages as the entries that chat templates and endpoints read."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from agentgym.core.messages import Message


def native_entry(message: Message) -> dict[str, Any]:
    """A message as chat templates read it: OpenAI's form, with a call's arguments as an object."""
    entry: dict[str, Any] = {"role": message.role, "content": replace(message, tool_calls=()).text}
    if message.role == "tool":
        entry["tool_call_id"] = message.call_id
    if message.tool_calls:
        entry["tool_calls"] = [
            {"type": "function", "id": call.id, "function": {"name": call.name, "arguments": dict(call.arguments)}}
            for call in message.tool_calls
        ]
    return entry


def text_entry(message: Message, calls: Iterable[str]) -> dict[str, Any]:
    """A message for a template that knows no tools. `calls` are its calls, written out."""
    text = "\n".join(filter(None, [message.warning, message.content, *calls]))
    return {"role": "user" if message.role == "tool" else message.role, "content": text}


def join_user_entries(entries: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Join consecutive user entries into one, since many templates insist that roles alternate."""
    joined: list[dict[str, Any]] = []
    for entry in entries:
        if joined and entry["role"] == joined[-1]["role"] == "user":
            joined[-1]["content"] += f"\n{entry['content']}"
        else:
            joined.append(dict(entry))
    return joined


def with_system_text(messages: Sequence[Message], text: str) -> list[Message]:
    """The messages with `text` at the end of their system prompt, which is added if there is none."""
    system = ""
    if messages[0].role == "system":
        system = messages[0].content
        messages = messages[1:]
    return [Message("system", f"{system}\n\n{text}".lstrip()), *messages]
