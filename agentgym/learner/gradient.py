"""Finds the gradient of an objective on trees, a micro-batch at a time."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from agentgym.chat.chat import Chat
from agentgym.core.batch import Batch, FloatArray, Kind, Teaching
from agentgym.core.parts import seat_groups
from agentgym.core.tree import Tree
from agentgym.learner.batches import Batches, refine_advantages, refine_step
from agentgym.learner.copies import model_of
from agentgym.learner.objective import Objective
from agentgym.learner.ranks import Ranks
from agentgym.learner.rows import Row
from agentgym.learner.settings import UpdateSettings
from agentgym.learner.tally import Tally
from agentgym.learner.teacher import Teacher, TeacherRow
from agentgym.models.local.language_model import LanguageModel
from agentgym.models.local.scoring.logprobs import Scores
from agentgym.models.local.scoring.packing import Pack, assign_to_ranks
from agentgym.models.local.scoring.walk import Scorer, Sums, Wanted
from agentgym.models.local.weights.head import HeadShape
from agentgym.models.token_rows import TokenRow

AnyRow = TypeVar("AnyRow", bound=TokenRow)


class Gradient:
    """If a loss needs a reference or a teacher of its own, they start as copies of the model's present weights."""

    def __init__(
        self,
        model: LanguageModel,
        settings: UpdateSettings,
        objective: Objective,
        temperature: float,
        chat: Chat | None,
        ranks: Ranks,
    ) -> None:
        self.settings = settings
        self.model = model
        self.objective = objective
        self._ranks = ranks
        self._scorer = Scorer(
            temperature,
            settings.micro_batch_tokens,
            settings.logit_chunk,
            share=settings.packing,
            checkpoint_layers=settings.gradient_checkpointing,
        )
        needs_reference = any(needs.reference for needs in (objective.advantage, *objective.needs))
        self.reference = model.snapshot() if needs_reference else None
        self.teacher: Teacher | None = None
        if objective.teacher:
            assert chat is not None
            self.teacher = Teacher(model, chat, objective.teacher)
        if head := objective.head:
            model.add_head(HeadShape(head.outputs, head.hidden_layers, head.form))
        self.second = {
            role: Gradient(model_of(role), settings, losses, temperature, chat, ranks)
            for role, losses in objective.second.items()
        }
        """Those of the second models, which learn from the rows that this one prepares unless they play."""

    def prepare(self, trees: Sequence[Tree], step: int) -> tuple[list[Row], dict[str, float]]:
        """A row for each episode that has advantages, and the metrics of the weights before the step."""
        objective = self.objective
        settings = self.settings
        groups = seat_groups(trees)
        rows = [row for group in groups for row in objective.rows_of(group, mask_truncated=settings.mask_truncated)]
        # The first update finds the trainer's own log-probs by itself. Later ones would be too late.
        needs_own_logprobs = objective.corrections or any(np.isnan(row.old_logprobs).any() for row in rows)
        several_updates = settings.epochs * settings.minibatches > 1
        metrics = {}
        if objective.needs_old_policy or (needs_own_logprobs and several_updates):
            metrics = self._score_old_policy(rows)
        for second in self.second.values():
            if second.objective.head and objective.needs_old_policy:
                second._score_old(rows)
            elif second.reference and any(needs.old_policy for needs in second.objective.needs):
                second._score_log_ratio(rows)
        if objective.advantage.reference:
            assert self.reference is not None
            for row, logp in zip(rows, self._logprobs(self.reference, rows), strict=True):
                row.reference_logprobs = logp
        if self.teacher:
            self._ask_teacher(self.teacher, rows)
        if objective.advantage.refine_step:
            refine_step(rows, objective.advantage.refine_step, self._hidden_states(rows))
        for needs in objective.all_needs:
            if needs.begin:
                needs.begin(self._batches(rows, step).whole)
        return rows, metrics

    def backward(self, rows: Sequence[Row], step: int) -> dict[str, float]:
        """Add one optimiser step's gradient to the weights' `grad`, or under `torch.no_grad` only measure the loss."""
        batches = self._batches(rows, step)
        computed = self.objective.rows_to_compute(rows)
        tally = Tally(rows, computed)

        def total_loss(group: list[Row], batch: Batch) -> dict[str, Tensor]:
            terms = self.objective.terms(replace(batch, report=tally.report))
            tally.add(group, batch, terms)
            return {"total": torch.stack(list(terms.values())).sum()}

        computed_tokens = self._differentiate(computed, batches, total_loss)
        return tally.metrics(self._ranks, computed_tokens)

    def _differentiate(
        self,
        rows: Sequence[Row],
        batches: Batches,
        losses: Callable[[list[Row], Batch], Mapping[str, Tensor]],
        sums: Sums | None = None,
    ) -> int:
        """Find the gradient of this rank's share of the rows, and return how many tokens that share has."""
        pack = self._pack(rows)
        reference_logp = self._score_reference(pack)

        def of_scores(group: list[Row], scores: Scores) -> Mapping[str, Tensor]:
            return losses(group, self._batch(batches, group, scores, reference_logp))

        wanted = replace(self._wanted(), entropy_gradient=any(needs.entropy for needs in self.objective.needs))
        if self.teacher:
            comparison = self.teacher.comparison(self._scorer, pack.rows)
            wanted = replace(wanted, top=self.teacher.needs.top_k, comparison=comparison)
        if torch.is_grad_enabled():
            self._scorer.backward(self.model, pack, wanted, of_scores, sums)
        else:
            for group, scores in self._scorer.scores(self.model, pack, wanted):
                of_scores(group, scores)
        return pack.token_count

    def _wanted(self) -> Wanted:
        needs = self.objective.head
        head = self.model.head
        if not (needs and head):
            return Wanted()
        is_policy = self.objective.policy_loss is not None
        logits = is_policy or any(loss.head is None for loss in self.objective.needs)

        def outputs(hidden: Tensor) -> Tensor:
            hidden = hidden.detach() if needs.detach else hidden
            return hidden if needs.pooled else head(hidden)

        return Wanted(head=outputs, logits=logits)

    def _values(self, rows: Sequence[Row], scores: Scores) -> Tensor | None:
        """The head's outputs. A pooled head is applied only here, since a row's tokens may be in several pieces."""
        needs = self.objective.head
        head = self.model.head
        if not (needs and head):
            return None
        if not needs.pooled:
            return scores.outputs
        sampled = pad_sequence([torch.tensor(row.kinds) == Kind.ACTION for row in rows], batch_first=True)
        sampled = sampled.to(scores.outputs.device)[..., None]
        sums = scores.outputs.where(sampled, 0).sum(1, dtype=head.weight.dtype)
        values: Tensor = head(sums / sampled.sum(1).clamp_min(1))
        return values

    def _share(self, rows: Sequence[AnyRow]) -> list[AnyRow]:
        shares = assign_to_ranks(rows, self._ranks.size, share=self.settings.packing and self.model.branches)
        return shares[self._ranks.rank]

    def _pack(self, rows: Sequence[Row]) -> Pack[Row]:
        return self._scorer.pack(self.model, self._share(rows))

    def _score_reference(self, pack: Pack[Row]) -> dict[Row, Tensor]:
        found: dict[Row, Tensor] = {}
        if self.reference and self.objective.advantage.reference:
            for row in pack.rows:  # they were scored for the advantage
                found[row] = torch.tensor(row.reference_logprobs)
        elif self.reference:
            for group, scores in self._scorer.scores(self.reference, pack):
                found |= {row: logp[: len(row.tokens)] for row, logp in zip(group, scores.logp, strict=True)}
        return found

    def _batches(self, rows: Sequence[Row], step: int) -> Batches:
        return Batches(rows, self.settings, step, self.model.vocabulary)

    def _batch(self, batches: Batches, rows: list[Row], scores: Scores, reference_logp: Mapping[Row, Tensor]) -> Batch:
        """Everything that the losses read of some rows, with their advantages finished."""
        objective = self.objective
        if objective.corrections and not rows[0].weights:
            padded = zip(rows, scores.logp.tolist(), strict=True)
            objective.correct(rows, [np.array(logp[: len(row.tokens)]) for row, logp in padded])
        batch = batches.of(rows, scores.logp, scores.entropy, self._values(rows, scores))
        if objective.head and self.model.head:
            batch = replace(batch, head_weight=self.model.head.last_weight)
        if self.reference:
            padded_reference = pad_sequence([reference_logp[row] for row in rows], batch_first=True)
            batch = replace(batch, ref_logp=padded_reference.to(batch.logp))
        if self.teacher:
            batch = replace(batch, teacher=self._teaching(self.teacher, rows, scores, batch))
        refine = objective.advantage.refine
        return refine_advantages(batch, rows, refine) if refine else batch

    def _teaching(self, teacher: Teacher, rows: list[Row], scores: Scores, batch: Batch) -> Teaching:
        assert batch.teacher is not None
        teaching = replace(batch.teacher, student_top_logp=scores.top_logp)
        if teacher.needs.divergence:
            teaching = replace(teaching, divergence=scores.divergence)
        if teacher.needs.top_k:
            logp, top_logp = teacher.score_likeliest(self._scorer, rows, scores)
            teaching = replace(teaching, logp=logp, top_logp=top_logp)
        return teaching

    def _ask_teacher(self, teacher: Teacher, rows: Sequence[Row]) -> None:
        """Mark what the teacher scores, and fill in its log-probs unless a later pass of its own takes their place."""
        taught: dict[TeacherRow, int] = {}
        logprobs = [np.full(len(row.tokens), np.nan) for row in rows]
        for index, row in enumerate(rows):
            row.teacher_logprobs = logprobs[index]
            if seen := teacher.row_for(row):
                row.teacher = seen
                logprobs[index][seen.columns] = 0.0
                taught[seen] = index
        if teacher.needs.top_k or teacher.needs.divergence:
            return
        own = self._share(list(taught))
        scored = zip(own, teacher.logprobs(self._scorer, own), strict=True)
        for share in self._ranks.gather([(taught[seen], seen.columns, logp) for seen, logp in scored]):
            for index, columns, logp in share:
                logprobs[index][columns] = logp

    @torch.no_grad()
    def _score(self, model: LanguageModel, rows: Sequence[Row], wanted: Wanted, pools: bool = False) -> list[Scores]:
        """Each row's scores, on the host of every rank. With `pools`, its outputs are one line of the pooled head's."""
        indices = {row: index for index, row in enumerate(rows)}
        scored: dict[int, Scores] = {}
        for group, scores in self._scorer.scores(model, self._pack(rows), wanted):
            if pools and (values := self._values(group, scores)) is not None:
                scores = scores._replace(outputs=values[:, None])
            on_host = [column.cpu() for column in scores]
            for line, row in enumerate(group):
                scored[indices[row]] = Scores(*(column[line, : len(row.tokens)].clone() for column in on_host))
        for share in self._ranks.gather(scored):
            scored |= share
        nothing = Scores(*[torch.zeros(0)] * len(Scores._fields))
        return [scored.get(index, nothing) for index in range(len(rows))]

    def _score_old(self, rows: Sequence[Row]) -> list[Scores]:
        """Each row's scores under the weights as they are before the step. A head's are kept."""
        head = self.objective.head
        found = self._score(self.model, rows, self._wanted(), pools=bool(head and head.pooled))
        if head:
            for row, scores in zip(rows, found, strict=True):
                values = scores.outputs.double().numpy().reshape(-1, head.outputs)
                row.old_values = values.sum(0) if head.pooled else values  # a row with no token has no line
        return found

    def _logprobs(self, model: LanguageModel, rows: Sequence[Row]) -> list[FloatArray]:
        return [scores.logp.double().numpy() for scores in self._score(model, rows, Wanted())]

    def _score_log_ratio(self, rows: Sequence[Row]) -> None:
        assert self.reference is not None
        present = self._logprobs(self.model, rows)
        at_start = self._logprobs(self.reference, rows)
        for row, logp, reference_logp in zip(rows, present, at_start, strict=True):
            row.second_log_ratio = logp - reference_logp

    def _hidden_states(self, rows: Sequence[Row]) -> Callable[[Row, int], FloatArray]:
        """Finds hidden states when they are asked for. It holds one group's at a time, since a step's may not fit."""

        @functools.lru_cache(maxsize=1)
        def of_group(group_id: int, layer: int) -> dict[Row, Scores]:
            group = [row for row in rows if id(row.group) == group_id]
            wanted = Wanted(head=torch.nn.Identity(), logits=False, layer=layer)
            return dict(zip(group, self._score(self.model, group, wanted), strict=True))

        def of_row(row: Row, layer: int) -> FloatArray:
            states: FloatArray = of_group(id(row.group), layer)[row].outputs.double().numpy()
            return states[np.equal(row.kinds, Kind.ACTION)]

        return of_row

    def _score_old_policy(self, rows: Sequence[Row]) -> dict[str, float]:
        """Score every row under the weights as they are before the step, and apply the corrections."""
        old = self._score_old(rows)
        for row, scores in zip(rows, old, strict=True):
            row.own_logprobs = scores.logp.double().numpy()
            row.old_entropy = scores.entropy.tolist()
        self.objective.correct(rows, [row.own_logprobs for row in rows])

        metrics = {"logprob_gap": max((row.gap for row in rows), default=0.0)}
        if self.objective.corrections:
            kinds = np.array([kind for row in rows for kind in row.kinds])
            was_sampled = kinds <= Kind.ACTION  # a dropped token has become padding
            weights = np.array([weight for row in rows for weight in row.weights])[was_sampled]
            metrics["corrections/dropped"] = float((weights == 0).sum() / max(len(weights), 1))
        return metrics
