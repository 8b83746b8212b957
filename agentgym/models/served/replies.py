"""Reads a chat completion: its answer, its reasoning, its calls and why it ended."""

import functools
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from agentgym.core.messages import ToolCall
from agentgym.core.tree import StopReason, Usage
from agentgym.models.served.thoughts import GEMINI_TAGS, USUAL_TAGS, split_thoughts

REASONING_FIELDS = ("reasoning_content", "reasoning_details", "reasoning", "extra_content")
"""What providers add to a reply, and need back with it in later requests."""
UNREADABLE_CALL = ToolCall("", error="it is not a well-formed tool call")

_log = logging.getLogger("agentgym")
# Finish reasons. Gemini gives its own names, either alone or after a prefix, as in "content_filter: SAFETY".
_CUT = re.compile(r"length|max_tokens", re.IGNORECASE)
_FILTERED = re.compile(r"content_filter|refusal|safety|recitation|blocklist|prohibited_content|spii", re.IGNORECASE)
_BAD_CALL = re.compile(r"malformed_function_call|unexpected_tool_call", re.IGNORECASE)


@dataclass(frozen=True)
class Reply:
    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    stop_reason: StopReason = "stop"
    usage: Usage | None = None
    reasoning_fields: Mapping[str, Any] = field(default_factory=dict)
    """As `Node.reasoning_fields`."""
    dropped_fields: tuple[str, ...] = ()
    """As `Node.dropped_fields`."""
    cached_tokens: int = 0


def read_reply(body: Any) -> Reply | None:
    """The first choice of a completion, or None if there is no reply in it."""
    match body:
        case {"choices": [dict(choice), *_]}:
            reply = _read_choice(choice, _usage(body.get("usage")))
            return reply and replace(reply, cached_tokens=cached_tokens(body.get("usage")))
    return None


def _read_choice(choice: Mapping[str, Any], usage: Usage | None) -> Reply | None:
    finish = str(choice.get("finish_reason") or "")
    message = choice.get("message")
    if not isinstance(message, dict):
        if not any(reason.search(finish) for reason in (_CUT, _FILTERED, _BAD_CALL)):
            return None
        message = {}
    parts = _read_parts(message.get("content"))
    refusal = parts["refusal"] or _text(message.get("refusal"))
    separate = [text for text in (_separate_reasoning(message), parts["reasoning"]) if text]
    tags = GEMINI_TAGS if _marks_thought(message) else USUAL_TAGS
    thoughts, text = split_thoughts(parts["text"], tags, server_split=bool(separate))
    reasoning = "\n".join([*separate, *thoughts])
    stop_reason = _stop_reason(finish, refused=bool(refusal))
    listed = _as_list(message.get("tool_calls") or message.get("function_call"))
    calls = tuple(_read_call(call, cut=stop_reason == "length") for call in listed)
    if not calls and (_BAD_CALL.search(finish) or (finish == "tool_calls" and not text.strip())):
        calls = (UNREADABLE_CALL,)  # the model wrote a call, and the server could not parse it
    if not (finish or text or refusal or calls):
        return None
    return Reply(text or refusal, reasoning, calls, stop_reason, usage, _reasoning_fields(message, listed))


def _stop_reason(finish: str, *, refused: bool) -> StopReason:
    if refused or _FILTERED.search(finish):
        return "content_filter"
    return "length" if _CUT.search(finish) else "stop"


def _read_parts(content: object) -> dict[str, str]:
    """The text, the reasoning and the refusal of a message's content, which may be a list of parts."""
    read = {"text": "", "reasoning": "", "refusal": ""}
    for part in _as_list(content):
        match part:
            case {"type": "thinking" | "reasoning"}:
                read["reasoning"] += _read_parts(part.get("thinking") or part.get("text"))["text"]
            case {"thought": True, "text": text}:
                read["reasoning"] += _text(text)
            case {"type": "refusal"}:
                read["refusal"] += _text(part.get("refusal"))
            case str(text) | {"text": str(text)}:
                read["text"] += _text(text)
            case {"type": str(kind)}:
                report_left_out(kind)
            case _:
                report_left_out(type(part).__name__)
    return read


@functools.cache
def report_left_out(kind: str) -> None:
    _log.warning("An endpoint's reply has content of the type %.60r, which is not text and is left out.", kind)


def _separate_reasoning(message: Mapping[str, Any]) -> str:
    """Servers that fill several of these fields put the same reasoning in each."""
    details = [detail for detail in _as_list(message.get("reasoning_details")) if isinstance(detail, dict)]
    readable = [_text(detail.get("text") or detail.get("summary")) for detail in details]
    plain = _text(message.get("reasoning_content") or message.get("reasoning"))
    return plain or "\n".join(filter(None, readable))


def _marks_thought(message: Mapping[str, Any]) -> bool:
    """Whether Gemini says that the content holds its thoughts, which it puts between tags of its own."""
    match message:
        case {"extra_content": {"google": {"thought": True}}}:
            return True
    return False


def _reasoning_fields(message: Mapping[str, Any], calls: list[Any]) -> dict[str, Any]:
    """An empty string is kept, since DeepSeek insists on the field even then."""
    fields = {name: message[name] for name in REASONING_FIELDS if message.get(name) is not None}
    if _marks_thought(message):
        del fields["extra_content"]  # the answer goes back without the thoughts, and must not be marked as one
    of_calls = [_reasoning_fields(call, []) if isinstance(call, dict) else {} for call in calls]
    if any(of_calls):
        fields["tool_calls"] = of_calls
    return fields


def _read_call(call: Any, *, cut: bool) -> ToolCall:
    if not isinstance(call, dict):
        return UNREADABLE_CALL
    call_id = str(call.get("id") or "")
    function = call.get("function", call)
    if not isinstance(function, dict):
        return replace(UNREADABLE_CALL, id=call_id)
    arguments = function.get("arguments")
    blank = arguments is None or (isinstance(arguments, str) and not arguments.strip())
    if blank and not cut:  # a reply that was cut may have ended before the arguments began
        arguments = {}
    return ToolCall.from_raw(function.get("name"), arguments, call_id)


def _usage(usage: object) -> Usage | None:
    """Gemini counts reasoning in the total alone, and leaves out a count of 0."""
    match usage:
        case {"prompt_tokens": int(read), "completion_tokens": int(written), "total_tokens": int(total)}:
            return Usage(read, max(written, total - read))
        case {"prompt_tokens": int(read), "completion_tokens": int(written)}:
            return Usage(read, written)
        case {"prompt_tokens": int(read), "total_tokens": int(total)}:
            return Usage(read, max(total - read, 0))
    return None


def cached_tokens(usage: object) -> int:
    """How many of the prompt's tokens the server read from its cache. The second spelling is DeepSeek's."""
    match usage:
        case {"prompt_tokens": int(read), "prompt_tokens_details": {"cached_tokens": int(cached)}}:
            return min(cached, read)
        case {"prompt_tokens": int(read), "prompt_cache_hit_tokens": int(cached)}:
            return min(cached, read)
    return 0


def _as_list(value: object) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _text(value: object) -> str:
    """JSON can spell a lone surrogate, which could be neither printed nor sent again."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else ""
