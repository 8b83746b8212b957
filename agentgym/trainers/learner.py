"""Takes an optimiser step on a step's episodes."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from agentgym.agents.language_model import LanguageModel
from agentgym.core.errors import ConfigError
from agentgym.core.tree import Episode
from agentgym.trainers.batch import Batch, Totals
from agentgym.trainers.packing import Pack, micro_batches
from agentgym.trainers.recipe import UpdateSettings
from agentgym.trainers.rows import Kind, Row, episode_row
from agentgym.trainers.scoring import token_logprobs

Loss = Callable[[Batch], Tensor]


class Learner:
    def __init__(
        self,
        model: LanguageModel,
        settings: UpdateSettings,
        policy_loss: Loss,
        auxiliary: Mapping[str, Loss],
        temperature: float,
    ) -> None:
        self._model, self._settings, self._temperature = model, settings, temperature
        self._policy_loss, self._auxiliary = policy_loss, auxiliary
        self._share = settings.packing and model.branches
        losses = [policy_loss, *auxiliary.values()]
        self._observations = any(getattr(loss, "needs_observations", False) for loss in losses)
        self._reference = _snapshot(model) if any(getattr(loss, "needs_reference", False) for loss in losses) else None
        self._parameters = [parameter for parameter in model.module.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(
            self._parameters, settings.learning_rate, weight_decay=settings.weight_decay, fused=True
        )

    def update(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """One step on the episodes that have advantages. A gradient that is not finite changes nothing."""
        metrics = self.backward(episodes)
        norm = torch.nn.utils.clip_grad_norm_(self._parameters, self._settings.max_grad_norm).item()
        stepped = math.isfinite(norm) and metrics["tokens/computed"] > 0
        if stepped:
            self._optimizer.step()
            self._model.version += 1
        self._optimizer.zero_grad()
        metrics |= {"grad_norm": norm, "update_skipped": int(not stepped)}
        return {name: value for name, value in metrics.items() if math.isfinite(value)}

    def backward(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """Add the step's gradient to the parameters, a micro-batch at a time."""
        rows = [
            episode_row(episode, observations=self._observations, mask_truncated=self._settings.mask_truncated)
            for episode in episodes
            if episode.advantages is not None
        ]
        totals = Totals.of(rows)
        sums: dict[str, float] = defaultdict(float, {"loss": 0.0})
        computed, gap = 0, 0.0
        for group in micro_batches(rows, self._settings.micro_batch_tokens, share=self._share):
            pack = Pack.of(group, share=self._share)
            batch = self._batch(group, pack, totals)
            terms = self._terms(batch)
            loss = torch.stack(list(terms.values())).sum()
            loss.backward()
            computed += len(pack.tokens)
            sums["loss"] += loss.item()
            for name, term in terms.items():
                sums[f"loss/{name}"] += term.item()
            logp = batch.logp.detach()
            gap = max(gap, torch.where(batch.mask, logp - batch.old_logp, 0).abs().max().item())
            if totals.action_tokens:
                sums["entropy"] += batch.entropy[batch.mask].sum().item() / totals.action_tokens
            if totals.body_tokens:
                sums["observation_loss"] -= logp[batch.body_mask].sum().item() / totals.body_tokens
        in_rows = sum(len(path) for row in rows for path in row.paths)
        return dict(sums) | {
            "logprob_gap": gap,
            "tokens/in_rows": in_rows,
            "tokens/computed": computed,
            "tokens/saved": 1 - computed / in_rows if in_rows else 0.0,
        }

    def _terms(self, batch: Batch) -> dict[str, Tensor]:
        token_loss = self._policy_loss(batch)
        if getattr(token_loss, "shape", None) != batch.logp.shape:
            raise ConfigError("A policy loss must return a tensor shaped like batch.logp: a value for each token.")
        terms = {"policy": batch.aggregate(token_loss)} | {name: loss(batch) for name, loss in self._auxiliary.items()}
        for name, term in terms.items():
            if getattr(term, "shape", None) != ():
                raise ConfigError(f"auxiliary.{name} must return one number as a tensor, such as batch.aggregate(...).")
        return terms

    def _batch(self, rows: Sequence[Row], pack: Pack, totals: Totals) -> Batch:
        """Run the pack, and gather its results back into a plain row for each episode."""
        targets = [token for row in rows for token in row.tokens]
        temperatures = [self._temperature if kind == Kind.ACTION else 1.0 for row in rows for kind in row.kinds]

        def score(model: LanguageModel) -> tuple[Tensor, Tensor]:
            chunk = self._settings.logit_chunk
            return token_logprobs(model.logits, pack.hidden(model), pack.sources, targets, temperatures, chunk)

        def padded(flat: Tensor) -> Tensor:
            return pad_sequence(list(flat.split([len(row.tokens) for row in rows])), batch_first=True)

        def column(name: str, dtype: torch.dtype) -> Tensor:
            values = [value for row in rows for value in getattr(row, name)]
            return padded(torch.tensor(values, dtype=dtype, device=self._model.device))

        with torch.no_grad():
            ref_logp = padded(score(self._reference)[0]) if self._reference else None
        logp, entropy = score(self._model)
        kinds = column("kinds", torch.long)
        return Batch(
            logp=padded(logp),
            old_logp=column("old_logprobs", logp.dtype),
            advantages=column("advantages", logp.dtype),
            mask=kinds == Kind.ACTION,
            body_mask=kinds == Kind.BODY,
            warning_mask=kinds == Kind.WARNING,
            turns=column("turns", torch.long),
            entropy=padded(entropy.detach()),
            totals=totals,
            aggregation=self._settings.aggregation,
            horizon=self._settings.horizon,
            ref_logp=ref_logp,
        )


def _snapshot(model: LanguageModel) -> LanguageModel:
    """The present weights. Only what training changes is copied, so under LoRA this costs next to nothing."""
    return copy.deepcopy(model, {id(p): p for p in model.module.parameters() if not p.requires_grad})
