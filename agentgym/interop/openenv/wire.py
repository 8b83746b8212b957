"""OpenEnv's messages as `agentgym serve` and `RemoteEnv` exchange them, and what the two add to the protocol."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from agentgym.base.errors import AgentGymError, ConfigError, DamagedError, ForkError, InfrastructureError
from agentgym.core.images.image import Image, from_url
from agentgym.core.messages import Action, Message, Schema, ToolCall, observation_entry
from agentgym.gym.env import Env, opening

Json: TypeAlias = dict[str, Any]

FORMAT = 1
MAX_REPLY_BYTES = 100 * 2**20
"""What `RemoteEnv` reads, as OpenEnv's own client does by default."""
MAX_PICTURE_BYTES = 64 * 2**20
"""Of all the pictures in one reply. Base64 adds a third, which leaves room for the text."""
ERROR_KINDS: dict[str, type[AgentGymError]] = {"damaged": DamagedError, "fork": ForkError, "config": ConfigError}
"""The errors that keep their type and message on the way to a client. A subclass comes before its base."""


class Refused(AgentGymError):
    """An error that a client may read, with one of OpenEnv's codes."""

    def __init__(self, message: str, code: str = "EXECUTION_ERROR", kind: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.kind = kind

    def as_message(self) -> Json:
        return {"type": "error", "data": {"message": str(self), "code": self.code, "kind": self.kind}}


def dumps(value: object) -> str:
    """ASCII, so that text with a lone surrogate can still be sent."""
    return json.dumps(value, default=_plain)


def _plain(value: object) -> object:
    if isinstance(value, Image):
        return value.url
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else str(value)


class _Form(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @classmethod
    def read(cls, data: object) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            problems = "; ".join(f"{'.'.join(map(str, e['loc'])) or 'data'}: {e['msg']}" for e in error.errors()[:5])
            message = f"{problems:.500}. The fields are: {', '.join(cls.model_fields)}."
            raise Refused(message, "VALIDATION_ERROR") from None


class Reset(_Form):
    """Further fields go to the environment as options."""

    model_config = ConfigDict(extra="allow")
    seed: int | None = Field(None, ge=0)
    task: str | int | None = None
    split: Literal["train", "heldout"] | None = None
    episode_id: str | None = Field(None, max_length=255)


class Call(_Form):
    name: str
    arguments: Any = Field(default_factory=dict, description="An object, or its JSON text.")
    id: str = ""
    error: str | None = Field(None, description="Why the client could not read this call from a model's reply.")


class Turn(_Form):
    """Text, tool calls or both."""

    text: str = ""
    tool_calls: list[Call] = Field(default_factory=list)
    reasoning: str = ""
    metadata: Json = Field(default_factory=dict)

    @classmethod
    def write(cls, action: Action) -> Json:
        message = Message.from_action(action)
        calls = [{"name": c.name, "arguments": c.arguments, "id": c.id, "error": c.error} for c in message.tool_calls]
        return {"text": message.content, "tool_calls": calls, "reasoning": message.reasoning}

    def action(self, reads_reasoning: bool = False) -> Action:
        calls = [
            ToolCall(call.name, {}, call.id, call.error)
            if call.error
            else ToolCall.from_raw(call.name, call.arguments, call.id)
            for call in self.tool_calls
        ]
        if calls or (reads_reasoning and self.reasoning):
            return Message("assistant", self.text, tuple(calls), self.reasoning)
        return self.text


class CallTool(_Form):
    """The action of OpenEnv's tool environments."""

    type: Literal["call_tool"] = "call_tool"
    tool_name: str
    arguments: Any = Field(default_factory=dict)
    metadata: Json = Field(default_factory=dict)


class Draw(_Form):
    seed: int = Field(ge=0)


class Observation(BaseModel):
    text: str
    images: list[str] | None = Field(None, description="Its pictures as data: URLs, if it has any.")
    system_prompt: str | None = Field(None, description="After a reset, or when it changes.")
    tool_schemas: list[Schema] | None = Field(None, description="Likewise. In OpenAI's function form.")
    examples: list[Json] | None = Field(None, description="Likewise. The messages to show before the task.")
    done: bool = False
    reward: float | None = None
    metadata: Json = Field(default_factory=dict, description="task; or truncated, success and the rewards by name.")


class State(BaseModel):
    episode_id: str | None = None
    step_count: int = 0
    task: str | None = None
    running: bool = False


_TRAITS = ("system_prompt", "forkable", "replayable", "reads_reasoning")


def write_setting(env: Env) -> Json:
    """What an agent is told of its setting, and what a sampler may do with it."""
    system_prompt, earlier = opening(env)
    setting = {name: getattr(env, name) for name in _TRAITS} | {
        "system_prompt": system_prompt,
        "tool_schemas": list(env.tools),
        "examples": list(map(_example, earlier)),
    }
    if any(message.images for message in earlier):
        setting["example_images"] = [{"images": each.images, "image_spans": each.image_spans} for each in earlier]
    return setting


def _example(message: Message) -> Json:
    """Its pictures go under a key of their own, since an older client fails on a field that it does not know."""
    return {name: value for name, value in dataclasses.asdict(message).items() if name not in ("images", "image_spans")}


def read_setting(env: Env, setting: Json) -> None:
    if "tool_schemas" not in setting:
        return
    for name in _TRAITS:
        setattr(env, name, setting[name])
    env.tools = setting["tool_schemas"]
    examples = [
        Message(**message | {"tool_calls": tuple(ToolCall(**call) for call in message["tool_calls"])})
        for message in setting["examples"]
    ]
    for number, shown in enumerate(setting.get("example_images", ())):
        images = _read_images(shown["images"])
        examples[number] = dataclasses.replace(examples[number], images=images, image_spans=shown["image_spans"])
    env.examples = tuple(examples)


def write_messages(messages: Sequence[Message]) -> list[Json]:
    """The metadata's `messages`. Each gives its pictures as their positions in the observation's `images`."""
    entries = list(map(observation_entry, messages))
    count = 0
    for entry in entries:
        if "images" in entry:
            entry["images"] = list(range(count, count + len(entry["images"])))
            count += len(entry["images"])
    return entries


def read_pictures(reply: Json) -> Json:
    """The keys of `info` that hold a reply's pictures. There are none if it has none."""
    images = _read_images(reply["observation"].get("images") or ())
    if not images:
        return {}
    entries = [
        entry | {"images": tuple(images[number] for number in entry["images"])} if "images" in entry else entry
        for entry in reply["metadata"]["messages"]
    ]
    return {"messages": entries, "images": images}


def _read_images(urls: Sequence[str]) -> list[Image]:
    try:
        return [from_url(str(url)) for url in urls]
    except ConfigError as error:
        raise InfrastructureError(f"The OpenEnv server sent a picture that cannot be used: {error}") from None


def check_room(images: Sequence[Image]) -> None:
    """A client would otherwise hang up on the reply, and could not say why."""
    size = sum(map(len, images))
    if size > MAX_PICTURE_BYTES:
        raise ConfigError(
            f"The pictures of one observation have {size / 2**20:.1f} MiB, and a reply holds "
            f"{MAX_PICTURE_BYTES / 2**20:g}. Have the environment show fewer or smaller ones."
        )
