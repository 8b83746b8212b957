"""Anthropic's Messages API, from the server's side: reads a request, and writes a reply whole or as a stream."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from agentgym.core.images.content import Part
from agentgym.core.messages import ChatReply, ChatRequest, Message, Schema, ToolCall, with_text
from agentgym.gym.token_counter import TokenCounter
from agentgym.interop.proxy.protocol import (
    MODEL,
    BadRequest,
    ClientRequest,
    Json,
    Parameters,
    Pictures,
    Unsupported,
    named_event,
    of_types,
    read_stops,
    refuse_options,
    tool_schema,
    validated,
    warn_of_others,
    with_parts,
    write_arguments,
)

_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "compaction": (),
    "container": (),
    "context_management.edits": ([],),
    "mcp_servers": ([],),
    "output_config.format": (),
    "output_format": (),
    "resumption.type": ("disabled",),
    "tool_choice.type": ("auto", "none"),
}
_IGNORED = (
    *("cache_control", "context_management", "inference_geo", "metadata", "output_config", "resumption"),
    *("service_tier", "speed", "temperature", "top_k", "top_p"),
)
_ERROR_TYPES = {401: "authentication_error", 413: "request_too_large"}
_SIGNATURE = "unsigned"  # clients drop a thinking block whose signature is empty


class _Text(BaseModel):
    type: Literal["text"]
    text: str

    def read(self, pictures: Pictures) -> Part:
        return self.text


class _Source(BaseModel):
    type: str
    media_type: str = ""
    data: str = ""
    url: str = ""
    file_id: str = ""


class _Image(BaseModel):
    type: Literal["image"]
    source: _Source

    def read(self, pictures: Pictures) -> Part:
        if self.source.type == "base64":
            return pictures.read(f"data:{self.source.media_type};base64,{self.source.data}")
        return pictures.read(self.source.url or self.source.file_id)


_Content: TypeAlias = (
    str | list[Annotated[_Text | _Image, Field(discriminator="type"), of_types("a block", "text", "image")]]
)


def _with_content(message: Message, content: _Content, pictures: Pictures) -> Message:
    return with_parts(message, [content] if isinstance(content, str) else (block.read(pictures) for block in content))


class _ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Content | None = None
    is_error: bool | None = None

    def read(self, pictures: Pictures) -> Message:
        message = _with_content(Message("tool", call_id=self.tool_use_id), self.content or "", pictures)
        if not self.is_error:
            return message
        if not re.match(r"error\b", message.content, re.IGNORECASE):  # no chat template has a place for the flag
            message = with_text(message, f"Error: {message.content}")
        return replace(message, error="raised")


class _Thinking(BaseModel):
    """It is passed over. A reply that is repeated has its thinking in its tokens, and no other reply's is shown."""

    type: Literal["thinking", "redacted_thinking"]


_Block: TypeAlias = Annotated[
    _Text | _Image | _ToolUse | _ToolResult | _Thinking,
    Field(discriminator="type"),
    of_types("a block", "text", "image", "tool_use", "tool_result", "thinking", "redacted_thinking"),
]


class _Message(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Block]

    def read(self, pictures: Pictures) -> list[Message]:
        """Each result becomes a tool's message, and these come before whatever else the user says."""
        if isinstance(self.content, str):
            return [Message(self.role, self.content)]
        calls = [ToolCall.from_raw(b.name, b.input, b.id) for b in self.content if isinstance(b, _ToolUse)]
        results = [block.read(pictures) for block in self.content if isinstance(block, _ToolResult)]
        shown = [block for block in self.content if isinstance(block, _Text | _Image)]
        if (calls and self.role != "assistant") or (results and self.role != "user"):
            raise BadRequest("messages: a tool_use belongs in an assistant's message, and a tool_result in a user's.")
        if results and not shown:
            return results
        return [*results, _with_content(Message(self.role, tool_calls=tuple(calls)), shown, pictures)]


class _Tool(BaseModel):
    name: str
    description: str | None = None
    input_schema: Parameters


class _ToolChoice(BaseModel):
    type: str = "auto"
    disable_parallel_tool_use: bool | None = None


class _ThinkingOptions(BaseModel):
    type: str = "disabled"


class _ThreadOptions(BaseModel):
    type: Literal["create", "continue"]
    previous_message_id: str = ""


class _Body(BaseModel):
    model_config = ConfigDict(strict=True)

    messages: Annotated[list[_Message], Field(min_length=1)]
    system: _Content | None = None
    model: str | None = None
    tools: list[Annotated[_Tool, of_types("a tool", "custom")]] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _ThinkingOptions | None = None
    thread: _ThreadOptions | None = None
    max_tokens: PositiveInt | None = None
    stop_sequences: list[str] | None = None
    stream: bool | None = None


@dataclass(frozen=True)
class _Thread:
    """A conversation that the server holds, so that a request need only add to it. The client's tool runner uses it."""

    messages: tuple[Message, ...]
    tools: tuple[Schema, ...]


