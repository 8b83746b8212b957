"""Puts the pictures of a row's `images` or `image` column into its prompt."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from agentgym.base.errors import ConfigError, warn_once
from agentgym.core.images.content import Part, join_parts
from agentgym.core.images.image import BASE64_STARTS, Image, is_image, load_image
from agentgym.core.messages import Message, read_message, with_content

MARK = "<image>"
COLUMNS = ("images", "image")
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff")


def with_pictures(prompt: Any, row: Mapping[str, Any], folder: Path) -> list[Message] | None:
    """The prompt's messages, or None if it is plain text. The paths of pictures start in `folder`.

    The column's pictures fill the places that the prompt marks. If it marks none, they go before the question.
    """
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    sources = _to_show(row, folder, is_marked=any(map(_marks_a_place, chat)))
    if not sources and isinstance(prompt, str):
        return None
    images = [load_image(source, folder) for source in sources]
    spare = iter(images)
    messages = [read_message(entry, folder, spare) for entry in chat]
    left = list(spare)
    marks = sum(message.content.count(MARK) for message in messages if message.role == "user")
    if not left or (not marks and any(message.images for message in messages) and len(left) == len(images)):
        return messages
    if not marks and len(left) == len(images):
        return [*messages[:-1], replace(messages[-1], images=left)]
    if marks != len(left):
        places = marks + len(images) - len(left)
        raise ConfigError(
            f"The prompt has {places} places for pictures, and the row has {len(images)}. Make them agree."
        )
    spare = iter(left)
    return [with_marks_filled(message, spare) if message.role == "user" else message for message in messages]


def _to_show(row: Mapping[str, Any], folder: Path, *, is_marked: bool) -> list[Any]:
    """What the column holds, unless it is about something else, such as a container's image."""
    sources = next(filter(None, (_listed(row.get(name)) for name in COLUMNS)), [])
    if sources and all(map(_is_picture_itself, sources)):
        return sources
    if any(_may_be_a_picture(source, folder if is_marked else None) for source in sources):
        if is_marked:
            return sources
        warn_once(f"The agent is not shown the pictures that the tasks name. To show them, put {MARK} in the prompt.")
    elif is_marked and any(name in row for name in COLUMNS):
        warn_once(f"A prompt has {MARK}, and its row holds no picture, so the agent reads that as text. Check the row.")
    return []


def _listed(cell: object) -> list[Any]:
    """A CSV file holds a list as JSON text. A table fills what a row lacks with blanks or NaN."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with contextlib.suppress(ValueError):
            cell = json.loads(cell)
    is_list = isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim == 1)
    values = [value.strip() if isinstance(value, str) else value for value in (cell if is_list else [cell])]  # type: ignore[attr-defined]
    return [value for value in values if not _is_blank(value)]


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value) or (isinstance(value, float) and math.isnan(value))


def _is_picture_itself(source: object) -> bool:
    if isinstance(source, Mapping):
        return is_image(source.get("bytes"))
    return is_image(source) or (isinstance(source, str) and source.startswith(("data:image/", *BASE64_STARTS)))


def _may_be_a_picture(source: object, folder: Path | None) -> bool:
    """Whether it is meant as one, even if it cannot be read. A name with no telling end is looked for in `folder`."""
    if isinstance(source, Mapping):
        return bool(source.keys() & {"bytes", "path", "url"})
    if not isinstance(source, str | Path):
        return not isinstance(source, int | float)
    name = str(source)
    if name.lower().endswith(_SUFFIXES) or name.startswith(("data:", "http://", "https://", *BASE64_STARTS)):
        return True
    return folder is not None and os.path.isfile(folder / name)  # noqa: PTH113 (Path raises on a long name)


def _marks_a_place(entry: Any) -> bool:
    content = entry.get("content") if isinstance(entry, Mapping) else getattr(entry, "content", None)
    for part in content if isinstance(content, list | tuple) else [content]:
        match part:
            case str(text) | {"text": str(text)} if MARK in text:
                return True
            case {"type": "image"}:
                return True
    return False


def with_marks_filled(message: Message, spare: Iterator[Image]) -> Message:
    if MARK not in message.content:
        return message
    parts: list[Part] = []
    for part in message.parts:
        first, *others = part.split(MARK) if isinstance(part, str) else [part]
        parts.append(first)
        for text in others:
            parts += [next(spare), text]
    return with_content(message, join_parts(parts))
