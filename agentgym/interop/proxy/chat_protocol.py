"""OpenAI's chat completions, from the server's side: reads a request, and writes a reply whole or as a stream."""

import json
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from agentgym.base.errors import AgentGymError, ConfigError
from agentgym.core.images.content import Part, join_parts
from agentgym.core.images.image import Image, from_url
from agentgym.core.messages import ChatReply, ChatRequest, Message, Schema, ToolCall, before_stop, with_content

MODEL = "agentgym"

# Options that change what a reply must be, with the values that ask for nothing. Those that only steer
# sampling, such as temperature, are passed over: a token must come from the distribution that is trained.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "functions": ([],),
    "web_search_options": (),
}


class BadRequest(AgentGymError):
    """A request that is not valid, perhaps because of what the model wrote earlier."""


class Unsupported(BadRequest):
    """A request for something that the proxy cannot give, whatever the model writes."""


class _Link(BaseModel):
    url: str


class _Part(BaseModel):
    type: str
    text: str = ""
    image_url: _Link | str | None = None

    def read(self, pictures: dict[str, Image]) -> Part:
        if self.type == "text":
            return self.text
        if self.type != "image_url":
            raise Unsupported(
                f"The proxy takes text and image_url parts, and a message has one of type {self.type!r:.40}."
            )
        url = self.image_url.url if isinstance(self.image_url, _Link) else self.image_url or ""
        if not url.startswith("data:"):
            raise Unsupported(
                f"The proxy reads no file and fetches no URL, and a picture is given as {url!r:.60}. "
                "Send its bytes in a base64 data: URL."
            )
        if url not in pictures:
            pictures[url] = from_url(url)
        return pictures[url]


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

    def read(self, pictures: dict[str, Image]) -> Message:
        parts = self.content if isinstance(self.content, list) else [_Part(type="text", text=self.content or "")]
        calls = [ToolCall.from_raw(c.function.name, c.function.arguments, c.id) for c in self.tool_calls or ()]
        if self.role == "tool":
            message = Message("tool", call_id=self.tool_call_id or "")
        else:
            message = Message("system" if self.role == "developer" else self.role, tool_calls=tuple(calls))
        try:
            return with_content(message, join_parts(part.read(pictures) for part in parts))
        except ConfigError as error:
            raise Unsupported(str(error)) from None


class _Parameters(BaseModel):
    properties: dict[str, dict[str, Any]] = {}


class _Signature(BaseModel):
    name: str
    description: str | None = None
    parameters: _Parameters | None = None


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


@dataclass(frozen=True)
class ClientRequest:
    """A request with its whole conversation, and how the client wants the reply."""

    request: ChatRequest
    model: str
    stream: bool
    streams_usage: bool
    one_call: bool


def read_body(data: bytes, pictures: dict[str, Image]) -> ClientRequest:
    """`pictures` has those of earlier requests by their URLs, and gains the new ones, so that each is decoded once."""
    try:
        raw = json.loads(data)
        body = _Body.model_validate(raw)
    except ValidationError as error:
        problem = max(error.errors(), key=lambda found: len(found["loc"]))
        raise BadRequest(f"{'.'.join(map(str, problem['loc'])) or 'The request'}: {problem['msg']}.") from None
    except (ValueError, RecursionError):
        raise BadRequest("The request is not valid JSON.") from None
    for name, plain in _UNSUPPORTED.items():
        if raw.get(name) is not None and raw[name] not in plain:
            raise Unsupported(f"The proxy does not support {name}={raw[name]!r:.60}. Leave it out of the request.")
    if any(tool.type != "function" or tool.function is None for tool in body.tools or ()):
        raise Unsupported('The proxy supports only tools of the form {"type": "function", "function": {...}}.')
    stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
    if any(re.search(r"[\ud800-\udfff]", stop) for stop in stops):  # it would fail the sampler's whole batch
        raise BadRequest("stop: a stop string holds half of a surrogate pair, which no reply can.")
    request = ChatRequest(
        tuple(message.read(pictures) for message in body.messages),
        tools=() if raw.get("tool_choice") == "none" else tuple(map(_schema, raw.get("tools") or ())),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        stop=tuple(filter(None, stops)),
    )
    return ClientRequest(
        request,
        model=body.model or MODEL,
        stream=bool(body.stream),
        streams_usage=bool(body.stream_options and body.stream_options.include_usage),
        one_call=body.parallel_tool_calls is False,
    )


def _schema(tool: Schema) -> Schema:
    """From the client's own object, whose order of keys a chat template shows to the model."""
    return {"type": "function", "function": {key: part for key, part in tool["function"].items() if part is not None}}


def as_sent(action: Message, asked: ClientRequest) -> Message:
    """What of an action the client gets. A reply never holds its stop string."""
    calls = action.tool_calls[:1] if asked.one_call else action.tool_calls
    return replace(action, content=before_stop(action.content, asked.request.stop), tool_calls=calls)


def write_arguments(call: ToolCall) -> str:
    """A call that could not be read gets arguments that are not JSON, as from any server, so it is never run."""
    if call.error:
        return f"could not read the call: {call.error}"
    try:
        return json.dumps(dict(call.arguments), ensure_ascii=False, default=repr)
    except TypeError:  # a key that JSON cannot have, inside a value
        return json.dumps({name: repr(value) for name, value in call.arguments.items()}, ensure_ascii=False)


def _write_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name or "unknown", "arguments": write_arguments(call)}
    return {"id": call.id, "type": "function", "function": function}


def completion(reply: Message, asked: ClientRequest, id: str) -> dict[str, Any]:
    """A reply as the body of a chat completion."""
    message: dict[str, Any] = {"role": "assistant", "content": reply.content}
    finish = "stop"
    if reply.tool_calls:
        message["content"] = reply.content or None
        message["tool_calls"] = [_write_call(call) for call in reply.tool_calls]
        finish = "tool_calls"
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    told = reply if isinstance(reply, ChatReply) else ChatReply("assistant")
    if told.cut_short:
        finish = "length"
    return {
        "id": id,
        "object": "chat.completion",
        "created": int(time.time()),
        "model": asked.model,
        "choices": [{"index": 0, "message": message, "finish_reason": finish, "logprobs": None}],
        "usage": {
            "prompt_tokens": told.prompt_tokens,
            "completion_tokens": told.completion_tokens,
            "total_tokens": told.prompt_tokens + told.completion_tokens,
        },
    }


def events(whole: dict[str, Any], asked: ClientRequest) -> Iterator[str]:
    """A finished completion as server-sent events."""
    [choice] = whole["choices"]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(delta["tool_calls"])]
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
    ]
    if asked.streams_usage:
        chunks.append({"choices": [], "usage": whole["usage"]})
    envelope = whole | {"object": "chat.completion.chunk", "usage": None}
    for chunk in chunks:
        yield f"data: {json.dumps(envelope | chunk)}\n\n"
    yield "data: [DONE]\n\n"
