"""Messages with pictures, in the two forms that chat templates take them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from agentgym.core.messages import Message

_PLACE = "\ufdd1"  # a Unicode noncharacter, which holds a picture's place while messages are joined and escaped

Entry = dict[str, Any]


def with_places(message: Message) -> Message:
    """The message as text alone, with a character in the place of each picture."""
    if not (message.images or _PLACE in message.content or _PLACE in message.warning):
        return message
    texts = [part.replace(_PLACE, "\ufffd") if isinstance(part, str) else _PLACE for part in message.parts]
    return replace(message, content="".join(texts), warning="", images=(), image_spans=())


def forms(entries: Sequence[Entry], marked: str) -> Iterator[list[Entry]]:
    """The conversation with its pictures as parts, and then with their marks in the text, which any template shows."""
    rewrites: list[Callable[[str], Any]] = [_as_parts, lambda text: text.replace(_PLACE, marked)]
    for rewrite in rewrites:
        yield [entry | {"content": rewrite(entry["content"])} if _has_place(entry) else entry for entry in entries]


def _has_place(entry: Mapping[str, Any]) -> bool:
    return _PLACE in entry["content"]


def _as_parts(text: str) -> list[Entry]:
    parts: list[Entry] = []
    for number, piece in enumerate(text.split(_PLACE)):
        if number:
            parts.append({"type": "image"})
        if piece:
            parts.append({"type": "text", "text": piece})
    return parts
