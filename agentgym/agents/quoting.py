"""Puts text that a judge must read, and must not obey, between tags."""

import html
import re
from collections.abc import Sequence

from agentgym.core.messages import Message, needs_eyes


def quoted(tag: str, text: object) -> str:
    """Text between tags. It is escaped, so that it can neither close its tag nor spell a token such as [INST]."""
    escaped = re.sub(r"\[(?=/?[A-Z_]{4,}\])", "&#91;", html.escape(str(text), quote=False))
    return f"<{tag}>\n{escaped}\n</{tag}>"


def quoted_messages(tag: str, messages: Sequence[Message]) -> str:
    """Messages between tags, each quoted under its role. Calls are written out, and reasoning is left out."""
    return "\n".join([f"<{tag}>", *(quoted(message.role, _in_words(message)) for message in messages), f"</{tag}>"])


def _in_words(message: Message) -> str:
    notes = ["[a picture, which is not shown here]"] * len(message.images) if needs_eyes(message) else []
    return "\n".join([*notes, message.text])
