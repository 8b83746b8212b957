"""Keys, values and states kept in a tree, so that a prefix is computed once for every branch and turn.

A reply grows in place, in slots that were set aside for it. While the same replies are all that grows, each pass
reuses the layout of the one before, so the work at each token does not depend on the length of the contexts.
"""

from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import cast

from torch import Tensor

from agentgym.core.images.tokens import end_of_picture
from agentgym.models.local.caches.cursor import Cursor
from agentgym.models.local.caches.pool import Pool, PooledPass
from agentgym.models.local.language_model import LanguageModel
from agentgym.models.local.layout import IntArray, Layout, Run, common_prefix, depth_first, ranges
from agentgym.models.local.passes import States

_MAX_PASS_TOKENS = 512  # a long prompt is read over several passes, so that running replies keep moving
_FIRST_ROOM = 256  # the slots that a reply is given at its first token. If it fills them, it gets twice as many.
_HIDDEN = (0, "hidden")


@dataclass(eq=False)
class _Node(Run):
    """A run whose tokens, once they are computed, lie in consecutive slots."""

    children: dict[int, "_Node"] = field(default_factory=dict)
    """By their first token."""
    slot: int | None = None
    is_reply: bool = False
    """Whether it begins with a token that was just sampled, so that more are to be expected."""
    room: int = 0
    """How many slots after its last are kept for it to grow into."""
    used: int = 0
    """The clock when a sequence last ended here."""


def _slot(run: Run) -> int:
    """A run that is no node is the next token of its parent."""
    if isinstance(run, _Node):
        return cast(int, run.slot)
    assert run.parent
    return _slot(run.parent) + len(run.parent.tokens)


