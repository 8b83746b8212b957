"""Takes a model through a pack a piece at a time, and finds the exact gradient of losses on whole rows.

A piece that later ones need is first run without a gradient. Its keys, states and scores then stand in for it, as
leaves on which their gradients add up. Once the last piece that needs it is done, it is run again and hands those
gradients on: to the weights, and to the leaves of the pieces above it. Any other piece is run only once.

So the activations of one piece exist at a time, beside the keys and states on the path to it.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from agentgym.core.batch import Kind
from agentgym.models.local.activations import checkpointing
from agentgym.models.local.language_model import LanguageModel
from agentgym.models.local.layout import Run
from agentgym.models.local.passes import Carry, JoinedPass
from agentgym.models.local.recurrence import SHORTEST_RUN
from agentgym.models.local.scoring.logprobs import Comparison, Scores, no_scores, token_logprobs
from agentgym.models.local.scoring.packing import Cutting, Pack, Piece, Row

Losses = Callable[[list[Row], Scores], Mapping[str, Tensor]]
"""Given some whole rows and a padded line of scores for each, their share of each loss."""

Sums = dict[str, dict[Tensor, Tensor]]
"""Gradients by loss, and then by the leaf that they belong to."""


@dataclass(frozen=True)
class Wanted:
    """What to find out about each scored token, beside its log-prob."""

    top: int | Tensor = 0
    """The log-probs of this many likeliest tokens, or of the given ids [scored tokens, any]."""
    entropy_gradient: bool = False
    comparison: Comparison | None = None
    """With a hidden state for each of the pack's scored tokens."""
    head: Callable[[Tensor], Tensor] | None = None
    """Makes the `outputs` of the hidden state that predicts each token."""
    logits: bool = True
    """If not, only the head's outputs are made."""
    layer: int = -1
    """The layer whose hidden states the head reads. Any but the last rules out logits."""


@dataclass(frozen=True)
class Scorer:
    """Scores whole rows under a model, with or without a gradient."""

    temperature: float
    """The one that the sampled tokens were sampled at. Other tokens are scored at 1."""
    piece_tokens: int = 2048
    logit_chunk: int = 256
    share: bool = True
    checkpoint_layers: bool = False

    def pack(self, model: LanguageModel, rows: Sequence[Row]) -> Pack[Row]:
        if not model.branches:
            return Pack(rows, Cutting(budget=None, share=False))
        grain = SHORTEST_RUN if model.is_recurrent else 1
        return Pack(rows, Cutting(self.piece_tokens, self.share, grain, model.keeps_pictures_whole))

    def scores(
        self, model: LanguageModel, pack: Pack[Row], wanted: Wanted | None = None
    ) -> Iterator[tuple[list[Row], Scores]]:
        """The rows, a few at a time, with a padded line of scores for each. There is no gradient."""
        return _Walk(model, pack, self, wanted or Wanted()).scores()

    def backward(
        self, model: LanguageModel, pack: Pack[Row], wanted: Wanted, losses: Losses[Row], sums: Sums | None = None
    ) -> None:
        _Walk(model, pack, self, wanted).backward(losses, sums)


class _Result(NamedTuple):
    scores: Scores
    carry: Carry

    def tensors(self) -> list[Tensor]:
        scores = self.scores
        return [scores.logp, scores.entropy, scores.top_logp, scores.divergence, scores.outputs, *self.carry.tensors()]


