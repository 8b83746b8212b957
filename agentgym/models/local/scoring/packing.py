"""Packs rows into a tree of tokens, so that what they share is computed once, and cuts it into pieces that fit."""

import bisect
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from agentgym.core.images.tokens import end_of_picture
from agentgym.models.local.layout import IntArray, Layout, Run, common_prefix, depth_first
from agentgym.models.token_rows import TokenRow, bundles_of

Row = TypeVar("Row", bound=TokenRow)


@dataclass(frozen=True)
class Cutting:
    """How a model's rows may be packed."""

    budget: int | None
    """The most tokens in a piece. With None, each path is a piece of its own, however long."""
    share: bool
    grain: int = 1
    """Paths branch and are cut only at depths that are multiples of this."""
    whole_pictures: bool = False
    """Whether a piece goes over its budget sooner than divide a picture."""


@dataclass(eq=False)
class Piece:
    """The tokens of one forward pass."""

    layout: Layout
    scored: IntArray
    """Which of the pack's scored tokens its outputs predict."""
    sources: IntArray
    """For each of those, the index of the output."""
    finished_rows: list[int]
    """The rows whose last piece this is. Those of a bundle finish together."""
    needed_until: int
    """The last piece that reads its keys, or in which a row that it holds part of finishes."""


class Pack(Generic[Row]):
    """Rows as pieces, in an order in which each comes after those above it. Rows that score nothing are left out."""

    def __init__(self, rows: Sequence[Row], cutting: Cutting) -> None:
        self.rows = [row for row in rows if row.tokens]
        self.row_starts = np.cumsum([0, *(len(row.tokens) for row in self.rows)])
        """The scored tokens of all rows are numbered in turn. This has each row's first, and lastly their count."""
        leaves = _grow_tree([path for row in self.rows for path in row.paths], cutting)
        groups = _cut(leaves, cutting)
        numbers = {run: number for number, runs in enumerate(groups) for run in runs}
        continued = {run.parent for run in numbers if run.parent and numbers[run.parent] != numbers[run]}
        layouts = [Layout(runs, continued) for runs in groups]
        self.token_count = sum(len(layout.tokens) for layout in layouts)

        self.piece_of, sources = self._locate(leaves, layouts, numbers)
        """For each scored token, the number of the piece that predicts it."""
        self.index_in_piece = np.zeros_like(self.piece_of)
        """For each scored token, its place in that piece's `scored`."""
        by_piece = np.argsort(self.piece_of, kind="stable")
        bounds = np.searchsorted(self.piece_of[by_piece], range(len(layouts) + 1))
        self.pieces = []
        for number, layout in enumerate(layouts):
            scored = by_piece[bounds[number] : bounds[number + 1]]
            self.index_in_piece[scored] = np.arange(len(scored))
            self.pieces.append(Piece(layout, scored, sources[scored], [], number))
            for run in layout.above:
                self.pieces[numbers[run]].needed_until = number
        for bundle in bundles_of(self.rows):
            pieces = np.concatenate([self.piece_of[self.scored_of(row)] for row in bundle])
            *earlier, last = np.unique(pieces).tolist()
            self.pieces[last].finished_rows += bundle
            for number in earlier:
                self.pieces[number].needed_until = max(self.pieces[number].needed_until, last)

    def scored_of(self, row: int) -> slice:
        return slice(self.row_starts[row], self.row_starts[row + 1])

    def _locate(self, leaves: list[Run], layouts: list[Layout], numbers: dict[Run, int]) -> tuple[IntArray, IntArray]:
        """For each scored token, the piece and the index in it of the output that predicts it."""
        pieces = np.zeros(self.row_starts[-1], dtype=np.int64)
        sources = np.zeros_like(pieces)
        remaining = iter(leaves)
        for index, row in enumerate(self.rows):
            paths, positions = np.array(row.places).T
            for path, leaf in enumerate(itertools.islice(remaining, len(row.paths))):
                runs = depth_first([leaf])
                own = np.flatnonzero(paths == path)
                run_of = np.searchsorted([run.stop for run in runs], positions[own], side="right")
                shifts = np.array([layouts[numbers[run]].first_query[run] - run.depth for run in runs])
                pieces[self.row_starts[index] + own] = np.array([numbers[run] for run in runs])[run_of]
                sources[self.row_starts[index] + own] = positions[own] + shifts[run_of]
        return pieces, sources


