"""Puts the pictures of a chat file's row at their places in its conversation."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from agentgym.base.errors import ConfigError
from agentgym.core.images.image import Image
from agentgym.core.messages import Message, read_message
from agentgym.core.task_files.pictures import COLUMNS, MARK, with_marks_filled, with_pictures

_IMAGE_TYPES = ("image", "image_url", "input_image")
_KEYS_OF_PLACEHOLDER = {"type", "index", "alt", "text"}


@functools.cache
def _unfilled() -> Image:
    """Stands in a placeholder until the conversation is whole. It is known by its identity."""
    import PIL.Image

    return Image(PIL.Image.new("1", (1, 1)))


def read_entry(entry: Any, folder: Path) -> Message:
    """A message whose placeholders, if it has any, are still to be filled by `with_column`."""
    content = entry.get("content") if isinstance(entry, Mapping) else None
    if not isinstance(content, list):
        return read_message(entry, folder)
    parts = [{**part, "image": _unfilled()} if _is_placeholder(part) else part for part in content]
    message = read_message({**entry, "content": parts}, folder)
    notes = [part.get("alt") or "" for part in parts if isinstance(part, Mapping) and part.get("type") in _IMAGE_TYPES]
    return _with_notes(message, notes) if any(notes) and len(notes) == len(message.images) else message


def _is_placeholder(part: object) -> bool:
    if not (isinstance(part, Mapping) and part.get("type") == "image"):
        return False
    return {key for key, value in part.items() if value is not None} <= _KEYS_OF_PLACEHOLDER


def _with_notes(message: Message, notes: Sequence[object]) -> Message:
    """Each picture covers its `alt`, which a model that cannot see reads instead."""
    text = ""
    spans: list[tuple[int, int]] = []
    for part in message.parts:
        if isinstance(part, str):
            text += part
        else:
            note = str(notes[len(spans)])
            spans.append((len(text), len(text) + len(note)))
            text += note
    return replace(message, content=text, image_spans=tuple(spans))


def with_column(messages: Sequence[Message], row: Mapping[str, Any], folder: Path) -> list[Message]:
    """The row's pictures fill the placeholders, or else the `<image>` marks, or else start the first user's message."""
    placeholders = sum(image is _unfilled() for message in messages for image in message.images)
    if placeholders:
        pictures = _column(row, placeholders, folder)
        if not pictures:
            raise ConfigError('an image part holds no picture. Give one under "image", or in the row\'s "images".')
        spare = iter(pictures)
        return [_with_placeholders_filled(message, spare) for message in messages]
    if not row.keys() & COLUMNS:
        return list(messages)
    marks = sum(message.content.count(MARK) for message in messages if _may_show(message))
    if not marks and any(message.images for message in messages):
        return list(messages)  # the column repeats what the parts hold
    pictures = _column(row, marks, folder)
    if not pictures:
        return list(messages)
    if marks:
        spare = iter(pictures)
        return [with_marks_filled(message, spare) if _may_show(message) else message for message in messages]
    first = next((index for index, message in enumerate(messages) if message.role == "user"), None)
    if first is None:
        raise ConfigError("the row has pictures, and no user's message to hold them. Add one, or remove the row.")
    return [*messages[:first], replace(messages[first], images=pictures), *messages[first + 1 :]]


def _may_show(message: Message) -> bool:
    return message.role in ("user", "tool")


def _column(row: Mapping[str, Any], places: int, folder: Path) -> Sequence[Image]:
    """The pictures that a task file's row would give a prompt with so many places."""
    columns = {name: row[name] for name in COLUMNS if name in row}
    messages = with_pictures(MARK * places, columns, folder)
    return messages[0].images if messages else ()


def _with_placeholders_filled(message: Message, spare: Iterator[Image]) -> Message:
    images = tuple(next(spare) if image is _unfilled() else image for image in message.images)
    return replace(message, images=images)