class _Walk(Generic[Row]):
    def __init__(self, model: LanguageModel, pack: Pack[Row], settings: Scorer, wanted: Wanted) -> None:
        self._model = model
        self._pack = pack
        self._settings = settings
        self._wanted = wanted
        self._tokens = np.array([token for row in pack.rows for token in row.tokens], dtype=np.int64)
        is_sampled = np.array([kind == Kind.ACTION for row in pack.rows for kind in row.kinds], dtype=bool)
        self._temperatures = np.where(is_sampled, settings.temperature, 1.0)
        self._waiting: dict[int, _Result] = {}  # by piece, in the order in which they were run
        self._carries: dict[Run, Carry] = {}

    @torch.no_grad()
    def scores(self) -> Iterator[tuple[list[Row], Scores]]:
        """Every row once, a few at a time, with no gradient."""
        for number, piece in enumerate(self._pack.pieces):
            self._wait(number, self._run(piece))
            if piece.finished_rows:
                yield self._finished(piece, self._waiting)
            for _ in self._released(number):
                pass
        self._model.end_passes()

    def backward(self, losses: Losses[Row], sums: Sums | None = None) -> None:
        """Add the losses' gradient to the weights' `grad`, or each loss's to its own `sums` if they are given."""
        gradients = _Gradients(self._model, sums)
        for number, piece in enumerate(self._pack.pieces):
            self._advance(number, piece, losses, gradients)
            for released, leaves in self._released(number):
                self._hand_on(released, leaves, gradients)
        self._model.end_passes()

    def _advance(self, number: int, piece: Piece, losses: Losses[Row], gradients: "_Gradients") -> None:
        if piece.needed_until == number:
            results = self._waiting | {number: self._run(piece)}
        else:
            with torch.no_grad():
                self._wait(number, self._run(piece))
            for leaf in self._waiting[number].tensors():
                leaf.requires_grad_()
            self._waiting[number].scores.entropy.requires_grad_(self._wanted.entropy_gradient)
            results = self._waiting
        if piece.finished_rows:
            terms = losses(*self._finished(piece, results))
            gradients.add({name: [(term, None)] for name, term in terms.items()}, self._leaves())

    def _hand_on(self, piece: Piece, leaves: _Result, gradients: "_Gradients") -> None:
        """Run a piece again, and pass back through it what has reached its leaves."""
        result = self._run(piece, same_top=leaves.scores.top_ids)
        roots = {}
        for name in gradients.names():
            reached = gradients.take(name, leaves.tensors())
            # The head and the last layer take part in any case, since ranks add up the gradients of all weights.
            if reached[0] is None:
                reached[0] = torch.zeros_like(result.scores.logp)
            pairs = zip(result.tensors(), reached, strict=True)
            roots[name] = [(output, gradient) for output, gradient in pairs if gradient is not None]
        gradients.add(roots, self._leaves())

    def _run(self, piece: Piece, same_top: Tensor | None = None) -> _Result:
        model = self._model
        # A piece that predicts no token of any row scores the pack's first, which nothing reads.
        scored = piece.scored if len(piece.scored) else np.zeros(1, dtype=np.int64)
        sources = piece.sources if len(piece.scored) else scored
        wanted = self._wanted
        top = wanted.top
        if same_top is not None:
            top = same_top
        elif isinstance(top, Tensor):
            top = top[model.tensor(scored)]
        comparison = wanted.comparison and wanted.comparison._replace(hidden=wanted.comparison.hidden[scored])
        current = JoinedPass(piece.layout, self._carries)

        def compute() -> Scores:
            with checkpointing(model.module) if self._settings.checkpoint_layers else contextlib.nullcontext():
                if model.branches:
                    hidden = model.run_tree(current, wanted.layer)
                else:
                    hidden, _ = model.run_row(piece.layout.tokens, layer=wanted.layer)
            if wanted.logits:
                scores = token_logprobs(
                    model.logits,
                    hidden,
                    sources,
                    self._tokens[scored],
                    self._temperatures[scored],
                    self._settings.logit_chunk,
                    top=top,
                    entropy_gradient=wanted.entropy_gradient,
                    comparison=comparison,
                )
            else:
                scores = no_scores(len(scored), hidden)
            return scores._replace(outputs=wanted.head(hidden[model.tensor(sources)])) if wanted.head else scores

        return _Result(model.one_pass(compute), current.carry())

    def _wait(self, number: int, result: _Result) -> None:
        self._waiting[number] = result
        self._carries |= dict.fromkeys(result.carry.layout.runs, result.carry)

    def _released(self, current: int) -> Iterator[tuple[Piece, _Result]]:
        """The waiting pieces that nothing after the current one needs, each before those that it continues."""
        while self._waiting:
            piece = self._pack.pieces[next(reversed(self._waiting))]
            if piece.needed_until > current:
                return
            for run in piece.layout.runs:
                del self._carries[run]
            yield piece, self._waiting.popitem()[1]

    def _leaves(self) -> list[Tensor]:
        return [leaf for result in self._waiting.values() for leaf in result.tensors()]

    def _finished(self, piece: Piece, results: Mapping[int, _Result]) -> tuple[list[Row], Scores]:
        """The rows that end in a piece, with their scores from all their pieces, padded with zeros."""
        pack = self._pack
        parts = [pack.scored_of(row) for row in piece.finished_rows]
        numbers = np.unique(np.concatenate([pack.piece_of[part] for part in parts]))
        scores = [results[number].scores for number in numbers]
        starts = np.cumsum([1, *(len(each.logp) for each in scores)])  # the first place is for the padding
        index = np.zeros((len(parts), max(part.stop - part.start for part in parts)), dtype=np.int64)
        for line, part in zip(index, parts, strict=True):
            found = starts[np.searchsorted(numbers, pack.piece_of[part])] + pack.index_in_piece[part]
            line[: len(found)] = found
        places = self._model.tensor(index)
        columns = (torch.cat([torch.zeros_like(column[0][:1]), *column]) for column in zip(*scores, strict=True))
        return [pack.rows[row] for row in piece.finished_rows], Scores(*(column[places] for column in columns))


class _Gradients:
    """Runs backward passes, and keeps each loss's gradients apart until they are asked for."""

    def __init__(self, model: LanguageModel, sums: Sums | None) -> None:
        self._weights: list[Tensor] = [] if sums is None else list(model.trained_with_head.values())
        self._sums: Sums = {} if sums is None else sums

    def names(self) -> list[str]:
        return list(self._sums)

    def take(self, name: str, leaves: Sequence[Tensor]) -> list[Tensor | None]:
        return [self._sums[name].pop(leaf, None) for leaf in leaves]

    def add(self, roots: Mapping[str, Sequence[tuple[Tensor, Tensor | None]]], leaves: Sequence[Tensor]) -> None:
        """For each loss, pass gradients back from these outputs, all of which are of one forward pass."""
        leaves = [*self._weights, *leaves]
        for count, (name, pairs) in enumerate(roots.items(), 1):
            sums = self._sums.setdefault(name, {})
            for leaf in leaves:
                leaf.grad = sums.pop(leaf, None)
            if live := [pair for pair in pairs if pair[0].requires_grad]:
                outputs, gradients = zip(*live, strict=True)
                torch.autograd.backward(outputs, gradients, retain_graph=count < len(roots))
            for leaf in leaves:
                if leaf.grad is not None:
                    sums[leaf] = leaf.grad
                    leaf.grad = None
