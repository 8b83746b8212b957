"""Finds a row's prompt, which is text or a list of chat messages."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from agentgym.base.errors import ConfigError
from agentgym.core.messages import Message


def is_chat(value: object) -> bool:
    """Whether a value is meant as chat messages. pandas holds a list of them as an array."""
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1):
        return any(isinstance(item, Mapping | Message) for item in value)
    return False


def split_chat(chat: Any) -> tuple[tuple[Message, ...], Message]:
    """The messages before the last, and the last, which must be the user's."""
    *history, last = messages = list(map(Message.from_dict, chat))
    if last.role != "user" or not (last.content.strip() or last.images):
        found = "is empty" if last.role == "user" else f'has the role "{last.role}"'
        raise ConfigError(f"A prompt ends with what the user asks, but its last message {found}. Remove that message.")
    for call in (call for message in messages for call in message.tool_calls):
        if call.error:
            raise ConfigError(f"A tool call in the prompt cannot be read: {call.error}. Mend it.")
    return tuple(history), last


def check_no_video(row: Mapping[str, Any], text: str) -> None:
    """Refuse a question, in verl's layout, about a video that the agent would never see."""
    if "<video>" in text and row.get("videos") is not None:
        raise ConfigError('The prompt refers to "videos" with <video>, and videos are not shown. Remove the row.')


def ground_truth(row: Mapping[str, Any]) -> object:
    """The answer of a row in verl's layout, or None. A table there is meant for a reward of the data set's own."""
    reward_model = row.get("reward_model")
    if not (is_chat(row.get("prompt")) and isinstance(reward_model, Mapping)):
        return None
    answer = reward_model.get("ground_truth")
    return None if isinstance(answer, Mapping) else answer
