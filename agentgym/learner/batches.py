"""Makes the batches that losses are written on, from rows and what the model made of them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agentgym.base.errors import ConfigError
from agentgym.core.batch import Batch, Estimate, FloatArray, Kind, Pair, Teaching, Tokens, Totals
from agentgym.learner.rows import Row
from agentgym.learner.settings import UpdateSettings
from agentgym.models.local.masks import to_device

Selection = Callable[[Batch], Tensor]


class Batches:
    """The rows of one optimiser step, of which it makes batches that all know the whole."""

    def __init__(self, rows: Sequence[Row], settings: UpdateSettings, step: int, vocabulary: int) -> None:
        self.totals = Totals.of(rows)
        self._rows = rows
        self._settings = settings
        self._step = step
        self._vocabulary = vocabulary
        self._counts: dict[Selection, int] = {}

    @functools.cached_property
    def whole(self) -> Batch:
        """Every row, on the CPU, with no forward pass behind it: `logp` and `entropy` are 0."""
        longest = max((len(row.kinds) for row in self._rows), default=0)
        zeros = torch.zeros(len(self._rows), longest, dtype=torch.float64)
        return self.of(self._rows, zeros, zeros)

    def of(self, rows: Sequence[Row], logp: Tensor, entropy: Tensor, values: Tensor | None = None) -> Batch:
        def column(name: str, dtype: torch.dtype = logp.dtype, padding: float = 0, axes: Sequence[int] = ()) -> Tensor:
            table = np.full((*logp.shape, *axes), padding, dtype=np.float64)
            for line, row in zip(table, rows, strict=True):
                entries = getattr(row, name)
                line[: len(entries)] = entries
            return to_device(table, logp.device, dtype)

        kinds = column("kinds", torch.long)
        old_logp = column("old_logprobs")
        first = rows[0] if rows else None
        old_values = returns = teacher = None
        if first and first.old_values is not None and first.old_values.ndim == 1:
            old_values = to_device(np.array([row.old_values for row in rows]), logp.device, logp.dtype)
        elif first and first.old_values is not None:
            old_values = column("old_values", axes=first.old_values.shape[1:])
        if first and first.returns is not None:
            returns = column("returns")
        if first and first.teacher_logprobs is not None:
            teacher = _teaching(column("teacher_logprobs", padding=np.nan))
        return Batch(
            logp=logp,
            old_logp=torch.where(old_logp.isnan(), logp.detach(), old_logp),
            advantages=column("advantages"),
            mask=kinds == Kind.ACTION,
            body_mask=kinds == Kind.BODY,
            warning_mask=kinds == Kind.WARNING,
            template_mask=kinds == Kind.TEMPLATE,
            rewrite_mask=kinds == Kind.REWRITE,
            turns=column("turns", torch.long),
            entropy=entropy,
            old_entropy=column("old_entropy"),
            weights=column("weights", padding=1),
            taught=to_device([row.teacher is not None for row in rows], logp.device, torch.bool),
            episodes=[row.episode for row in rows],
            totals=self.totals,
            count=self.count,
            step=self._step,
            vocabulary=self._vocabulary,
            aggregation=self._settings.aggregation,
            horizon=self._settings.horizon,
            teacher=teacher,
            values=values,
            old_values=old_values,
            returns=returns,
            groups=_groups(rows),
            pairs=_pairs(rows),
        )

    def count(self, select: Selection) -> int:
        if select not in self._counts:
            self._counts[select] = int(select(self.whole).sum())
        return self._counts[select]


def _teaching(logp: Tensor) -> Teaching:
    no_top = logp.new_zeros((*logp.shape, 0))
    return Teaching(logp.nan_to_num(0.0), no_top, no_top, mask=~logp.isnan())


def _groups(rows: Sequence[Row]) -> list[list[int]]:
    groups: dict[int, list[int]] = {}
    for line, row in enumerate(rows):
        groups.setdefault(id(row.group), []).append(line)
    return list(groups.values())


def _pairs(rows: Sequence[Row]) -> list[Pair]:
    """The pairs with both sides among these rows, by their lines."""
    lines = {row: line for line, row in enumerate(rows)}
    return [
        replace(pair, chosen=lines[row], rejected=lines[other])
        for row in rows
        for other, pair in row.wins
        if other in lines
    ]


def _tokens(row: Row, logp: FloatArray, entropy: FloatArray) -> Tokens:
    """A row's sampled tokens, given the model's scores of all its tokens."""
    sampled = np.flatnonzero(np.equal(row.kinds, Kind.ACTION))

    def of_sampled(values: Any) -> Any:
        return None if values is None or not len(values) else np.asarray(values)[sampled]

    old_logp = np.array(row.old_logprobs)[sampled]
    is_pooled = row.old_values is not None and row.old_values.ndim == 1
    return Tokens(
        np.array(row.advantages, dtype=np.float64)[sampled],
        logp[sampled],
        entropy[sampled],
        row.episode,
        row.group,
        old_logp=np.where(np.isnan(old_logp), logp[sampled], old_logp),
        turns=of_sampled(row.turns),
        positions=of_sampled([position + 1 for _, position in row.places]),
        teacher_logp=of_sampled(row.teacher_logprobs),
        values=row.old_values if is_pooled else of_sampled(row.old_values),
        ref_logp=of_sampled(row.reference_logprobs),
        second_log_ratio=of_sampled(row.second_log_ratio),
    )


def refine_advantages(batch: Batch, rows: Sequence[Row], refine: Callable[[Tokens], FloatArray]) -> Batch:
    """The batch with its final advantages, after a second stage that reads the forward pass."""
    stacked = torch.stack([batch.advantages, batch.logp, batch.entropy])
    advantages, logp, entropy = stacked.detach().cpu().double().numpy()
    for index, (row, mask) in enumerate(zip(rows, batch.mask.cpu().numpy(), strict=True)):
        if not mask.any():
            continue
        tokens = replace(_tokens(row, logp[index], entropy[index]), advantages=advantages[index, mask])
        refined = refine(tokens)
        if np.shape(refined) != tokens.logp.shape:
            raise ConfigError("An advantage's refine(tokens) must return a number for each of the tokens.")
        advantages[index, mask] = refined
    return replace(batch, advantages=batch.advantages.new_tensor(advantages))


def refine_step(
    rows: Sequence[Row],
    refine: Callable[[Sequence[Tokens]], Sequence[Estimate]],
    hidden_states: Callable[[Row, int], FloatArray] | None = None,
) -> None:
    """Give the rows their final advantages and any returns, after a second stage that sees them all.

    Args:
        hidden_states: Finds those of a row's sampled tokens, after a layer.
    """

    def tokens_of(row: Row) -> Tokens:
        tokens = _tokens(row, row.own_logprobs, np.array(row.old_entropy))
        return replace(tokens, hidden=functools.partial(hidden_states, row)) if hidden_states else tokens

    asked = [row for row in rows if Kind.ACTION in row.kinds]
    estimates = refine([tokens_of(row) for row in asked]) if asked else []
    if len(estimates) != len(asked) or not all(isinstance(estimate, Estimate) for estimate in estimates):
        raise ConfigError("An advantage's refine_step(episodes) must return an Estimate for each of the episodes.")
    if not asked or any(estimate.returns is not None for estimate in estimates):
        for row in rows:
            row.returns = np.zeros(len(row.kinds))
    for row, estimate in zip(asked, estimates, strict=True):
        row.advantages = _spread(row, estimate.advantages).tolist()
        if estimate.returns is not None:
            row.returns = _spread(row, estimate.returns)


def _spread(row: Row, values: FloatArray) -> FloatArray:
    """Values for a row's sampled tokens, as values for all its tokens."""
    is_sampled = np.equal(row.kinds, Kind.ACTION)
    if np.shape(values) != (is_sampled.sum(),):
        raise ConfigError("An Estimate must have a number for each of its episode's tokens.")
    spread = np.zeros(len(is_sampled))
    spread[is_sampled] = values
    return spread
