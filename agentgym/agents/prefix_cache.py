"""Keys and values kept by token trie, so that a prefix is computed once for every branch and turn."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from agentgym.agents.language_model import LanguageModel

_ROOT = -1
_MAX_PASS_TOKENS = 512  # a long prompt is read over several passes, so that running replies keep moving


@dataclass(eq=False)
class Cursor:
    """One sequence's place in a cache. Append to `tokens`, then advance."""

    tokens: list[int]
    slots: list[int] = field(default_factory=list)
    state: Any = None
    done: int = 0


class _Pool(Cache):
    """The tensors. A pass writes its new slots in place and reads back only those that it can see."""

    def __init__(self) -> None:
        super().__init__(layers=[])
        self.buffers: dict[tuple[str, int], Tensor] = {}
        self.size = 0
        self.write = self.read = torch.empty(0, dtype=torch.long)

    def store(self, name: tuple[str, int], values: Tensor) -> Tensor:
        """Write [..., new, width] and return the whole buffer [..., size, width]."""
        old = self.buffers.get(name)
        if old is None or old.shape[-2] < self.size:
            self.buffers[name] = values.new_empty((*values.shape[:-2], self.size, values.shape[-1]))
            if old is not None:
                self.buffers[name][..., : old.shape[-2], :] = old
        return self.buffers[name].index_copy_(values.dim() - 2, self.write, values)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = (self.store(("keys", layer_idx), key_states), self.store(("values", layer_idx), value_states))
        return keys.index_select(2, self.read), values.index_select(2, self.read)


class PrefixCache:
    """Holds at most `capacity` tokens, or the live sequences if they are more. The least recent go first."""

    def __init__(self, model: LanguageModel, capacity: int) -> None:
        self._model, self._capacity = model, capacity
        self._pool = _Pool()
        self._slots: dict[tuple[int, int], int] = {}  # (parent's slot, token) to slot
        self._free: list[int] = []
        self._depth = np.zeros(0, dtype=np.int64)
        self._used = np.zeros(0, dtype=np.int64)
        self._clock = 0
        self.computed_tokens = 0

    def __len__(self) -> int:
        return len(self._slots)

    def advance(self, cursors: Sequence[Cursor]) -> tuple[list[int], Tensor]:
        """One forward pass. Returns which cursors are at their last token, and its hidden states."""
        self._clock += 1
        for cursor in cursors:
            self._follow(cursor)
            self._used[cursor.slots] = self._clock
        self._make_room(min(_MAX_PASS_TOKENS, sum(len(c.tokens) - len(c.slots) for c in cursors)))
        budget, grown = _MAX_PASS_TOKENS, []
        for cursor in sorted(cursors, key=lambda c: len(c.tokens) - len(c.slots)):
            self._follow(cursor)  # along slots that an earlier cursor has just added
            if count := min(budget, len(cursor.tokens) - len(cursor.slots)):
                self._grow(cursor, count)
                grown.append((cursor, count))
                budget -= count
        if grown:
            self._compute(grown)
        ready = [index for index, cursor in enumerate(cursors) if len(cursor.slots) == len(cursor.tokens)]
        return ready, self._pool.buffers["hidden", 0][[cursors[index].slots[-1] for index in ready]]

    def _follow(self, cursor: Cursor) -> None:
        slots = cursor.slots
        while len(slots) < len(cursor.tokens):
            slot = self._slots.get((slots[-1] if slots else _ROOT, cursor.tokens[len(slots)]))
            if slot is None:
                return
            slots.append(slot)

    def _grow(self, cursor: Cursor, count: int) -> None:
        for depth in range(len(cursor.slots), len(cursor.slots) + count):
            slot = self._slots[cursor.slots[-1] if depth else _ROOT, cursor.tokens[depth]] = self._free.pop()
            self._depth[slot], self._used[slot] = depth, self._clock
            cursor.slots.append(slot)

    def _make_room(self, needed: int) -> None:
        if len(self) + needed > self._capacity:
            # A parent is used whenever its child is, so oldest and deepest first never leaves an orphan.
            idle = [(key, slot) for key, slot in self._slots.items() if self._used[slot] < self._clock]
            idle.sort(key=lambda item: (self._used[item[1]], -self._depth[item[1]]))
            for key, slot in idle[: len(self) + needed - self._capacity * 7 // 8]:
                del self._slots[key]
                self._free.append(slot)
        if len(self._free) < needed:
            old = self._pool.size
            size = self._pool.size = max(len(self) + needed, min(2 * old, self._capacity))
            self._free += reversed(range(old, size))
            self._depth, self._used = (np.pad(self._depth, (0, size - old)), np.pad(self._used, (0, size - old)))

    def _compute(self, grown: Sequence[tuple[Cursor, int]]) -> None:
        read = np.unique(np.concatenate([cursor.slots for cursor, _ in grown]))
        write = [slot for cursor, count in grown for slot in cursor.slots[-count:]]
        tokens = [token for c, count in grown for token in c.tokens[len(c.slots) - count : len(c.slots)]]
        visible, row = np.zeros((len(write), len(read)), dtype=bool), 0
        for cursor, count in grown:
            length = len(cursor.slots)
            visible[row : row + count, np.searchsorted(read, cursor.slots)] = np.tri(count, length, length - count)
            row += count
        model = self._model
        self._pool.write, self._pool.read = model.tensor(write), model.tensor(read)
        hidden = model.run_trie(
            model.tensor(tokens),
            model.tensor(self._depth[write]),
            torch.as_tensor(visible, device=model.device),
            model.tensor(self._depth[read]),
            self._pool,
        )
        self._pool.store(("hidden", 0), hidden)  # so that a prompt that is wholly cached needs no pass
        self.computed_tokens += len(write)


class RowCache:
    """For models that a mask cannot branch: each sequence runs alone, on the model's own cache."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self.computed_tokens = 0

    def advance(self, cursors: Sequence[Cursor]) -> tuple[list[int], Tensor]:
        last = []
        for cursor in cursors:
            fresh = cursor.tokens[cursor.done :]
            hidden, cursor.state = self._model.run_row(fresh, cursor.state, use_cache=True)
            cursor.done = 0 if cursor.state is None else len(cursor.tokens)
            self.computed_tokens += len(fresh)
            last.append(hidden[-1])
        return list(range(len(cursors))), torch.stack(last)
