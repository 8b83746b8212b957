"""Puts the pictures of a row's `images` or `image` column into its prompt."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from agentgym.base.errors import ConfigError, warn_once
from agentgym.core.images.content import Part, join_parts
from agentgym.core.images.image import Image, is_image, load_image
from agentgym.core.messages import Message, read_message, with_content

_MARK = "<image>"
_COLUMNS = ("images", "image")


def with_pictures(prompt: Any, row: Mapping[str, Any], folder: Path) -> list[Message] | None:
    """The prompt's messages, or None if it is plain text. The paths of pictures start in `folder`.

    The column's pictures fill the places that the prompt marks. If it marks none, they go before the question.
    """
    sources = _column(row)
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if not any(map(_marks_a_place, chat)) and not all(map(_is_picture_itself, sources)):
        if any(isinstance(source, str) and source.lower().endswith((".png", ".jpg", ".jpeg")) for source in sources):
            warn_once(
                f"The agent is not shown the pictures that the tasks name. To show them, put {_MARK} in the prompt."
            )
        sources = []  # the column may be about something else, such as a container's image
    if not sources and isinstance(prompt, str):
        return None
    images = [load_image(source, folder) for source in sources]
    spare = iter(images)
    messages = [read_message(entry, folder, spare) for entry in chat]
    left = list(spare)
    marks = sum(message.content.count(_MARK) for message in messages if message.role == "user")
    if not left or (not marks and any(message.images for message in messages) and len(left) == len(images)):
        return messages
    if not marks and len(left) == len(images):
        return [*messages[:-1], replace(messages[-1], images=left)]
    if marks != len(left):
        places = marks + len(images) - len(left)
        raise ConfigError(
            f"The prompt has {places} places for pictures, and the row has {len(images)}. Make them agree."
        )
    return [_filled(message, left) if message.role == "user" else message for message in messages]


def _column(row: Mapping[str, Any]) -> list[Any]:
    value = next((row[name] for name in _COLUMNS if row.get(name) is not None), "")
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim == 1):
        return list(value)
    return [] if isinstance(value, str) and not value.strip() else [value]


def _is_picture_itself(source: object) -> bool:
    if isinstance(source, Mapping):
        return is_image(source.get("bytes"))
    return is_image(source) or (isinstance(source, str) and source.startswith("data:image/"))


def _marks_a_place(entry: Any) -> bool:
    content = entry.get("content") if isinstance(entry, Mapping) else getattr(entry, "content", None)
    for part in content if isinstance(content, list | tuple) else [content]:
        match part:
            case str(text) | {"text": str(text)} if _MARK in text:
                return True
            case {"type": "image"}:
                return True
    return False


def _filled(message: Message, images: list[Image]) -> Message:
    """Takes a picture from the start of the list for each mark."""
    parts: list[Part] = []
    for part in message.parts:
        first, *others = part.split(_MARK) if isinstance(part, str) else [part]
        parts.append(first)
        for text in others:
            parts += [images.pop(0), text]
    return with_content(message, join_parts(parts))
