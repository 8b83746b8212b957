"""OpenAI's Responses API, from the server's side: reads a request, and writes a reply whole or as a stream."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt

from agentgym.core.images.content import Part
from agentgym.core.messages import ChatReply, ChatRequest, Message, Schema, ToolCall
from agentgym.gym.token_counter import TokenCounter
from agentgym.interop.proxy.protocol import (
    MODEL,
    BadRequest,
    ClientRequest,
    Json,
    Parameters,
    Pictures,
    Unsupported,
    function_as_read_back,
    named_event,
    of_types,
    openai_error,
    refuse_options,
    tool_schema,
    validated,
    warn_of_others,
    with_parts,
    write_function,
)

_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "background": (False,),
    "context_management": ([],),
    "conversation": (),
    "moderation": (),
    "prompt": (),
    "text.format.type": ("text",),
    "tool_choice": ("auto", "none"),
    "top_logprobs": (0,),
    "truncation": ("disabled",),
}
_IGNORED = (
    *("max_tool_calls", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "safety_identifier"),
    *("service_tier", "stream_options", "temperature", "text", "top_p", "user"),
)
_LOGPROBS = "message.output_text.logprobs"
# The options that a response repeats, with their defaults.
_REPEATED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "store": True,
    "tool_choice": "auto",
    "tools": [],
}


class _Part(BaseModel):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    file_id: str | None = None

    def read(self, pictures: Pictures) -> Part:
        if self.type == "input_image":
            return pictures.read(self.image_url or self.file_id or "")
        text = self.refusal if self.type == "refusal" else self.text
        if text is None:
            raise BadRequest(f"input: a part of type {self.type!r} needs its text.")
        return text


_Content: TypeAlias = (
    str | list[Annotated[_Part, of_types("a part", "input_text", "output_text", "text", "refusal", "input_image")]]
)


def _with_content(message: Message, content: _Content, pictures: Pictures) -> Message:
    return with_parts(message, [content] if isinstance(content, str) else (part.read(pictures) for part in content))


class _MessageItem(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _CallItem(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _ResultItem(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: _Content


class _ReasoningItem(BaseModel):
    type: Literal["reasoning"]


class _Reference(BaseModel):
    type: Literal["item_reference"]
    id: str


def _with_type(item: object) -> object:
    """A message and a reference may both leave out their type."""
    if not isinstance(item, dict) or item.get("type"):
        return item
    is_reference = "id" in item and "role" not in item
    return item | {"type": "item_reference" if is_reference else "message"}


_Item: TypeAlias = _MessageItem | _CallItem | _ResultItem | _ReasoningItem | _Reference
_ITEM_TYPES = ("message", "function_call", "function_call_output", "reasoning", "item_reference")
_Items: TypeAlias = list[
    Annotated[_Item, Field(discriminator="type"), of_types("an item", *_ITEM_TYPES), BeforeValidator(_with_type)]
]


class _Tool(BaseModel):
    name: str
    description: str | None = None
    parameters: Parameters | None = None


class _Reasoning(BaseModel):
    summary: str | None = None


class _Body(BaseModel):
    model_config = ConfigDict(strict=True)

    input: str | _Items = []
    instructions: str | None = None
    previous_response_id: str | None = None
    model: str | None = None
    tools: list[Annotated[_Tool, of_types("a tool", "function")]] | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: PositiveInt | None = None
    include: list[str] | None = None
    reasoning: _Reasoning | None = None
    store: bool | None = None
    stream: bool | None = None


class _Output(BaseModel):
    output: _Items


class ResponsesApi:
    def __init__(self, pictures: Pictures) -> None:
        self._pictures = pictures
        self._conversations: dict[str, list[Message]] = {}
        """By a stored response's id, all that was said up to its end. Its instructions are no part of that."""
        self._items: dict[str, _Item] = {}
        """The stored responses' output, by each item's id."""
        self._opening_calls: set[str] = set()
        """The ids of the calls that began a reply with no text. Text just before one is an earlier reply's."""

    def read(self, raw: Json) -> ClientRequest:
        refuse_options(raw, _UNSUPPORTED)
        warn_of_others(raw, {*_Body.model_fields, *_UNSUPPORTED, *_IGNORED, *_REPEATED})
        body = validated(_Body, raw)
        if _LOGPROBS in (body.include or ()):
            raise Unsupported(f'The proxy does not support include=["{_LOGPROBS}"]. Leave it out of the request.')
        messages = [Message("system", body.instructions)] if body.instructions else []
        if body.previous_response_id is not None:
            if body.previous_response_id not in self._conversations:
                raise _not_stored("previous_response_id", body.previous_response_id)
            messages += self._conversations[body.previous_response_id]
        messages += [Message("user", body.input)] if isinstance(body.input, str) else self._read_items(body.input)
        if not messages:
            raise BadRequest("input: the request holds no message.")
        request = ChatRequest(
            tuple(messages),
            tools=() if raw.get("tool_choice") == "none" else tuple(map(_schema, raw.get("tools") or ())),
            max_tokens=body.max_output_tokens,
        )
        return ClientRequest(
            request,
            model=body.model or MODEL,
            stream=bool(body.stream),
            one_call=body.parallel_tool_calls is False,
            options=_REPEATED | {name: raw[name] for name in _REPEATED if raw.get(name) is not None},
        )

    def count(self, raw: Json, count_tokens: TokenCounter) -> Json:
        return {"object": "response.input_tokens", "input_tokens": count_tokens(self.read(raw).request)}

    def write(self, reply: ChatReply, asked: ClientRequest, number: int) -> Json:
        why_incomplete = _why_incomplete(reply)
        status = "incomplete" if why_incomplete else "completed"
        wants_summary = bool((asked.options["reasoning"] or {}).get("summary"))
        whole: Json = {
            "id": f"resp_{number}",
            "object": "response",
            "created_at": int(time.time()),
            "model": asked.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": why_incomplete} if why_incomplete else None,
            "output": [item | {"status": status} for item in _write_items(reply, number, wants_summary)],
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": reply.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            },
            **asked.options,
        }
        if reply.tool_calls and not reply.content:
            self._opening_calls.add(reply.tool_calls[0].id)
        if asked.options["store"]:
            self._store(whole, asked)
        return whole

    def events(self, whole: Json, asked: ClientRequest) -> Iterator[str]:
        begun: dict[str, Any] = whole | {
            "status": "in_progress",
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }
        events: list[Json] = [
            {"type": "response.created", "response": begun},
            {"type": "response.in_progress", "response": begun},
        ]
        for index, item in enumerate(whole["output"]):
            events += [event | {"output_index": index} for event in _item_events(item)]
        events.append({"type": f"response.{whole['status']}", "response": whole})
        for number, event in enumerate(events):
            yield named_event(event | {"sequence_number": number})

    def as_read_back(self, call: ToolCall) -> ToolCall:
        return function_as_read_back(call)

    def error(self, status: int, message: str) -> Json:
        return openai_error(status, message)

    def _store(self, whole: Json, asked: ClientRequest) -> None:
        items = validated(_Output, whole).output
        self._items |= {written["id"]: item for written, item in zip(whole["output"], items, strict=True)}
        said = asked.request.messages[1:] if asked.options["instructions"] else asked.request.messages
        self._conversations[whole["id"]] = [*said, *self._read_items(items)]

    def _read_items(self, items: Sequence[_Item]) -> list[Message]:
        """A reply's text and calls are separate items, and become one message again.

        Reasoning is passed over. A reply that is repeated has it in its tokens, and no other reply's is shown.
        """
        messages: list[Message] = []
        for item in map(self._resolved, items):
            reply = messages[-1] if messages and messages[-1].role == "assistant" else None
            if isinstance(item, _ResultItem):
                messages.append(_with_content(Message("tool", call_id=item.call_id), item.output, self._pictures))
            elif isinstance(item, _CallItem):
                call = ToolCall.from_raw(item.name, item.arguments, item.call_id)
                if reply is None or (reply.content and call.id in self._opening_calls):
                    messages.append(Message("assistant", tool_calls=(call,)))
                else:
                    messages[-1] = replace(reply, tool_calls=(*reply.tool_calls, call))
            elif isinstance(item, _MessageItem):
                empty = Message("system" if item.role == "developer" else item.role)
                message = _with_content(empty, item.content, self._pictures)
                if message.role == "assistant" and reply is not None and reply.tool_calls and not reply.content:
                    messages[-1] = replace(reply, content=message.content)  # the client put the calls first
                else:
                    messages.append(message)
        return messages

    def _resolved(self, item: _Item) -> _Item:
        if not isinstance(item, _Reference):
            return item
        if item.id not in self._items:
            raise _not_stored("item_reference", item.id)
        return self._items[item.id]


