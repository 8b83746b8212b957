"""What agents and environments say to each other."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

from agentgym.base.errors import ConfigError
from agentgym.core.images.content import Content, Part, Span, join_parts, read_content, split_parts
from agentgym.core.images.image import Image, is_image

Role: TypeAlias = Literal["system", "user", "assistant", "tool"]
Schema: TypeAlias = dict[str, Any]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A request to run a tool."""

    name: str
    """The name of the tool."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """The arguments by name."""
    id: str = ""
    """The id that the result repeats as its `call_id`. A call without one is given `call_0`, `call_1` and so on."""
    error: str | None = None
    """Why the call could not be read, or None. Such a call is answered with the error, and is never run."""

    @classmethod
    def from_raw(cls, name: object, arguments: object, id: str = "") -> "ToolCall":
        """Make a call from what a model wrote. The arguments may be JSON text, and a fault sets `error`."""
        if not isinstance(name, str) or not name:
            return cls("", id=id, error='the call has no "name"')
        if isinstance(arguments, str):
            try:
                arguments = json.loads(arguments)
            except (ValueError, RecursionError) as error:
                return cls(name, id=id, error=f"the arguments are not valid JSON ({error})")
        if not isinstance(arguments, Mapping) or not all(isinstance(key, str) for key in arguments):
            return cls(name, id=id, error="the arguments must be an object of names and values")
        return cls(name, arguments, id)

    def __str__(self) -> str:
        if self.error or not isinstance(self.arguments, Mapping):
            return f"{self.name}(?)"
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.arguments.items())
        return f"{self.name}({arguments})"


@dataclass(frozen=True, slots=True)
class Message:
    """One message of a conversation."""

    role: Role
    """Who speaks: "system", "user", "assistant" or "tool"."""
    content: str = ""
    """The text. In an observation it is what the environment produced, without the warning."""
    tool_calls: Sequence[ToolCall] = ()
    """The calls that an assistant's message makes, in order."""
    reasoning: str = ""
    """What the model thought before it replied. It is not part of `content` or `text`."""
    call_id: str | None = None
    """The id of the call that a tool's message answers."""
    warning: str = ""
    """A note that the agent reads before the content, such as that some of its calls were not run."""
    error: str | None = None
    """The kind of failure, if the message answers a call that failed.

    A `ToolEnv` gives "malformed", "unknown_tool", "arguments", "timeout" or "raised".
    """
    images: Sequence[Image] = field(default=(), kw_only=True, metadata={"format": 3})
    """The pictures of a user's or a tool's message. A PIL image, or PNG or JPEG bytes, becomes an `Image`."""
    image_spans: tuple[Span, ...] = field(default=(), kw_only=True, metadata={"format": 3})
    """For each picture, the start and end of the stretch of `content` whose place it takes. Without these, the pictures
    come before the text. If a stretch has words, they are what a model that cannot see reads instead."""

    def __post_init__(self) -> None:
        if self.images == () and not self.image_spans:
            return
        given = [self.images] if is_image(self.images) else self.images or ()
        object.__setattr__(self, "images", tuple(map(Image, given)))  # type: ignore[arg-type]
        object.__setattr__(self, "image_spans", tuple(map(tuple, self.image_spans)) if self.images else ())
        if self.images and self.role not in ("user", "tool"):
            raise ConfigError(f'A message with the role "{self.role}" cannot hold a picture. Move it to the user\'s.')
        if self.image_spans and len(self.image_spans) != len(self.images):
            raise ConfigError("A message needs one of image_spans for each of its images, or none. Make them agree.")

    @classmethod
    def from_action(cls, action: "Action") -> "Message":
        """Turn an action into an assistant's message whose calls are checked and have ids.

        An action is text, a `ToolCall`, a list of calls, a `Message`, or an assistant's message in OpenAI's form.
        Anything else raises `TypeError`.
        """
        if isinstance(action, str):
            return cls("assistant", action)
        if isinstance(action, Message):
            message = action
        elif isinstance(action, ToolCall):
            message = cls("assistant", tool_calls=(action,))
        elif (
            isinstance(action, Mapping)
            and action.get("role", "assistant") == "assistant"
            and ("content" in action or "tool_calls" in action)
        ):
            calls = [_openai_call(call) for call in action.get("tool_calls") or ()]
            message = cls("assistant", str(action.get("content") or ""), calls)
        elif isinstance(action, list | tuple) and action and all(isinstance(c, ToolCall) for c in action):
            message = cls("assistant", tool_calls=action)
        else:
            raise TypeError(
                f"An action is text, a ToolCall, a list of them or an assistant message, not {action!r:.80}."
            )
        checked = tuple(_checked(call, index) for index, call in enumerate(message.tool_calls))
        return replace(message, tool_calls=checked)

    @classmethod
    def from_dict(cls, message: "Message | Mapping[str, Any]") -> "Message":
        """Read a message of any role from OpenAI's form, which is also the form that a recipe holds.

        A picture may be a part in OpenAI's or transformers' form, which holds it, a `data:` URL or a file's path.
        """
        return read_message(message)

    @property
    def parts(self) -> list[Part]:
        """The warning, the content and the pictures as texts and `Image`s, in the order in which a model reads them."""
        parts = split_parts(Content(self.content, tuple(self.images), self.image_spans))
        if not self.warning:
            return parts
        if parts and isinstance(parts[0], str):
            return [f"{self.warning}\n{parts[0]}", *parts[1:]]
        return [f"{self.warning}\n" if parts else self.warning, *parts]

    @property
    def text(self) -> str:
        """The warning, the content and the calls, each on its own line, as a person would read them."""
        if not (self.warning or self.tool_calls):
            return self.content or ""
        return "\n".join(filter(None, [self.warning, self.content, *map(str, self.tool_calls)]))


