"""Caches in which each sequence runs alone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from agentgym.core.images.tokens import end_of_picture
from agentgym.models.local.caches.cursor import Cursor
from agentgym.models.local.caches.pool import Pool, PooledPass
from agentgym.models.local.language_model import LanguageModel
from agentgym.models.local.layout import Layout, Run, common_prefix
from agentgym.models.local.passes import States

_PIECE = 32
_MOST_STATES = 32


class SoloCache:
    """One sequence at a time, in passes that depend on its tokens alone, so that its rounding does too.

    A prompt is read in pieces that start at fixed depths. The whole pieces that it shares with the last are kept.
    """

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._pool = Pool()
        self._kept: list[int] = []
        self._kept_states: dict[int, States] = {}  # by the depth at which a whole piece ends
        self._states: States = {}

    def tokens_needed(self, cursors: Sequence[Cursor]) -> int:
        return sum(cursor.limit for cursor in cursors)

    def advance(self, cursors: Sequence[Cursor]) -> tuple[list[int], Tensor]:
        [cursor] = cursors
        tokens = cursor.tokens
        first = cursor.place or self._go_back(tokens)
        while first < len(tokens):
            stop = first + _PIECE
            while _divides_a_picture(tokens, stop):
                stop += _PIECE
            piece = tokens[first:stop]
            hidden = self._compute(Run(piece, first, Run(tokens[:first]) if first else None))
            if stop <= len(tokens):
                self._keep(piece)
            first = stop
        cursor.place = len(tokens)
        return [0], hidden[-1:]

    def _go_back(self, prompt: list[int]) -> int:
        """Forget all that a new prompt cannot use, and return the depth from which it must be computed."""
        shared = common_prefix(self._kept, prompt[:-1]) // _PIECE * _PIECE
        while _divides_a_picture(prompt, shared):
            shared -= _PIECE
        self._kept_states = {depth: states for depth, states in self._kept_states.items() if depth <= shared}
        start = max(self._kept_states, default=0) if self._model.is_recurrent else shared
        self._states = self._kept_states.get(start, {})
        del self._kept[start:]
        return start

    def _keep(self, piece: list[int]) -> None:
        self._kept += piece
        if len(self._kept_states) == _MOST_STATES:
            self._kept_states = dict(list(self._kept_states.items())[1::2])
        self._kept_states[len(self._kept)] = self._states

    def _compute(self, run: Run) -> Tensor:
        if self._pool.size < run.stop:
            filled = torch.arange(run.depth, device=self._model.device)
            self._pool.rebuild(filled, filled, 2 * run.stop)
        layout = Layout([run], continued=[run])
        states = dict.fromkeys(layout.above, self._states)
        current = PooledPass(layout, states, self._pool, slice(run.depth, run.stop))
        hidden = self._model.run_tree(current)
        self._states = current.states[run]
        return hidden


def _divides_a_picture(tokens: Sequence[int], cut: int) -> bool:
    return end_of_picture(tokens, cut) != cut


class RowCache:
    """For models that cannot follow a tree: each sequence runs on the model's own cache."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model

    def tokens_needed(self, cursors: Sequence[Cursor]) -> int:
        return sum(cursor.limit for cursor in cursors)

    def advance(self, cursors: Sequence[Cursor]) -> tuple[list[int], Tensor]:
        last = []
        for cursor in cursors:
            done, cache = cursor.place or (0, None)
            fresh = cursor.tokens[done:]
            hidden, cache = self._model.run_row(fresh, cache, use_cache=True)
            cursor.place = None if cache is None else (len(cursor.tokens), cache)
            last.append(hidden[-1])
        return list(range(len(cursors))), torch.stack(last)
