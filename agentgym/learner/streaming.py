"""Strictly on-policy overlap: a tree's gradient is found when it finishes, and the step is taken at the end.

A loss divides by counts of the whole step, which are not known until then. So each loss's gradient is summed apart
with every count at 1, and scaled once they are known. If that turns out not to give the step's gradient, as when an
advantage compares different tasks, the work is thrown away and the update is an ordinary one.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agentgym.core.batch import Batch, Totals
from agentgym.core.tree import Tree
from agentgym.learner.gradient import Gradient
from agentgym.learner.rows import Row
from agentgym.learner.tally import Tally
from agentgym.models.local.scoring.walk import Sums

_log = logging.getLogger("agentgym")


class _EarlyPass(NamedTuple):
    batch: Batch
    """Cut off from the model, and with every count at 1."""
    rows: list[Row]


class StreamingGradient(Gradient):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.works = True
        self._forget()

    def _forget(self) -> None:
        self._seen: list[Row] = []
        self._passes: list[_EarlyPass] = []
        self._gradients: Sums = {}
        self._computed_tokens = 0

    def add(self, trees: Sequence[Tree], step: int) -> None:
        """Begin on some of the step's trees, with the advantages that they have by themselves."""
        rows, _ = self.prepare(trees, step)
        self._seen += rows

        def each_loss(group: list[Row], batch: Batch) -> dict[str, Tensor]:
            batch = replace(batch, totals=Totals(1, 1, 1, 1, 1), count=lambda _: 1)
            self._passes.append(_EarlyPass(_cut_from_model(batch), group))
            return {name: term for name, term in self.objective.terms(batch).items() if term.requires_grad}

        computed = self.objective.rows_to_compute(rows)
        self._computed_tokens += self._differentiate(computed, self._batches(rows, step), each_loss, self._gradients)

    def backward(self, rows: Sequence[Row], step: int) -> dict[str, float]:
        metrics = self._finish(rows, step) if self.works else None
        self._forget()
        if metrics is None and self.works:
            self.works = False
            _log.warning("This method needs a whole step at once, so updates no longer overlap. Use staleness=1.")
        return metrics or super().backward(rows, step)

    def _finish(self, rows: Sequence[Row], step: int) -> dict[str, float] | None:
        """Scale the early gradients into the step's, or return None if they are not its parts."""
        if _credit(rows) != _credit(self._seen):
            return None
        batches = self._batches(rows, step)
        tally = Tally(rows, [row for early in self._passes for row in early.rows])
        early_slopes: dict[str, list[Tensor]] = {name: [] for name in self._gradients}
        final_slopes: dict[str, list[Tensor]] = {name: [] for name in self._gradients}
        for early in self._passes:
            final = replace(early.batch, totals=batches.totals, count=batches.count)
            early_terms = self.objective.terms(early.batch)
            final_terms = self.objective.terms(replace(final, report=tally.report))
            tally.add(early.rows, final, final_terms)
            for name in self._gradients:
                early_slopes[name].append(_slope(early_terms[name], early.batch))
                final_slopes[name].append(_slope(final_terms[name], final))
        scales: dict[str, float] = {}
        for name in self._gradients:
            scale = _scale(torch.cat(early_slopes[name]), torch.cat(final_slopes[name]))
            if scale is None:
                return None
            scales[name] = scale
        for name, sums in self._gradients.items():
            for weight, gradient in sums.items():
                gradient *= scales[name]
                weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)
        return tally.metrics(self._ranks, self._computed_tokens)


def _credit(rows: Sequence[Row]) -> Counter[Any]:
    return Counter((id(row.episode.turns), tuple(row.advantages)) for row in rows if row.tokens)


def _cut_from_model(batch: Batch) -> Batch:
    def leaf(tensor: Tensor) -> Tensor:
        return tensor.detach().requires_grad_(tensor.requires_grad)

    teacher = batch.teacher
    if teacher:
        divergence = None if teacher.divergence is None else leaf(teacher.divergence)
        teacher = replace(teacher, student_top_logp=leaf(teacher.student_top_logp), divergence=divergence)
    values = None if batch.values is None else leaf(batch.values)
    head_weight = None if batch.head_weight is None else leaf(batch.head_weight)
    batch = replace(batch, teacher=teacher, values=values, head_weight=head_weight)
    return replace(batch, logp=leaf(batch.logp), entropy=leaf(batch.entropy))


def _slope(term: Tensor, batch: Batch) -> Tensor:
    """A loss's gradient by everything that the model gave it."""
    taught = [batch.teacher.student_top_logp, batch.teacher.divergence] if batch.teacher else []
    given = [batch.logp, batch.entropy, batch.values, batch.head_weight, *taught]
    outputs = [output for output in given if output is not None and output.requires_grad]
    found = torch.autograd.grad(term, outputs, materialize_grads=True) if term.requires_grad else [term.new_zeros(0)]
    return torch.cat([part.flatten() for part in found]).cpu().double()


def _scale(early: Tensor, final: Tensor) -> float | None:
    """The factor between the two, if there is one. A NaN is passed on, to make the gradient one that is skipped."""
    scale = (early @ final / (early @ early).clamp_min(1e-300)).item()
    return None if (final - scale * early).norm() > 1e-5 * final.norm() else scale