def _not_stored(option: str, id: str) -> Unsupported:
    return Unsupported(
        f"{option}: {id!r:.60} is not stored. The proxy keeps only this episode's responses, and none that was "
        "asked for with store=False. Send the earlier items themselves as input."
    )


def _schema(tool: Json) -> Schema:
    refuse_options(tool, {"defer_loading": (False,)})
    return tool_schema(tool["name"], tool.get("description"), tool.get("parameters"))


def _why_incomplete(reply: ChatReply) -> str | None:
    if reply.cut_short:
        return "max_output_tokens"
    return "content_filter" if reply.withheld else None


def _write_items(reply: ChatReply, number: int, wants_summary: bool) -> Iterator[Json]:
    if reply.reasoning:
        yield {
            "id": f"rs_{number}",
            "type": "reasoning",
            "summary": [{"type": "summary_text", "text": reply.reasoning}] if wants_summary else [],
            "content": [{"type": "reasoning_text", "text": reply.reasoning}],
        }
    if reply.content or not reply.tool_calls:  # an empty reply needs an item too, for the client to repeat
        text = {"type": "output_text", "text": reply.content, "annotations": [], "logprobs": []}
        yield {"id": f"msg_{number}", "type": "message", "role": "assistant", "content": [text]}
    for call in reply.tool_calls:
        yield {"id": f"fc_{call.id}", "type": "function_call", "call_id": call.id, **write_function(call)}


