"""What the proxy needs of each API that it speaks, and the parts of reading and writing that they share."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeAlias, TypeVar

from pydantic import BaseModel, BeforeValidator, ValidationError

from agentgym.base.errors import AgentGymError, ConfigError, warn_once
from agentgym.core.images.content import Part, join_parts
from agentgym.core.images.image import Image, from_url
from agentgym.core.messages import (
    ChatReply,
    ChatRequest,
    Message,
    Schema,
    ToolCall,
    before_stop,
    first_stop,
    with_content,
)

MODEL = "agentgym"

Json: TypeAlias = dict[str, Any]
Body = TypeVar("Body", bound=BaseModel)


class BadRequest(AgentGymError):
    """A request that is not valid, perhaps because of what the model wrote earlier."""


class Unsupported(BadRequest):
    """A request for something that the proxy cannot give, whatever the model writes."""


@dataclass(frozen=True)
class ClientRequest:
    """A request with its whole conversation, and how the client wants the reply."""

    request: ChatRequest
    model: str
    stream: bool
    one_call: bool
    options: Mapping[str, Any] = field(default_factory=dict)
    """What else its own API needs to write the reply."""


class Api(Protocol):
    """One API from the server's side. An object serves one episode.

    Options that only steer sampling, such as temperature, are passed over, because a token must come from the
    distribution that is trained. Those that change what a reply must be are honoured or refused.
    """

    def read(self, raw: Json) -> ClientRequest:
        """Read a request's body, or raise `BadRequest`."""

    def write(self, reply: ChatReply, asked: ClientRequest, number: int) -> Json:
        """Write the body of the episode's reply with this number."""

    def events(self, whole: Json, asked: ClientRequest) -> Iterator[str]:
        """Turn a body that `write` gave into server-sent events."""

    def as_read_back(self, call: ToolCall) -> ToolCall:
        """What `read` makes of a call that `write` has written, when the client repeats it."""

    def error(self, status: int, message: str) -> Json:
        """Write the body of a refusal."""


class Pictures:
    """An episode's pictures. Each request repeats the earlier ones, and each is decoded once."""

    def __init__(self) -> None:
        self._by_url: dict[str, Image] = {}

    def read(self, url: str) -> Image:
        if not url.startswith("data:"):
            raise Unsupported(
                f"The proxy reads no file and fetches no URL, and a picture is given as {url!r:.60}. "
                "Send its bytes in base64."
            )
        if url not in self._by_url:
            self._by_url[url] = from_url(url)
        return self._by_url[url]


def read_json(data: bytes) -> Json:
    try:
        raw = json.loads(data)
    except (ValueError, RecursionError):
        raise BadRequest("The request is not valid JSON.") from None
    if not isinstance(raw, dict):
        raise BadRequest("The request must be a JSON object.")
    return raw


def validated(kind: type[Body], raw: Json) -> Body:
    try:
        return kind.model_validate(raw)
    except ValidationError as error:
        problem = max(error.errors(), key=lambda found: len(found["loc"]))
        place = [str(step) for step in problem["loc"] if "[" not in str(step)]  # without pydantic's names for types
        raise BadRequest(f"{'.'.join(place)}: {problem['msg']}.") from None


def refuse_options(raw: Json, harmless: Mapping[str, Collection[Any]]) -> None:
    """`harmless` has each option that cannot take effect, with its values that ask for nothing. A dot goes inside."""
    for name, values in harmless.items():
        value: Any = raw
        for key in name.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None and value not in values:
            raise Unsupported(f"The proxy does not support {name}={value!r:.60}. Leave it out of the request.")


def warn_of_others(raw: Json, known: Collection[str]) -> None:
    """These APIs keep gaining options, and a new one may change what the rest of a request means."""
    for name, value in raw.items():
        if value is not None and name not in known:
            warn_once(f"The proxy does not know the option {name!r:.40}, and ignores it. Leave it out of the request.")


def of_types(what: str, *types: str) -> BeforeValidator:
    """A validator that refuses an object of any other `type` by name, before its fields can fail as malformed."""

    def check(value: object) -> object:
        given = value.get("type") if isinstance(value, dict) else None
        if given is not None and given not in types:
            raise Unsupported(
                f"The proxy does not support {what} of type {given!r:.40}. Use only these types: {', '.join(types)}."
            )
        return value

    return BeforeValidator(check)


def with_parts(message: Message, parts: Iterable[Part]) -> Message:
    try:
        return with_content(message, join_parts(parts))
    except ConfigError as error:
        raise Unsupported(str(error)) from None


class Parameters(BaseModel):
    """As much of a tool's schema as the chat formats rely on."""

    properties: dict[str, dict[str, Any]] = {}


def tool_schema(name: str, description: str | None, parameters: Json | None) -> Schema:
    """`parameters` is the client's own object, whose order of keys a chat template shows to the model."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {key: part for key, part in function.items() if part is not None}}


def read_stops(option: str, stops: Collection[str]) -> tuple[str, ...]:
    if any(re.search(r"[\ud800-\udfff]", stop) for stop in stops):  # it would fail the sampler's whole batch
        raise BadRequest(f"{option}: a stop string holds half of a surrogate pair, which no reply can.")
    return tuple(filter(None, stops))


def as_sent(action: Message, asked: ClientRequest) -> ChatReply:
    """What of an action the client gets. A reply never holds its stop string."""
    if not isinstance(action, ChatReply):
        action = ChatReply("assistant", action.content, action.tool_calls, action.reasoning)
    stops = asked.request.stop
    return replace(
        action,
        content=before_stop(action.content, stops),
        tool_calls=action.tool_calls[:1] if asked.one_call else action.tool_calls,
        stop_string=action.stop_string or first_stop(action.content, stops),
    )


def write_arguments(call: ToolCall) -> str:
    """A call that could not be read gets arguments that are not JSON, as from any server, so it is never run."""
    if call.error:
        return f"could not read the call: {call.error}"
    try:
        return json.dumps(dict(call.arguments), ensure_ascii=False, default=repr)
    except TypeError:  # a key that JSON cannot have, inside a value
        return json.dumps({name: repr(value) for name, value in call.arguments.items()}, ensure_ascii=False)


def write_function(call: ToolCall) -> dict[str, str]:
    """A call's name and arguments in both of OpenAI's APIs."""
    return {"name": call.name or "unknown", "arguments": write_arguments(call)}


def function_as_read_back(call: ToolCall) -> ToolCall:
    function = write_function(call)
    return ToolCall.from_raw(function["name"], function["arguments"], call.id)


def openai_error(status: int, message: str) -> Json:
    code = "invalid_api_key" if status == 401 else None
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}


def named_event(event: Json) -> str:
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"
