"""Writes a request for a chat completion as one for OpenAI's Responses API."""

from collections.abc import Mapping, Sequence
from typing import Any

from agentgym.models.served.responses_replies import REASONING_ITEMS, Item, answering, joined_text


def write_request(chat: Mapping[str, Any]) -> dict[str, Any]:
    """A field that has the same name in both APIs is passed on."""
    request = dict(chat)
    request["input"] = [item for message in request.pop("messages") for item in _items(message)]
    request["max_output_tokens"] = request.pop("max_tokens")
    if "tools" in request:
        request["tools"] = [_tool(tool["function"]) for tool in request["tools"]]
    return request


def _tool(function: Mapping[str, Any]) -> dict[str, Any]:
    """Unless it is told otherwise, this API makes a schema strict, and so makes every argument required."""
    return {"type": "function", "parameters": {"type": "object", "properties": {}}, "strict": False, **function}


def _items(message: Mapping[str, Any]) -> list[Item]:
    content = message["content"]
    if message["role"] == "tool":
        return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": content}]
    if message["role"] == "assistant":
        calls = [_call(call) for call in message.get("tool_calls", ())]
        return _reply_items(content, calls, message.get(REASONING_ITEMS, ()))
    if isinstance(content, list):
        content = [_part(part) for part in content]
    return [{"type": "message", "role": message["role"], "content": content}]


def _part(part: Mapping[str, Any]) -> dict[str, Any]:
    if part["type"] == "text":
        return {"type": "input_text", "text": part["text"]}
    return {"type": "input_image", "image_url": part["image_url"]["url"], "detail": "auto"}


def _call(call: Mapping[str, Any]) -> Item:
    return {"type": "function_call", "call_id": call["id"], **call["function"]}


def _reply_items(text: str, calls: Sequence[Item], received: Sequence[Item]) -> list[Item]:
    """The items that the server sent, in their order, with the text and the calls that the conversation now holds.

    The text may have been cut at a stop string since, and a call may have been mended or given another id.
    """
    unplaced = list(calls)
    items = []
    for item in _with_text(received, text):
        if item["type"] != "function_call":
            items.append(item)
        elif unplaced:
            items.append(item | unplaced.pop(0))
    while items and items[-1]["type"] == "reasoning":  # OpenAI refuses reasoning that led to nothing
        items.pop()
    if not answering(items) and (text or not calls):
        items.insert(0, {"type": "message", "role": "assistant", "content": text})
    return [_as_input(item) for item in (*items, *unplaced)]


def _with_text(items: Sequence[Item], text: str) -> Sequence[Item]:
    """If the answer is no longer the one that was received, its first message holds all of the new one."""
    messages = answering(items)
    if not messages or text == joined_text(messages).strip():
        return items
    first, *others = messages
    changed = first | {"content": [{"type": "output_text", "text": text, "annotations": []}]}
    return [changed if item is first else item for item in items if not any(item is other for other in others)]


def _as_input(item: Item) -> Item:
    """A message with no id is not taken as one of the server's own, and must hold plain text."""
    if item["type"] != "message" or "id" in item:
        return item
    plain = {"type": "message", "role": "assistant", "content": joined_text([item])}
    return plain | {"phase": item["phase"]} if "phase" in item else plain
