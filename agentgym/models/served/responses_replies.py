"""Reads a reply of OpenAI's Responses API, by the rules for a chat completion."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from agentgym.models.served.replies import Reply, read_reply, report_left_out

Item: TypeAlias = dict[str, Any]

REASONING_ITEMS = "reasoning_items"
"""The key of `Reply.reasoning_fields` for a reply's reasoning items, with its other items in their places."""

_KNOWN_TYPES = ("message", "reasoning", "function_call")


def read_response(body: Any, request: Mapping[str, Any]) -> Reply | None:
    """None if there is no reply in it."""
    if not (isinstance(body, dict) and isinstance(body.get("output"), list)):
        return None
    items = [_without_nulls(item) for item in body["output"] if isinstance(item, dict)]
    for item in items:
        if item.get("type") not in _KNOWN_TYPES:
            report_left_out(str(item.get("type")))
    choice = {"message": _chat_message(items), "finish_reason": _finish_reason(body)}
    reply = read_reply({"choices": [choice], "usage": chat_usage(body.get("usage"))})
    if reply is None:
        return None
    if reply.stop_reason == "stop" and not reply.calls and _used_every_token(reply, request):
        reply = replace(reply, stop_reason="length")  # `transformers serve` calls every reply completed
    kept = _to_hand_back(items)
    return replace(reply, reasoning_fields={REASONING_ITEMS: kept} if kept else {})


def first_token_alternatives(body: Mapping[str, Any]) -> Any:
    """The likeliest first tokens of the answer. Raises `LookupError` if the server gave none."""
    return answering(body["output"])[0]["content"][0]["logprobs"][0]["top_logprobs"]


def chat_usage(usage: object) -> dict[str, Any]:
    """The counts under the names that a chat completion has for them."""
    if not isinstance(usage, dict):
        return {}
    return {
        "prompt_tokens": usage.get("input_tokens"),
        "prompt_tokens_details": usage.get("input_tokens_details"),
        "completion_tokens": usage.get("output_tokens"),
        "total_tokens": usage.get("total_tokens"),
    }


def answering(items: Sequence[Item]) -> list[Item]:
    """The messages that make up the answer. Commentary is a part of it only if there is nothing else."""
    messages = [item for item in items if item.get("type") == "message"]
    return [message for message in messages if message.get("phase") != "commentary"] or messages


def joined_text(messages: Sequence[Item]) -> str:
    texts = ["".join(_texts(message.get("content"))) for message in messages]
    return "\n".join(filter(None, texts))


def _texts(parts: object) -> list[str]:
    texts = []
    for part in _listed(parts):
        match part:
            case str(text) | {"text": str(text)} | {"refusal": str(text)}:
                texts.append(text)
    return texts


def _chat_message(items: Sequence[Item]) -> dict[str, Any]:
    answer = answering(items)
    parts: list[Any] = []
    thoughts: list[str] = []
    calls = []
    for item in items:
        if item.get("type") == "function_call":
            calls.append({"id": item.get("call_id"), "function": item})
        elif item.get("type") == "reasoning":
            thoughts += _texts(item.get("content")) or _texts(item.get("summary"))
        elif item in answer:
            if parts and joined_text([item]):
                parts.append("\n")
            parts += _listed(item.get("content"))
        elif item.get("type") == "message":
            thoughts.append(joined_text([item]))
    return {"content": parts, "reasoning_content": "\n".join(thoughts), "tool_calls": calls}


def _finish_reason(body: Mapping[str, Any]) -> str | None:
    """A reply that is unfinished for any other reason has already been read as a failure."""
    match body:
        case {"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}:
            return "content_filter"
        case {"status": "incomplete"}:
            return "length"
        case {"status": "completed"}:
            return "stop"
    return None


def _used_every_token(reply: Reply, request: Mapping[str, Any]) -> bool:
    limit = request.get("max_output_tokens")
    return reply.usage is not None and isinstance(limit, int) and reply.usage.output_tokens >= limit


def _to_hand_back(items: Sequence[Item]) -> list[Item]:
    """What later requests need besides the text and the calls. It is empty for a reply with no reasoning or phase.

    An id ties an item to the reasoning before it, so ids go back only if all the reasoning can.
    """
    kept = [_place_of_call(item) if item.get("type") == "function_call" else item for item in items]
    if any(item.get("type") == "reasoning" for item in kept) and all(map(_stands_alone, kept)):
        return kept
    said = [item for item in kept if item.get("type") in ("message", "function_call")]
    if not any("phase" in item for item in said):
        return []
    return [{name: value for name, value in item.items() if name != "id"} for item in said]


def _place_of_call(call: Item) -> Item:
    return {name: call[name] for name in ("type", "id") if name in call}


def _stands_alone(item: Item) -> bool:
    """The server has stored nothing, so it cannot look up reasoning of which it gave only an id and a summary."""
    if item.get("type") == "reasoning":
        return bool(item.get("encrypted_content") or item.get("content"))
    return item.get("type") in _KNOWN_TYPES


def _without_nulls(value: Any) -> Any:
    """Servers write fields as null that they do not take as null."""
    if isinstance(value, dict):
        return {name: _without_nulls(inner) for name, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [_without_nulls(inner) for inner in value]
    return value


def _listed(parts: object) -> list[Any]:
    if isinstance(parts, list):
        return parts
    return [parts] if parts else []