@dataclass(frozen=True, slots=True)
class ChatRequest:
    """The next context as `info["request"]`, from an environment that keeps the history itself."""

    messages: tuple[Message, ...]
    after: int | None = None
    """The turn whose action these messages follow. None if they are a whole conversation."""
    tools: tuple[Schema, ...] = ()
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class ChatReply(Message):
    """The action for a `ChatRequest`, with what a server would say of it."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cut_short: bool = False
    withheld: bool = False
    """Whether an endpoint withheld or refused the reply."""
    stop_string: str | None = None
    """The request's stop string at which the reply ended, if it did."""


Action: TypeAlias = str | ToolCall | Message | Sequence[ToolCall] | Mapping[str, Any]


def read_message(
    message: Message | Mapping[str, Any], folder: Path = Path(), spare: Iterator[Image] | None = None
) -> Message:
    """`Message.from_dict`, with the further arguments of `read_content`."""
    if isinstance(message, Message):
        return message
    if isinstance(message, Mapping) and message.get("role") == "developer":  # OpenAI's newer name
        message = {**message, "role": "system"}
    if not isinstance(message, Mapping) or message.get("role") not in get_args(Role):
        raise ConfigError(f'A message needs a "role" ({", ".join(get_args(Role))}), and this is {message!r:.60}.')
    read = with_content(Message(message["role"]), read_content(message["role"], message.get("content"), folder, spare))
    if read.role == "assistant":
        return Message.from_action({**message, "content": read.content})
    return replace(read, call_id=message.get("tool_call_id"))


def with_content(message: Message, content: Content) -> Message:
    return replace(message, content=content.text, images=content.images, image_spans=content.spans)


def with_text(message: Message, text: str) -> Message:
    """Pictures keep their places if the new text only adds to the old at its ends. Otherwise they come before it."""
    shift = text.find(message.content)
    spans = tuple((start + shift, end + shift) for start, end in message.image_spans) if shift >= 0 else ()
    return replace(message, content=text, image_spans=spans)


def as_one(messages: Sequence[Message]) -> Message:
    """The first message with the `observation_text` of them all, and with all their pictures in their places."""
    spans: list[Span] = []
    length = 0
    for message in messages:
        shift = length + len(message.text) - len(message.content)  # a warning comes first
        spans += [(start + shift, end + shift) for start, end in _places(message)]
        length += len(message.text) + 1
    images = tuple(image for message in messages for image in message.images)
    content = Content(observation_text(messages), images, tuple(spans) if any(end for _, end in spans) else ())
    return with_content(replace(messages[0], warning="") if messages else Message("user"), content)


