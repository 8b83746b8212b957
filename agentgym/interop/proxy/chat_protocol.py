"""OpenAI's chat completions, from the server's side: reads a request, and writes a reply whole or as a stream."""

import json
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from agentgym.core.images.content import Part
from agentgym.core.messages import ChatReply, ChatRequest, Message, Schema, ToolCall
from agentgym.interop.proxy.protocol import (
    MODEL,
    ClientRequest,
    Json,
    Parameters,
    Pictures,
    Unsupported,
    function_as_read_back,
    openai_error,
    read_stops,
    refuse_options,
    validated,
    with_parts,
    write_function,
)

_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "functions": ([],),
    "web_search_options": (),
}


class _Link(BaseModel):
    url: str


class _Part(BaseModel):
    type: str
    text: str = ""
    image_url: _Link | str | None = None

    def read(self, pictures: Pictures) -> Part:
        if self.type == "text":
            return self.text
        if self.type != "image_url":
            raise Unsupported(
                f"The proxy takes text and image_url parts, and a message has one of type {self.type!r:.40}."
            )
        return pictures.read(self.image_url.url if isinstance(self.image_url, _Link) else self.image_url or "")


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _Call(BaseModel):
    id: str = ""
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    def read(self, pictures: Pictures) -> Message:
        parts = self.content if isinstance(self.content, list) else [_Part(type="text", text=self.content or "")]
        calls = [ToolCall.from_raw(c.function.name, c.function.arguments, c.id) for c in self.tool_calls or ()]
        if self.role == "tool":
            message = Message("tool", call_id=self.tool_call_id or "")
        else:
            message = Message("system" if self.role == "developer" else self.role, tool_calls=tuple(calls))
        return with_parts(message, (part.read(pictures) for part in parts))


class _Signature(BaseModel):
    name: str
    description: str | None = None
    parameters: Parameters | None = None


class _Tool(BaseModel):
    type: str = "function"
    function: _Signature | None = None


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _Body(BaseModel):
    model_config = ConfigDict(strict=True)

    messages: Annotated[list[_Message], Field(min_length=1)]
    model: str | None = None
    tools: list[_Tool] | None = None
    parallel_tool_calls: bool | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


class ChatCompletionsApi:
    def __init__(self, pictures: Pictures) -> None:
        self._pictures = pictures

    def read(self, raw: Json) -> ClientRequest:
        body = validated(_Body, raw)
        refuse_options(raw, _UNSUPPORTED)
        if any(tool.type != "function" or tool.function is None for tool in body.tools or ()):
            raise Unsupported('The proxy supports only tools of the form {"type": "function", "function": {...}}.')
        request = ChatRequest(
            tuple(message.read(self._pictures) for message in body.messages),
            tools=() if raw.get("tool_choice") == "none" else tuple(map(_schema, raw.get("tools") or ())),
            max_tokens=body.max_completion_tokens or body.max_tokens,
            stop=read_stops("stop", [body.stop] if isinstance(body.stop, str) else body.stop or []),
        )
        return ClientRequest(
            request,
            model=body.model or MODEL,
            stream=bool(body.stream),
            one_call=body.parallel_tool_calls is False,
            options={"include_usage": bool(body.stream_options and body.stream_options.include_usage)},
        )

    def write(self, reply: ChatReply, asked: ClientRequest, number: int) -> Json:
        message: Json = {"role": "assistant", "content": reply.content}
        if reply.tool_calls:
            message["content"] = reply.content or None
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": write_function(call)} for call in reply.tool_calls
            ]
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        return {
            "id": f"chatcmpl-{number}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": asked.model,
            "choices": [{"index": 0, "message": message, "finish_reason": _finish_reason(reply), "logprobs": None}],
            "usage": {
                "prompt_tokens": reply.prompt_tokens,
                "completion_tokens": reply.completion_tokens,
                "total_tokens": reply.prompt_tokens + reply.completion_tokens,
            },
        }

    def events(self, whole: Json, asked: ClientRequest) -> Iterator[str]:
        [choice] = whole["choices"]
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(delta["tool_calls"])]
        chunks: list[Json] = [
            {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
        ]
        if asked.options["include_usage"]:
            chunks.append({"choices": [], "usage": whole["usage"]})
        envelope = whole | {"object": "chat.completion.chunk", "usage": None}
        for chunk in chunks:
            yield f"data: {json.dumps(envelope | chunk)}\n\n"
        yield "data: [DONE]\n\n"

    def as_read_back(self, call: ToolCall) -> ToolCall:
        return function_as_read_back(call)

    def error(self, status: int, message: str) -> Json:
        return openai_error(status, message)


def _schema(tool: Schema) -> Schema:
    """From the client's own object, whose order of keys a chat template shows to the model."""
    return {"type": "function", "function": {key: part for key, part in tool["function"].items() if part is not None}}


def _finish_reason(reply: ChatReply) -> str:
    if reply.cut_short:
        return "length"
    if reply.withheld:
        return "content_filter"
    return "tool_calls" if reply.tool_calls else "stop"
