"""What a recipe minimises, and what the learner must compute for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from agentgym.agents.roles.role import Role
from agentgym.base.errors import ConfigError
from agentgym.core.batch import Batch, FloatArray, Kind, Pair
from agentgym.core.tree import Tree
from agentgym.learner.rows import Row, episode_row
from agentgym.seams import AuxiliaryLoss, Correction, HeadNeeds, Needs, Plugin, PolicyLoss, TeacherNeeds


@dataclass(frozen=True)
class Objective:
    """The losses of one model."""

    policy_loss: Plugin[PolicyLoss] | None
    """None for a second model that does not play."""
    auxiliary: Mapping[str, Plugin[AuxiliaryLoss]] = field(default_factory=dict)
    corrections: Sequence[Plugin[Correction]] = ()
    advantage: Needs = field(default_factory=Needs)
    """The advantage's needs. The learner runs its second stages before it hands a batch to the losses."""
    second: "Mapping[Role, Objective]" = field(default_factory=dict)
    """The losses of each second model that is trained."""
    player: str | None = None
    """The role of a second policy, which learns from its own episodes. Other models learn from the policy's."""

    @property
    def needs(self) -> list[Needs]:
        """The needs of each loss."""
        return [loss.needs for loss in (self.policy_loss, *self.auxiliary.values()) if loss]

    @property
    def all_needs(self) -> list[Needs]:
        """The same, with those of the second models' losses."""
        return [*self.needs, *(needs for objective in self.second.values() for needs in objective.needs)]

    @property
    def teacher(self) -> TeacherNeeds | None:
        return next((needs.teacher for needs in (self.advantage, *self.needs) if needs.teacher), None)

    @property
    def head(self) -> HeadNeeds | None:
        return next((needs.head for needs in self.needs if needs.head), None)

    @property
    def trains_policy(self) -> bool:
        """The policy rests if only second models have something to learn."""
        return not self.second or any(needs.teaches for needs in self.needs)

    @property
    def needs_old_policy(self) -> bool:
        """Whether the whole step must be scored before even a single update."""
        corrects_across_episodes = not all(correction.needs.by_episode for correction in self.corrections)
        refines_step = self.advantage.refine_step is not None
        return corrects_across_episodes or refines_step or any(needs.old_policy for needs in self.all_needs)

    def rows_of(self, tree: Tree, *, mask_truncated: bool) -> list[Row]:
        """A row for each episode that has advantages, with all that any loss needs of it."""
        all_needs = self.all_needs
        observations = any(needs.observations for needs in all_needs)
        template = any(needs.template_tokens for needs in all_needs)
        rewrites = any(needs.rewrites for needs in all_needs)
        group = tuple(episode for episode in tree.scored if episode.set_aside != "unused")
        rows = [
            episode_row(
                episode,
                group,
                observations=observations,
                template=template,
                rewrites=rewrites,
                mask_truncated=mask_truncated,
            )
            for episode in group
            if episode.advantages is not None and episode.player == self.player
        ]
        if any(needs.whole_groups or needs.pairs for needs in all_needs):
            for row in rows:
                row.bundle = tree
        for needs in all_needs:
            if needs.pairs and rows:
                _mark_pairs(rows, needs.pairs([row.episode for row in rows]))
        return rows

    def rows_to_compute(self, rows: Sequence[Row]) -> Sequence[Row]:
        """The rows that can add to the loss. One stays if none can, so that the optimiser still takes its step."""
        others = [needs for needs in self.needs if not needs.pairs]
        can_skip = all(needs.zero_at_zero_advantage and not needs.whole_groups for needs in others)
        if self.advantage.refine or not can_skip:
            return rows
        has_pairs = len(others) < len(self.needs)
        needed = [row for row in rows if (has_pairs and row.is_paired) or (others and any(row.advantages))]
        return needed or [row for row in rows if row.tokens][:1]

    def terms(self, batch: Batch) -> dict[str, Tensor]:
        """Each loss's share from one micro-batch."""
        terms = {"policy": _policy_term(self.policy_loss, batch)} if self.policy_loss else {}
        for label, loss in self.auxiliary.items():
            term = terms[label] = loss.call(batch)
            if not isinstance(term, Tensor) or term.shape != ():
                raise ConfigError(
                    f"auxiliary.{label} must return one number as a tensor, such as batch.aggregate(...)."
                )
        return terms

    def correct(self, rows: Sequence[Row], own: Sequence[FloatArray]) -> None:
        """Fill in the rows' old log-probs and weights, given the trainer's `own` log-probs from before the update.

        Those become the old log-probs where the sampler gave none, and everywhere if there is a correction.
        """
        sampled = [np.flatnonzero(np.array(row.kinds) == Kind.ACTION) for row in rows]
        gaps = []
        for row, logp, places in zip(rows, own, sampled, strict=True):
            old = np.where(np.isnan(row.old_logprobs), logp, row.old_logprobs)
            gap = (logp - old)[places]
            gaps.append(gap)
            row.gap = float(np.abs(gap).max(initial=0))
            row.old_logprobs = (logp if self.corrections else old).tolist()
            row.weights = [1.0] * len(logp)
        for correction in self.corrections:
            results = [np.asarray(result) for result in correction.call(gaps)]
            if [result.shape for result in results] != [gap.shape for gap in gaps]:
                raise ConfigError("A correction must return, for each episode, a value for each gap that it was given.")
            for row, places, result in zip(rows, sampled, results, strict=True):
                for place, value in zip(places, result.tolist(), strict=True):
                    if value is False:
                        row.kinds[place] = Kind.PADDING
                    row.weights[place] *= value


def _policy_term(loss: Plugin[PolicyLoss], batch: Batch) -> Tensor:
    token_loss = loss.call(batch)
    if not isinstance(token_loss, Tensor) or token_loss.shape != batch.logp.shape:
        raise ConfigError("A policy loss must return a tensor shaped like batch.logp: a value for each token.")
    return batch.aggregate(token_loss if loss.needs.applies_weights else token_loss * batch.weights)


def _mark_pairs(rows: Sequence[Row], pairs: Sequence[Pair]) -> None:
    """A pair is passed over if either side has no token to compare."""
    for pair in pairs:
        if not (isinstance(pair, Pair) and {pair.chosen, pair.rejected} <= set(range(len(rows)))):
            raise ConfigError(f"pairs() must return Pairs of indices into its {len(rows)} episodes, not {pair!r:.80}.")
        chosen = rows[pair.chosen]
        rejected = rows[pair.rejected]
        if chosen.samples(pair.turn) and rejected.samples(pair.turn):
            chosen.wins.append((rejected, pair))
            chosen.is_paired = rejected.is_paired = True