def _grow_tree(paths: Sequence[list[int]], cutting: Cutting) -> list[Run]:
    """For each path, a leaf that it ends in or on the way to."""
    leaves: dict[int, Run] = {}
    previous: list[int] = []
    leaf: Run | None = None
    # In falling order, a path that is the beginning of others comes right after one of them.
    for index in sorted(range(len(paths)), key=paths.__getitem__, reverse=True):
        path = paths[index]
        shared = common_prefix(path, previous) if cutting.share else 0
        if leaf is None or shared < len(path):
            depth = shared - shared % cutting.grain
            leaf = Run(path[depth:], depth, _run_ending_at(depth, leaf))
            previous = path
        leaves[index] = leaf
    return [leaves[index] for index in range(len(paths))]


def _run_ending_at(depth: int, run: Run | None) -> Run | None:
    """The run above this one that ends at a depth, which is made if the depth is inside one."""
    while run and run.depth >= depth:
        run = run.parent
    return run.split(depth) if run and run.stop > depth else run


def _cut(leaves: Sequence[Run], cutting: Cutting) -> list[list[Run]]:
    """The runs of each piece.

    A piece that others continue from has to be run twice, so as little as possible goes into such pieces: only the
    trunk, which is the tokens that have more than a budget's worth below them. The twigs fill the other pieces whole.
    """
    if cutting.budget is None:
        return [[leaf] for leaf in leaves]
    budget = max(cutting.budget - cutting.budget % cutting.grain, cutting.grain)
    _split_long_runs(leaves, budget, cutting)
    runs = depth_first(leaves)
    sizes = _subtree_sizes(runs)
    pieces: list[list[Run]] = []
    trunk: list[Run] = []
    twigs: list[Run] = []
    trunk_room = twig_room = 0
    for run in runs:
        if sizes[run] > budget:
            # A trunk piece keeps to one place in the tree, or it would hold on to the keys of branches that are done.
            if len(run.tokens) > trunk_room or not (run.parent in trunk or run.parent is trunk[0].parent):
                trunk = []
                pieces.append(trunk)
                trunk_room = budget
                twig_room = 0  # the twigs below this piece must come after it
            trunk.append(run)
            trunk_room -= len(run.tokens)
            continue
        if run.parent is None or sizes[run.parent] > budget:
            if sizes[run] > twig_room:
                twigs = []
                pieces.append(twigs)
                twig_room = budget
            twig_room -= sizes[run]
        twigs.append(run)
    return pieces


def _split_long_runs(leaves: Sequence[Run], budget: int, cutting: Cutting) -> None:
    """Split runs where the trunk ends, and the trunk's runs into lengths that fit."""
    runs = depth_first(leaves)
    sizes = _subtree_sizes(runs)
    for run in runs:
        trunk_end = run.depth + sizes[run] - budget
        trunk_end = min(trunk_end + -trunk_end % cutting.grain, run.stop)
        for depth in [*range(run.depth + budget, trunk_end, budget), trunk_end]:
            if cutting.whole_pictures:
                depth = run.depth + end_of_picture(run.tokens, depth - run.depth)
            if run.depth < depth < run.stop:
                run.split(depth)


def _subtree_sizes(runs: Sequence[Run]) -> Counter[Run | None]:
    """For runs in depth-first order, the tokens in and below each."""
    sizes = Counter[Run | None]()
    for run in reversed(runs):
        sizes[run] += len(run.tokens)
        sizes[run.parent] += sizes[run]
    return sizes


def assign_to_ranks(rows: Sequence[Row], ranks: int, *, share: bool) -> list[list[Row]]:
    """Each rank's rows. The largest share is as small as it can be while bundles and common prefixes stay together."""
    if ranks == 1:
        return [list(rows)]
    by_path = sorted((row for row in rows if row.tokens), key=lambda row: row.paths)
    bundles = bundles_of(by_path)
    ordered = [by_path[index] for bundle in bundles for index in bundle]
    bounds = [0, *itertools.accumulate(map(len, bundles))]
    alone = [sum(map(len, row.paths)) for row in ordered]
    in_common = [common_prefix(first.paths[0], second.paths[0]) for first, second in itertools.pairwise(ordered)]

    def shares_of(most: int) -> list[list[Row]]:
        shares: list[list[Row]] = []
        size = 0
        for first, end in itertools.pairwise(bounds):
            own = sum(alone[first:end]) - (sum(in_common[first : end - 1]) if share else 0)
            size += own - (in_common[first - 1] if share and first else 0)
            if not shares or size > most:
                shares.append([])
                size = own
            shares[-1] += ordered[first:end]
        return shares

    most = bisect.bisect(range(sum(alone)), False, key=lambda most: len(shares_of(most)) <= ranks)
    shares = shares_of(most)
    return shares + [[] for _ in range(ranks - len(shares))]
