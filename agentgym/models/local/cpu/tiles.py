"""Covers the pairs of query and key that a pass needs with rectangles, most of which need no mask."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from agentgym.models.local.layout import IntArray, Layout, Span, ranges

BLOCK = 128
"""The most queries in a tile with a mask. A span of at least this many keys is read where it lies, with none."""
_MOST_KEYS = 4096  # a tile's backward pass holds a gradient of its keys for every head
_PAIRS_PER_CALL = 12_000  # one more tile costs about as much as scoring this many pairs


class Tile(NamedTuple):
    queries: slice
    keys: slice | Tensor
    mask: Tensor | None = None
    """[queries, keys], to be added to the scores."""


class Tiles(NamedTuple):
    masked: list[Tile]
    """These hold each query once, in order, and in them each sees at least itself."""
    whole: list[Tile]


def plan_tiles(layout: Layout, window: int | None, dtype: torch.dtype) -> Tiles:
    if not window or layout.depths.max() < window:
        window = None
    slots, lengths, *_, are_new = layout.spans.T
    is_long = (lengths >= BLOCK) & (window is None)
    if is_long.any():  # a query's own key must be in a masked tile, also in a picture that is seen all at once
        is_long &= (are_new == 1) | ~np.isin(slots, layout.new_slots)
    whole: list[Tile] = []
    diagonal: list[Span] = []
    for slot, length, depth, first, end, is_new in layout.spans[is_long].tolist():
        if not is_new:
            whole += _whole(first, end, slot, length)
            continue
        whole += _whole(first + length, end, slot, length)
        for offset in range(0, length, BLOCK):
            count = min(BLOCK, length - offset)
            start = first + offset
            whole += _whole(start, start + count, slot, offset)
            diagonal.append(Span(slot + offset, count, depth + offset, start, start + count, is_new=True))
    partial = layout.spans[~is_long]
    if diagonal:
        partial = np.array(sorted([*map(tuple, partial.tolist()), *diagonal]))
    masked = _MaskedKeys(partial, layout.depths, window)
    count = len(layout.tokens)
    blocks = [masked.seen_by(first, min(first + BLOCK, count)) for first in range(0, count, BLOCK)]
    return Tiles([masked.tile(part, dtype) for block in blocks for part in masked.divided(block)], whole)


def _whole(first: int, end: int, slot: int, length: int) -> list[Tile]:
    if first == end or not length:
        return []
    queries = slice(first, end)
    stop = slot + length
    if length <= _MOST_KEYS:
        return [Tile(queries, slice(slot, stop))]
    return [Tile(queries, slice(start, min(start + _MOST_KEYS, stop))) for start in range(slot, stop, _MOST_KEYS)]


class _Block(NamedTuple):
    """Consecutive queries, and the part of each span that any of them sees."""

    first: int
    end: int
    offsets: IntArray
    lengths: IntArray

    @property
    def pairs(self) -> int:
        return (self.end - self.first) * int(self.lengths.sum())


class _MaskedKeys:
    """The spans that are short, or that some of their queries see only a part of."""

    def __init__(self, spans: IntArray, depths: IntArray, window: int | None) -> None:
        self._slot, self._length, self._depth, self._first, self._end, self._is_new = spans.T
        self._depths = depths
        self._window = window

    def seen_by(self, first: int, end: int) -> _Block:
        offsets = np.zeros_like(self._length)
        if self._window:
            oldest = self._depths[first:end].min() - self._window + 1
            offsets = np.maximum(oldest - self._depth, 0)
        stops = np.where(self._is_new, np.minimum(self._length, end - self._first), self._length)
        overlaps = (self._first < end) & (first < self._end)
        return _Block(first, end, offsets, np.maximum(stops - offsets, 0) * overlaps)

    def divided(self, block: _Block) -> Iterator[_Block]:
        """Queries on different branches see different keys, so halves of a block can be much less work than it."""
        if block.pairs > 2 * _PAIRS_PER_CALL and block.end - block.first > 1:
            middle = (block.first + block.end) // 2
            halves = [self.seen_by(block.first, middle), self.seen_by(middle, block.end)]
            if sum(half.pairs for half in halves) + _PAIRS_PER_CALL < block.pairs:
                for half in halves:
                    yield from self.divided(half)
                return
        yield block

    def tile(self, block: _Block, dtype: torch.dtype) -> Tile:
        span = np.repeat(np.arange(len(block.lengths)), block.lengths)  # for each key, the number of its span
        offset = ranges(block.offsets, block.lengths)
        queries = np.arange(block.first, block.end)[:, None]
        hidden = (queries < self._first[span] + offset * self._is_new[span]) | (queries >= self._end[span])
        if self._window:
            hidden |= self._depth[span] + offset <= self._depths[queries] - self._window
        mask = torch.from_numpy(np.where(hidden, np.float32(-np.inf), np.float32(0))).to(dtype)
        slots = self._slot[span] + offset
        are_consecutive = slots[-1] - slots[0] < len(slots)  # a slice reads them without a copy
        keys = slice(slots[0], slots[-1] + 1) if are_consecutive else torch.from_numpy(slots)
        return Tile(slice(block.first, block.end), keys, mask)