def _places(message: Message) -> Sequence[Span]:
    return message.image_spans or [(0, 0)] * len(message.images)


def as_shown(value: object) -> Message | None:
    """What a tool or an environment gave as a message, if it is one, a picture, or a list of texts and pictures."""
    if isinstance(value, Message):
        return value
    parts: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
    if not (any(map(is_image, parts)) and all(isinstance(part, str) or is_image(part) for part in parts)):
        return None
    return with_content(Message("user"), join_parts(part if isinstance(part, str) else Image(part) for part in parts))


def needs_eyes(message: Message) -> bool:
    """Whether it has a picture for which no words stand."""
    return not all(message.content[start:end].strip() for start, end in _places(message))


def text_and_images(messages: Sequence[Message]) -> str:
    """The messages' text with a line for each picture, so that it differs wherever what was seen does."""
    return "\n".join([observation_text(messages), *(repr(image) for each in messages for image in each.images)])


def _checked(call: ToolCall, index: int) -> ToolCall:
    call_id = call.id or f"call_{index}"
    if call.error:
        return replace(call, id=call_id)
    return ToolCall.from_raw(call.name, call.arguments, call_id)


def _openai_call(call: object) -> ToolCall:
    if isinstance(call, ToolCall):
        return call
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(call, Mapping) and isinstance(function, Mapping)):
        return ToolCall("", error="a call must be an object with a name and arguments")
    return ToolCall.from_raw(function.get("name"), function.get("arguments", {}), str(call.get("id") or ""))


def before_stop(text: str, stop: Sequence[str]) -> str:
    """The text up to the first of the stop strings."""
    starts = [text.index(string) for string in stop if string in text]
    return text[: min(starts, default=len(text))]


def first_stop(text: str, stop: Sequence[str]) -> str | None:
    """The stop string that comes first in the text, if any is in it."""
    return min((string for string in stop if string in text), key=text.index, default=None)


def observation_entry(message: Message) -> dict[str, Any]:
    """An observation's message in the plain form that `info["messages"]` holds."""
    entry = {"call_id": message.call_id, "body": message.content, "warning": message.warning, "error": message.error}
    return entry | {"images": message.images, "image_spans": message.image_spans} if message.images else entry


def observation_info(messages: Sequence[Message]) -> dict[str, Any]:
    """The keys of `info` that hold an observation."""
    info: dict[str, Any] = {"messages": list(map(observation_entry, messages))}
    if images := [image for message in messages for image in message.images]:
        info["images"] = images
    return info


def _message_from_entry(entry: Mapping[str, Any]) -> Message:
    call_id = entry.get("call_id")
    return Message(
        "user" if call_id is None else "tool",
        entry["body"],
        call_id=call_id,
        warning=entry.get("warning", ""),
        error=entry.get("error"),
        images=entry.get("images", ()),
        image_spans=entry.get("image_spans", ()),
    )


def observation_messages(observation: str, info: Mapping[str, Any]) -> tuple[Message, ...]:
    """The messages of a step. `info["messages"]` is used unless a wrapper has changed the text or pictures since."""
    messages = tuple(map(_message_from_entry, info.get("messages", ())))
    own_images = [image for message in messages for image in message.images]
    images = _images_in(info, own_images)
    if observation_text(messages) == observation and images == own_images:
        return messages
    changed = with_text(as_one(messages), observation)
    return (changed if images == own_images else replace(changed, images=images, image_spans=()),)


def _images_in(info: Mapping[str, Any], default: list[Image]) -> list[Any]:
    """An environment may have long used the key for something of its own, such as the names of files."""
    given = info.get("images")
    listed = list(given) if isinstance(given, list | tuple) else [given]
    return listed if not listed or any(map(is_image, listed)) else default


def observation_text(messages: Sequence[Message]) -> str:
    """The observation string that these messages split."""
    return messages[0].text if len(messages) == 1 else "\n".join(message.text for message in messages)
