"""Finds stretches of a rendered text, and the tokens that they became."""

import os
from collections.abc import Sequence

from agentgym.core.tree import Span


def difference(text: str, other: str) -> Span:
    """The one stretch of `text` that `other` has something else in place of."""
    start = len(os.path.commonprefix([text, other]))
    common_end = os.path.commonprefix([text[start:][::-1], other[start:][::-1]])
    return start, len(text) - len(common_end)


def tokens_within(spans: Sequence[Span], characters: Span) -> list[Span]:
    first, last = characters
    # A tokenizer that trims offsets gives a lone space an empty span, at the space's end.
    inside = [i for i, (start, end) in enumerate(spans) if end > first and (start < last or end <= last)]
    return [(inside[0], inside[-1] + 1)] if inside and first < last else []


def tokens_of(stretches: Sequence[Span], spans: Sequence[Span]) -> list[Span]:
    return [found for characters in stretches for found in tokens_within(spans, characters)]


def without(ranges: Sequence[Span], holes: Sequence[Span]) -> tuple[Span, ...]:
    """What is left of the ranges outside the holes."""
    for low, high in holes:
        sides = [side for start, end in ranges for side in ((start, min(end, low)), (max(start, high), end))]
        ranges = [(start, end) for start, end in sides if start < end]
    return tuple(ranges)