class PrefixCache:
    """Holds about `capacity` tokens, or the live sequences if they are more. The least recently used go first.

    A recurrent model can go on only from the end of a run whose state is kept, and `most_states` are. If a later
    sequence branches off inside a run, the part above the branch is computed once more, for its state.
    """

    def __init__(self, model: LanguageModel, capacity: int, most_states: int) -> None:
        self._model = model
        self._capacity = capacity
        self._most_states = most_states
        self._pool = Pool()
        self._roots: dict[int, _Node] = {}
        self._states: OrderedDict[Run, States] = OrderedDict()  # the least recently used first
        self._first_free = 0
        self._clock = 0
        self._decoding: Layout | None = None  # the last pass, if it only grew replies and the tree has kept its shape
        self.computed_tokens = 0

    def __len__(self) -> int:
        return sum(len(node.tokens) for node in self._nodes() if node.slot is not None)

    def tokens_needed(self, cursors: Sequence[Cursor]) -> int:
        ends = [cursor.place or self._place(cursor) for cursor in cursors]
        still_to_come = sum(cursor.limit - end.stop for cursor, end in zip(cursors, ends, strict=True))
        return sum(len(run.tokens) for run in depth_first(ends)) + still_to_come

    def advance(self, cursors: Sequence[Cursor]) -> tuple[list[int], Tensor]:
        self._clock += 1
        for cursor in cursors:
            node = cursor.place
            if node is None or node.children or not node.room:
                self._place(cursor)  # first, since it may come to rest on a reply that would otherwise grow
        growing = self._growing(cursors)
        others = [cursor for cursor in cursors if cursor.place not in growing]
        for cursor in others:
            self._place(cursor)
        for cursor in cursors:
            cursor.place.used = self._clock
        chosen = self._choose(others, _MAX_PASS_TOKENS - len(growing))
        self._allocate(chosen, growing)
        if chosen or growing:
            self._compute(self._layout(list(chosen), growing))
        ready = [index for index, cursor in enumerate(cursors) if self._is_computed(cursor.place)]
        last_slots = [cursors[index].place.slot + len(cursors[index].place.tokens) - 1 for index in ready]
        self._drop_old_states(cursors)
        return ready, self._pool.buffers[_HIDDEN][self._model.tensor(last_slots)]

    def _growing(self, cursors: Sequence[Cursor]) -> dict[_Node, int]:
        """The replies that can take their next token in place, each with that token."""
        growing: dict[_Node, int] = {}
        contested = []
        for cursor in cursors:
            node = cursor.place
            if not node.room:
                continue
            token = cursor.tokens[-1]
            can_grow = not node.children and len(cursor.tokens) == node.stop + 1 and self._is_computed(node)
            if growing.setdefault(node, token) != token or not can_grow:
                contested.append(node)
        for node in contested:
            growing.pop(node, None)
        return growing

    def _place(self, cursor: Cursor) -> _Node:
        """Put the cursor's tokens in the tree, and return the node at whose end they end."""
        tokens = cursor.tokens
        node: _Node | None = cursor.place
        is_sampled = node is not None
        while node is None or node.stop < len(tokens):
            depth = node.stop if node else 0
            siblings = node.children if node else self._roots
            child = siblings.get(tokens[depth])
            if child is None:
                child = siblings[tokens[depth]] = _Node(tokens[depth:], depth, node, is_reply=is_sampled)
            shared = common_prefix(child.tokens, tokens[depth : child.stop])
            node = child if shared == len(child.tokens) else self._split(child, depth + shared)
        cursor.place = node
        return node

    def _split(self, node: _Node, depth: int) -> _Node:
        self._decoding = None
        upper = node.split(depth)
        siblings = upper.parent.children if upper.parent else self._roots
        siblings[upper.tokens[0]] = upper
        upper.children = {node.tokens[0]: node}
        upper.slot = node.slot
        if node.slot is not None:
            node.slot += len(upper.tokens)
        return upper

    def _is_computed(self, node: _Node) -> bool:
        return node in self._states if self._model.is_recurrent else node.slot is not None

    def _missing(self, node: _Node | None) -> list[_Node]:
        """The nodes to compute on the way to this one, from the top."""
        missing = []
        while node is not None and not self._is_computed(node):
            missing.append(node)
            node = node.parent
        return missing[::-1]

    def _choose(self, cursors: Sequence[Cursor], budget: int) -> dict[_Node, int]:
        """The nodes of the next pass, each with the length that its sequence may reach. The nearly done go first."""
        lengths = {cursor: sum(len(node.tokens) for node in self._missing(cursor.place)) for cursor in cursors}
        chosen: dict[_Node, int] = {}
        for cursor in sorted(cursors, key=lengths.__getitem__):
            for node in self._missing(cursor.place):
                if budget > 0 and node not in chosen:
                    count = end_of_picture(node.tokens, budget)
                    part = self._split(node, node.depth + count) if len(node.tokens) > count else node
                    chosen[part] = cursor.limit
                    budget -= len(part.tokens)
        return chosen

    def _allocate(self, chosen: dict[_Node, int], growing: Collection[_Node]) -> None:
        sizes = {node: self._size(node, limit) for node, limit in chosen.items() if node.slot is None}
        if self._first_free + sum(sizes.values()) > self._pool.size:
            self._make_room(sum(sizes.values()), growing)
        for node, size in sizes.items():
            node.slot = self._first_free
            node.room = size - len(node.tokens)
            self._first_free += size

    def _size(self, node: _Node, limit: int) -> int:
        """How many slots to set aside for a node."""
        if not (node.is_reply and node.parent):
            return len(node.tokens)
        wanted = max(_FIRST_ROOM, 2 * len(node.parent.tokens) if node.parent.is_reply else 0)
        return max(len(node.tokens), min(wanted, limit - node.depth))

    def _make_room(self, needed: int, growing: Collection[_Node]) -> None:
        """Drop the oldest nodes if there are too many, and close up the rest in a pool that is large enough."""
        held = len(self)
        nodes = self._nodes()
        for node in reversed(nodes):
            if node.parent:
                node.parent.used = max(node.parent.used, node.used)
        # A parent is used whenever its child is, so oldest and deepest first never leaves an orphan.
        for node in sorted(nodes, key=lambda node: (node.used, -node.depth)):
            if node.used == self._clock or held + needed <= self._capacity * 7 // 8:
                break
            del (node.parent.children if node.parent else self._roots)[node.tokens[0]]
            self._states.pop(node, None)
            held -= len(node.tokens) if node.slot is not None else 0
        kept = [node for node in self._nodes() if node.slot is not None]
        old_slots = _slots(kept)
        self._decoding = None
        self._first_free = 0
        for node in kept:
            node.slot = self._first_free
            node.room = node.room if node in growing else 0
            self._first_free += len(node.tokens) + node.room
        full = self._first_free + needed
        size = max(self._pool.size, min(full * 3 // 2, self._capacity), full * 8 // 7)
        self._pool.rebuild(self._model.tensor(old_slots), self._model.tensor(_slots(kept)), size)

    def _nodes(self) -> list[_Node]:
        """In depth-first order, which puts a path's slots side by side."""
        nodes = []
        waiting = list(self._roots.values())
        while waiting:
            nodes.append(waiting.pop())
            waiting += nodes[-1].children.values()
        return nodes

    def _layout(self, nodes: list[_Node], growing: dict[_Node, int]) -> Layout:
        layout = self._decoding
        if layout and not nodes and growing.keys() == {run.parent for run in layout.runs}:
            layout.move_on([growing[cast(_Node, run.parent)] for run in layout.runs])
        else:
            runs = [*nodes, *(Run([token], node.stop, node) for node, token in growing.items())]
            layout = Layout(runs, continued=set(runs), slot_of=_slot)
        self._decoding = None if nodes else layout
        return layout

    def _compute(self, layout: Layout) -> None:
        slots = self._model.tensor(layout.new_slots)
        current = PooledPass(layout, self._states, self._pool, slots)
        hidden = self._model.run_tree(current)
        self._pool.store(_HIDDEN, slots, hidden)  # so that a prompt that is wholly cached needs no pass
        self.computed_tokens += len(layout.tokens)
        for run in layout.runs:
            node = run if isinstance(run, _Node) else cast(_Node, run.parent)
            if node is not run:
                node.tokens += run.tokens
                node.room -= 1
            if self._model.is_recurrent:
                self._states[node] = current.states[run]
                if run.parent and run.parent in self._states:
                    self._states.move_to_end(run.parent)

    def _drop_old_states(self, cursors: Sequence[Cursor]) -> None:
        if len(self._states) <= self._most_states:
            return
        for cursor in cursors:  # each goes on from the lowest state on its path
            missing = self._missing(cursor.place)
            if lowest := missing[0].parent if missing else cursor.place:
                self._states.move_to_end(lowest)
        while len(self._states) > self._most_states:
            self._states.popitem(last=False)


def _slots(nodes: Sequence[_Node]) -> IntArray:
    """The slot of every token of the nodes."""
    return ranges([_slot(node) for node in nodes], [len(node.tokens) for node in nodes])