def _item_events(item: Json) -> Iterator[Json]:
    nothing_yet: Json = {"arguments": "", "content": [], "summary": []}
    empty = {key: nothing_yet.get(key, value) for key, value in item.items()}
    yield {"type": "response.output_item.added", "item": empty | {"status": "in_progress"}}
    place = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield {"type": "response.function_call_arguments.delta", "delta": item["arguments"], **place}
        yield {"type": "response.function_call_arguments.done", "arguments": item["arguments"], **place}
    for part in item.get("summary", ()):
        yield from _part_events(part, "reasoning_summary_part", "reasoning_summary_text", place | {"summary_index": 0})
    for part in item.get("content", ()):
        yield from _part_events(part, "content_part", part["type"], place | {"content_index": 0})
    yield {"type": "response.output_item.done", "item": item}


def _part_events(part: Json, part_name: str, text_name: str, place: Json) -> Iterator[Json]:
    logprobs: Json = {"logprobs": []} if "logprobs" in part else {}
    yield {"type": f"response.{part_name}.added", "part": part | {"text": ""}, **place}
    yield {"type": f"response.{text_name}.delta", "delta": part["text"], **logprobs, **place}
    yield {"type": f"response.{text_name}.done", "text": part["text"], **logprobs, **place}
    yield {"type": f"response.{part_name}.done", "part": part, **place}
