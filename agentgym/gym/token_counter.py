"""How an environment that keeps the history itself learns a request's length in the agent's own tokens."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeAlias

from agentgym.core.messages import ChatRequest

TokenCounter: TypeAlias = Callable[[ChatRequest], int]

_offered: ContextVar[TokenCounter | None] = ContextVar("token_counter", default=None)


@contextlib.contextmanager
def offering(counter: TokenCounter | None) -> Iterator[None]:
    """Surrounds a reset. An attribute would not do, since forks would copy it and wrappers would hide it."""
    before = _offered.set(counter)
    try:
        yield
    finally:
        _offered.reset(before)


def offered_counter() -> TokenCounter | None:
    """The counter for the episode that is being reset, or None if its agent works in text."""
    return _offered.get()
