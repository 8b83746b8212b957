"""Takes a training step's optimiser steps."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch

from agentgym.agents.chat import Chat
from agentgym.agents.language_model import LanguageModel
from agentgym.core.seeds import derive_seed
from agentgym.core.tree import Tree
from agentgym.trainers.batch import Batch, Batches, Totals
from agentgym.trainers.objective import Objective
from agentgym.trainers.packing import Pack
from agentgym.trainers.recipe import UpdateSettings
from agentgym.trainers.rows import Kind, Row, episode_row
from agentgym.trainers.scoring import Scorer
from agentgym.trainers.teacher import Teacher


class Learner:
    def __init__(
        self,
        model: LanguageModel,
        settings: UpdateSettings,
        objective: Objective,
        temperature: float,
        chat: Chat | None = None,
    ) -> None:
        self._model, self._settings, self._objective = model, settings, objective
        self._scorer = Scorer(settings, temperature, settings.packing and model.branches)
        self._reference = model.snapshot() if objective.having("needs_reference") else None
        self._teacher = None
        for loss in objective.having("teacher_note"):
            assert chat is not None
            self._teacher = Teacher(model, chat, loss)
        self._parameters = [parameter for parameter in model.module.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(
            self._parameters, settings.learning_rate, weight_decay=settings.weight_decay, fused=True
        )

    def update(self, trees: Sequence[Tree], step: int = 1) -> dict[str, float]:
        """Train on the episodes that have advantages. A gradient that is not finite changes nothing."""
        rows, before = self._prepare(trees, step)
        version, passes = self._model.version, []
        for part in self._minibatches(rows, step):
            metrics = self._backward(part, step)
            norm = torch.nn.utils.clip_grad_norm_(self._parameters, self._settings.max_grad_norm).item()
            if math.isfinite(norm) and metrics["tokens/computed"]:
                self._optimizer.step()
                self._model.version += 1
            self._optimizer.zero_grad()
            passes.append(metrics | {"grad_norm": norm})
        if (updates := self._model.version - version) and self._teacher:
            self._teacher.follow()
        metrics = _summary(passes) | before | {"updates": updates, "update_skipped": int(not updates)}
        return {name: value for name, value in metrics.items() if math.isfinite(value)}

    def backward(self, trees: Sequence[Tree], step: int = 1) -> dict[str, float]:
        """Add the gradient of all the episodes to the parameters, and take no step."""
        rows, before = self._prepare(trees, step)
        return _summary([self._backward(rows, step)]) | before

    def _prepare(self, trees: Sequence[Tree], step: int) -> tuple[list[Row], dict[str, float]]:
        objective, settings = self._objective, self._settings
        options = {
            "observations": bool(objective.having("needs_observations")),
            "template": bool(objective.having("needs_template_tokens")),
            "mask_truncated": settings.mask_truncated,
        }
        groups = [tree.scored for tree in trees]
        rows = [episode_row(e, group, **options) for group in groups for e in group if e.advantages is not None]
        # The first update finds the old log-probs of a rewritten context by itself. Later ones would be too late.
        unscored = settings.epochs * settings.minibatches > 1 and any(np.isnan(r.old_logprobs).any() for r in rows)
        metrics = (
            self._look_first(rows) if unscored or objective.corrections or objective.having("needs_old_policy") else {}
        )
        for row in rows:
            row.teacher = self._teacher.row_for(row) if self._teacher else None
        for loss in objective.having("begin"):
            loss.begin(Batches(rows, settings, step, self._model.vocabulary).whole)
        return rows, metrics

    @torch.no_grad()
    def _look_first(self, rows: Sequence[Row]) -> dict[str, float]:
        """Score every row under the weights as they are before the step."""
        own, gap = {row: np.zeros(0) for row in rows}, 0.0
        for group, pack in self._scorer.packs(rows):
            scores = self._scorer(self._model, group, pack)
            for row, logp, entropy in zip(group, scores.logp.tolist(), scores.entropy.tolist(), strict=True):
                own[row], row.old_entropy = np.array(logp[: len(row.tokens)]), entropy[: len(row.tokens)]
                gaps = np.nan_to_num(own[row] - row.old_logprobs)[np.array(row.kinds) == Kind.ACTION]
                gap = max(gap, float(np.abs(gaps).max(initial=0)))
        self._objective.correct(rows, list(own.values()))
        if not self._objective.corrections:
            return {"logprob_gap": gap}
        kinds = np.array([kind for row in rows for kind in row.kinds])
        weights = np.array([weight for row in rows for weight in row.weights])[kinds <= Kind.ACTION]
        return {"logprob_gap": gap, "corrections/dropped": float((weights == 0).sum() / max(len(weights), 1))}

    def _minibatches(self, rows: list[Row], step: int) -> Iterator[list[Row]]:
        """A task's episodes stay side by side, so that a minibatch still shares their tokens."""
        count = min(self._settings.minibatches, max(len(rows), 1))
        tasks = {id(row.group): place for place, row in enumerate(rows)}
        for epoch in range(self._settings.epochs):
            if count > 1:
                rows = sorted(rows, key=lambda row: derive_seed(step, epoch, tasks[id(row.group)]))
            for part in range(count):
                yield rows[part * len(rows) // count : (part + 1) * len(rows) // count]

    def _backward(self, rows: Sequence[Row], step: int) -> dict[str, float]:
        """Add one optimiser step's gradient to the parameters, a micro-batch at a time."""
        batches = Batches(rows, self._settings, step, self._model.vocabulary)
        totals = Totals.of(needed := self._objective.needed(rows))
        sums: dict[str, float] = defaultdict(float, {"loss": 0.0, "logprob_gap": 0.0, "tokens/computed": 0})
        for group, pack in self._scorer.packs(needed):
            batch = self._batch(batches, group, pack)
            terms = self._objective.terms(batch, group)
            loss = torch.stack(list(terms.values())).sum()
            loss.backward()
            sums["tokens/computed"] += len(pack.tokens)
            sums["loss"] += loss.item()
            for name, term in terms.items():
                sums[f"loss/{name}"] += term.item()
            sums["logprob_gap"] = max(sums["logprob_gap"], batch.log_ratio.abs().max().item())
            if totals.action_tokens:
                sums["entropy"] += batch.entropy[batch.mask].sum().item() / totals.action_tokens
            if totals.body_tokens:
                sums["observation_loss"] -= batch.logp[batch.body_mask].sum().item() / totals.body_tokens
        return dict(sums) | {"tokens/in_rows": sum(len(path) for row in rows for path in row.paths)}

    def _batch(self, batches: Batches, rows: list[Row], pack: Pack) -> Batch:
        with torch.no_grad():
            ref_logp = self._scorer(self._reference, rows, pack).logp if self._reference else None
        top, entropy = self._teacher.top_k if self._teacher else 0, bool(self._objective.having("needs_entropy"))
        scores = self._scorer(self._model, rows, pack, top=top, entropy=entropy)
        teacher = self._teacher.teach(self._scorer, rows, scores) if self._teacher else None
        return replace(batches.of(rows, scores.logp, scores.entropy), ref_logp=ref_logp, teacher=teacher)


def _summary(passes: Sequence[dict[str, float]]) -> dict[str, float]:
    """Tokens add up over a step's updates, the gap is that of the first, and the rest are means."""
    names = dict.fromkeys(name for metrics in passes for name in metrics)
    computed, in_rows = (sum(metrics[f"tokens/{name}"] for metrics in passes) for name in ("computed", "in_rows"))
    return {name: fmean(metrics[name] for metrics in passes if name in metrics) for name in names} | {
        "logprob_gap": passes[0]["logprob_gap"],
        "tokens/in_rows": in_rows,
        "tokens/computed": computed,
        "tokens/saved": 1 - computed / in_rows if in_rows else 0.0,
    }
