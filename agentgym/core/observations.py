"""Keeps an observation within its size limit."""

import os
from collections.abc import Sequence
from dataclasses import replace

from agentgym.core.messages import Message

MIN_OBSERVATION_CHARS = 50


def shorten(text: str, limit: int) -> str:
    """The start and end of `text` in at most `limit` characters, saying how much is missing."""
    if len(text) <= limit:
        return text
    kept = limit - len(f"\n[{len(text)} characters cut]\n")
    if kept <= 0:
        return text[:limit]
    head = (kept + 1) // 2
    tail = kept - head
    return f"{text[:head]}\n[{len(text) - kept} characters cut]\n{text[len(text) - tail :]}"


def bound(messages: Sequence[Message], limit: int) -> list[Message]:
    """Cut bodies so that the joined observation fits `limit`. Short bodies leave their room to long ones."""
    warnings = sum(len(message.warning) + 1 for message in messages if message.warning)
    line_breaks = len(messages) - 1
    room = max(limit - warnings - line_breaks, 0)
    bounded = list(messages)
    shortest_first = sorted(range(len(messages)), key=lambda index: len(messages[index].content))
    for done, index in enumerate(shortest_first):
        body = shorten(messages[index].content, room // (len(messages) - done))
        room -= len(body)
        bounded[index] = _with_body(messages[index], body)
    return bounded


def _with_body(message: Message, body: str) -> Message:
    """Pictures keep their places in what is left of the text. Those from its middle go where it was cut."""
    if not message.image_spans or body == message.content:
        return replace(message, content=body)
    head = len(os.path.commonprefix([body, message.content]))
    tail = len(os.path.commonprefix([body[head:][::-1], message.content[::-1]]))
    lost = len(message.content) - len(body)

    def moved(start: int, end: int) -> tuple[int, int]:
        if end <= head:
            return start, end
        if start >= len(message.content) - tail:
            return start - lost, end - lost
        if not message.content[start:end].strip():
            return head, head
        return (head, len(body) - tail) if body[head : len(body) - tail].strip() else (0, len(body))

    return replace(message, content=body, image_spans=tuple(moved(*span) for span in message.image_spans))