class MessagesApi:
    def __init__(self, pictures: Pictures) -> None:
        self._pictures = pictures
        self._threads: dict[str, _Thread] = {}
        """By the id of the reply that ends each."""

    def read(self, raw: Json) -> ClientRequest:
        asked = self._read(raw)
        if asked.request.messages[-1].role == "assistant":
            raise Unsupported(
                "The proxy does not support a prefill, and the last message is the assistant's. "
                "End the conversation with a user's message."
            )
        return asked

    def count(self, raw: Json, count_tokens: TokenCounter) -> Json:
        return {"input_tokens": count_tokens(self._read(raw).request)}

    def write(self, reply: ChatReply, asked: ClientRequest, number: int) -> Json:
        blocks: list[Json] = []
        if reply.reasoning and asked.options["thinking"]:  # other programs take the first block to be the text
            blocks.append({"type": "thinking", "thinking": reply.reasoning, "signature": _SIGNATURE})
        if reply.content or not reply.tool_calls:
            blocks.append({"type": "text", "text": reply.content})
        calls = tuple(map(self.as_read_back, reply.tool_calls))
        for call in calls:
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments})
        id = f"msg_{number}"
        if thread := asked.options["thread"]:
            self._threads[id] = replace(thread, messages=(*thread.messages, Message("assistant", reply.content, calls)))
        stop_reason = _stop_reason(reply)
        return {
            "id": id,
            "type": "message",
            "role": "assistant",
            "model": asked.model,
            "content": blocks,
            "stop_reason": stop_reason,
            "stop_sequence": reply.stop_string if stop_reason == "stop_sequence" else None,
            "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.completion_tokens},
        }

    def events(self, whole: Json, asked: ClientRequest) -> Iterator[str]:
        ending = {key: whole[key] for key in ("stop_reason", "stop_sequence")}
        begun: dict[str, Any] = whole | dict.fromkeys(ending)
        begun |= {"content": [], "usage": whole["usage"] | {"output_tokens": 0}}
        yield named_event({"type": "message_start", "message": begun})
        for index, block in enumerate(whole["content"]):
            empty, deltas = _in_pieces(block)
            yield named_event({"type": "content_block_start", "index": index, "content_block": empty})
            for delta in deltas:
                yield named_event({"type": "content_block_delta", "index": index, "delta": delta})
            yield named_event({"type": "content_block_stop", "index": index})
        yield named_event({"type": "message_delta", "delta": ending, "usage": whole["usage"]})
        yield named_event({"type": "message_stop"})

    def as_read_back(self, call: ToolCall) -> ToolCall:
        """Input must be an object here, so a call that could not be read gets a name under which it is never run."""
        if call.error:
            return ToolCall("unreadable_call", {"error": call.error}, call.id)
        return ToolCall.from_raw(call.name, write_arguments(call), call.id)

    def error(self, status: int, message: str) -> Json:
        kind = _ERROR_TYPES.get(status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def _read(self, raw: Json) -> ClientRequest:
        refuse_options(raw, _UNSUPPORTED)
        warn_of_others(raw, {*_Body.model_fields, *_UNSUPPORTED, *_IGNORED})
        body = validated(_Body, raw)
        choice = body.tool_choice or _ToolChoice()
        earlier = self._earlier(body, raw)
        said = itertools.chain.from_iterable(message.read(self._pictures) for message in body.messages)
        thread = replace(earlier, messages=(*earlier.messages, *said))
        request = ChatRequest(
            thread.messages,
            tools=() if choice.type == "none" else thread.tools,
            max_tokens=body.max_tokens,
            stop=read_stops("stop_sequences", body.stop_sequences or []),
        )
        return ClientRequest(
            request,
            model=body.model or MODEL,
            stream=bool(body.stream),
            one_call=bool(choice.disable_parallel_tool_use),
            options={
                "thinking": body.thinking is not None and body.thinking.type != "disabled",
                "thread": thread if body.thread else None,
            },
        )

    def _earlier(self, body: _Body, raw: Json) -> _Thread:
        """The tools, and what comes before the request's own messages."""
        if body.thread is None or body.thread.type == "create":
            system = (_with_content(Message("system"), body.system, self._pictures),) if body.system else ()
            return _Thread(system, tuple(map(_schema, raw.get("tools") or ())))
        if body.system or body.tools:
            raise Unsupported("thread: a thread keeps the system and tools that it was created with. Leave them out.")
        if body.thread.previous_message_id not in self._threads:
            raise Unsupported(
                f"thread: no thread of this episode ends with {body.thread.previous_message_id!r:.60}. "
                "Create one, and send it the whole conversation."
            )
        return self._threads[body.thread.previous_message_id]


def _schema(tool: Json) -> Schema:
    refuse_options(tool, {"defer_loading": (False,)})
    description = tool.get("description")
    if examples := tool.get("input_examples"):
        description = f"{description or ''}\nExample inputs: {json.dumps(examples, ensure_ascii=False)}".lstrip()
    return tool_schema(tool["name"], description, tool["input_schema"])


def _stop_reason(reply: ChatReply) -> str:
    if reply.cut_short:
        return "max_tokens"
    if reply.withheld:
        return "refusal"
    if reply.tool_calls:
        return "tool_use"
    return "stop_sequence" if reply.stop_string else "end_turn"


def _in_pieces(block: Json) -> tuple[Json, list[Json]]:
    """A block as a stream begins it, and the deltas that complete it."""
    if block["type"] == "text":
        return block | {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
    if block["type"] == "tool_use":
        return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    deltas = [
        {"type": "thinking_delta", "thinking": block["thinking"]},
        {"type": "signature_delta", "signature": block["signature"]},
    ]
    return block | {"thinking": "", "signature": ""}, deltas
