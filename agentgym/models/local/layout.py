"""Where the tokens of one forward pass stand in a tree, and so which keys each of them sees."""

import bisect
import copy
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

IntArray = NDArray[np.int64]


@dataclass(eq=False)
class Run:
    """Consecutive tokens of a tree, with no branch among them."""

    tokens: list[int]
    depth: int = 0
    """The position of the first token in every sequence that goes through it."""
    parent: Self | None = None

    @property
    def stop(self) -> int:
        """The position after the last token."""
        return self.depth + len(self.tokens)

    def split(self, depth: int) -> Self:
        """Hand the tokens above `depth` to a new parent, and return it."""
        count = depth - self.depth
        upper = type(self)(self.tokens[:count], self.depth, self.parent)
        self.tokens = self.tokens[count:]
        self.depth = depth
        self.parent = upper
        return upper


def common_prefix(first: list[int], second: list[int]) -> int:
    """How many tokens the two begin with."""
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return int(np.not_equal(first[:length], second[:length]).argmax())


def ranges(starts: ArrayLike, lengths: ArrayLike) -> IntArray:
    """Ranges of whole numbers, one after another."""
    counts = np.asarray(lengths, dtype=np.int64)
    before = np.cumsum(counts) - counts
    shifts: IntArray = np.repeat(np.asarray(starts, dtype=np.int64) - before, counts)
    return shifts + np.arange(len(shifts))


def depth_first(runs: Iterable[Run]) -> list[Run]:
    """The runs and all that are above them. Siblings stand in the order in which they were first reached."""
    children: dict[Run | None, list[Run]] = defaultdict(list)
    reached: set[Run] = set()
    for lowest in runs:
        run: Run | None = lowest
        while run is not None and run not in reached:
            reached.add(run)
            children[run.parent].append(run)
            run = run.parent
    ordered = []
    waiting = children[None][::-1]
    while waiting:
        ordered.append(waiting.pop())
        waiting += reversed(children.get(ordered[-1], ()))
    return ordered


class Span(NamedTuple):
    """Keys at consecutive depths that lie side by side, and the queries from `first` to before `end` that see them."""

    slot: int
    length: int
    depth: int
    first: int
    end: int
    is_new: bool
    """Whether each key is first seen one query later than the one before it, as those that the pass makes are."""


class Layout:
    """The runs of one pass in depth-first order, in which the queries that see any one key are consecutive.

    Args:
        runs: The runs to compute. The others above them must have been computed by earlier passes.
        continued: The runs that a later pass may continue from.
        slot_of: Where each run's keys begin in what attention is given. By default the runs above come first and
            the new ones after them, with no gaps.
    """

    def __init__(
        self, runs: Sequence[Run], continued: Container[Run] = (), slot_of: Callable[[Run], int] | None = None
    ) -> None:
        new = set(runs)
        ordered = depth_first(runs)
        self.runs = [run for run in ordered if run in new]
        self.above = [run for run in ordered if run not in new]
        self.continued = {run for run in runs if run in continued}
        self.tokens = [token for run in self.runs for token in run.tokens]
        lengths = [len(run.tokens) for run in self.runs]
        self.depths = ranges([run.depth for run in self.runs], lengths)

        self.first_query: dict[Run, int] = {}
        """The first query that sees each run. For a new run, that is its own first token."""
        end_query: dict[Run | None, int] = {}
        count = 0
        for run in ordered:
            self.first_query[run] = count
            count += len(run.tokens) if run in new else 0
            end_query[run] = count
        for run in reversed(ordered):
            end_query[run.parent] = max(end_query[run], end_query.get(run.parent, 0))

        slot_of = slot_of or _side_by_side([*self.above, *self.runs]).__getitem__
        spans = (
            Span(slot_of(run), len(run.tokens), run.depth, self.first_query[run], end_query[run], run in new)
            for run in ordered
        )
        self.spans: IntArray = np.array(_joined(sorted(spans)))
        """A line for each `Span`, in the order of their slots."""
        self.new_slots = ranges([slot_of(run) for run in self.runs], lengths)
        self.position_shifts: IntArray | None = None
        """For a model whose positions are not depths, the difference at each token, once it has been worked out."""

    @property
    def key_count(self) -> int:
        slot, length, *_ = self.spans[-1].tolist()
        return int(slot + length)

    def seeing_ahead(self, blocks: Sequence[tuple[int, int]]) -> "Layout":
        """The same, except that the queries of each block, given by its start and length, all see each other."""
        spans = [Span(*line) for line in self.spans.tolist()]
        for query, count in blocks:
            start = int(self.new_slots[query])
            index = bisect.bisect(spans, start, key=lambda span: span.slot) - 1
            slot, length, depth, first, end, _ = spans[index]
            before = start - slot
            after = before + count
            parts = [
                Span(slot, before, depth, first, end, is_new=True),
                Span(start, count, depth + before, query, end, is_new=False),
                Span(slot + after, length - after, depth + after, first + after, end, is_new=True),
            ]
            spans[index : index + 1] = [part for part in parts if part.length]
        changed = copy.copy(self)
        changed.spans = np.array(spans)
        return changed

    def move_on(self, tokens: list[int]) -> None:
        """Become the next step of decoding. Each run must be one token, in the slot after its parent's last."""
        self.tokens = tokens
        for run, token in zip(self.runs, tokens, strict=True):
            run.tokens[0] = token
            run.depth += 1
        self.depths += 1
        self.new_slots = self.new_slots + 1
        slot, length, depth, _, _, is_new = self.spans.T
        slot += is_new
        depth += is_new
        length[:-1] += is_new[1:]


def _side_by_side(runs: Sequence[Run]) -> dict[Run, int]:
    slots = {}
    count = 0
    for run in runs:
        slots[run] = count
        count += len(run.tokens)
    return slots


def _joined(spans: Sequence[Span]) -> list[Span]:
    """The same keys in as few spans as can hold them."""
    joined = [spans[0]]
    for span in spans[1:]:
        slot, length, depth, first, end, is_new = joined[-1]
        if span == (slot + length, span.length, depth + length, first + length * is_new, end, is_new):
            joined[-1] = Span(slot, length + span.length, depth, first, end, is_new)
        else:
            joined.append(span)
    return joined
