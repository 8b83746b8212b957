"""An exported conversation with pictures, in the layout that TRL reads for a vision-language model."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from agentgym.core.images.image import Image
from agentgym.core.messages import Message
from agentgym.core.tree import Node
from agentgym.viewer.tree_data import read_only_notes

_PLACE = secrets.token_hex(16)  # holds a picture's place while messages are joined, and is in no text


def as_seen(nodes: Iterable[Node]) -> list[Message]:
    """The nodes' messages, without the pictures whose notes the agent read instead."""
    return [
        replace(message, images=()) if message.images and read_only_notes(node) else message
        for node in nodes
        for message in node.messages
    ]


def with_places(message: Message) -> Message:
    """The message as text alone, from which `with_parts` restores its pictures."""
    if not message.images:
        return message
    text = "".join(part if isinstance(part, str) else _PLACE for part in message.parts)
    return replace(message, content=text, warning="", images=())


def with_parts(entries: Sequence[dict[str, Any]], messages: Sequence[Message]) -> dict[str, Any]:
    """The columns `messages` and `images`, for entries that were written from `with_places` of the messages."""
    pictures = (picture for message in messages for picture in _pictures(message))
    column = []
    written = []
    for entry in entries:
        first, *others = entry["content"].split(_PLACE)
        parts = [{"type": "text", "text": first}] if first or not others else []
        for text in others:
            image, note = next(pictures)
            part = {"type": "image", "alt": note} if note else {"type": "image"}
            if entry["role"] == "tool":  # TRL fills no placeholder there, and keeps a part that holds its picture
                part["image"] = image.url
            else:
                column.append(image.url)
            parts.append(part)
            if text:
                parts.append({"type": "text", "text": text})
        written.append(entry | {"content": parts})
    return {"messages": written, "images": column}


def _pictures(message: Message) -> list[tuple[Image, str]]:
    """Each with the words that stand for it, if any do."""
    notes = [message.content[start:end] for start, end in message.image_spans] or [""] * len(message.images)
    return list(zip(message.images, notes, strict=True))
