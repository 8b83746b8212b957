"""What a loss is written on: plain rows, one for each episode, whatever the packing.

Only tensors' own methods are used here, so that naming these types does not import torch.
"""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from agentgym.base.errors import ConfigError
from agentgym.core.tree import Episode

if TYPE_CHECKING:
    from torch import Tensor

FloatArray: TypeAlias = NDArray[np.float64]
"""A NumPy array of float64."""
Aggregation: TypeAlias = Literal[
    "token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"
]


class Kind(enum.IntEnum):
    """What a scored token is."""

    PADDING = 0
    ACTION = 1
    BODY = 2
    WARNING = 3
    TEMPLATE = 4
    REWRITE = 5


@dataclass(frozen=True)
class Pair:
    """Two episodes of a group, of which the first is the better."""

    chosen: int
    """The index of the better episode."""
    rejected: int
    """The index of the worse episode."""
    turn: int | None = None
    """If it is set, only this turn of each is compared."""
    margin: float = 0.0
    """How much better the first should be, for a loss that has a margin."""


class _Counted(Protocol):
    kinds: list[int]

    @property
    def wins(self) -> Sequence[object]:
        """The pairs in which it is the better side."""


@dataclass(frozen=True)
class Totals:
    """Counts over the whole optimiser step. Dividing by these makes a loss the same however the step is split."""

    episodes: int
    """All the episodes that are trained on."""
    episodes_with_actions: int
    """Those that have a sampled token."""
    action_tokens: int
    """The sampled tokens."""
    body_tokens: int
    """The scored tokens in the bodies of observations."""
    pairs: int = 0
    """The pairs, if a loss needs `pairs`."""

    @classmethod
    def of(cls, rows: Sequence[_Counted]) -> "Totals":
        actions = [row.kinds.count(Kind.ACTION) for row in rows]
        return cls(
            episodes=len(rows),
            episodes_with_actions=sum(count > 0 for count in actions),
            action_tokens=sum(actions),
            body_tokens=sum(row.kinds.count(Kind.BODY) for row in rows),
            pairs=sum(len(row.wins) for row in rows),
        )


@dataclass(frozen=True)
class Teaching:
    """A teacher's view of a batch's tokens. It is all zeros for an episode that has no teacher."""

    logp: "Tensor"
    """The teacher's log-prob of each token."""
    top_logp: "Tensor"
    """The teacher's log-probs of the policy's likeliest tokens, along a third axis."""
    student_top_logp: "Tensor"
    """The policy's own log-probs of those tokens, with a gradient."""
    mask: "Tensor | None" = None
    """True on the tokens that the teacher scored."""
    divergence: "Tensor | None" = None
    """What `TeacherNeeds.divergence` made of the two whole distributions at each token, with a gradient."""


def _no_hidden_states(layer: int) -> FloatArray:
    raise ConfigError("Hidden states are given only to an advantage's refine_step. Use that in place of refine.")


@dataclass(frozen=True)
class Tokens:
    """One episode's sampled tokens, as an advantage's second stage sees them. Arrays have an entry for each."""

    advantages: FloatArray
    """The advantages from the first stage."""
    logp: FloatArray
    """The log-probs under the present weights."""
    entropy: FloatArray
    """The entropy of the distribution at each token, under the present weights."""
    episode: Episode
    """The episode that they belong to."""
    group: Sequence[Episode]
    """The episodes of its task that have no error, itself included."""
    old_logp: FloatArray | None = None
    """The log-probs that the ratio of the policy loss is taken against."""
    turns: NDArray[np.int64] | None = None
    """The turn that each token belongs to, counted from 0."""
    positions: NDArray[np.int64] | None = None
    """How many tokens come before each in its context."""
    teacher_logp: FloatArray | None = None
    """The teacher's log-probs, if the advantage needs a `teacher`. They are NaN on tokens that it did not score."""
    values: FloatArray | None = None
    """In `refine_step`, the outputs [tokens, outputs] of a loss's head, for the state before each token. Those of a
    pooled head are [outputs]."""
    ref_logp: FloatArray | None = None
    """The log-probs under the weights that the stage started from, if the advantage needs `reference`."""
    second_log_ratio: FloatArray | None = None
    """A second model's log-probs before this step's updates, minus those that it gave at the start of the stage. They
    are there if the loss that `trains` it needs `reference` and `old_policy`, and has no head."""
    hidden: Callable[[int], FloatArray] = _no_hidden_states
    """In `refine_step`, `hidden(layer)` is the policy's hidden state [tokens, width] before each token. The layer -1 is
    the last. It costs a forward pass over the group, so finish with one group before asking about the next."""


@dataclass(frozen=True)
class Estimate:
    """What an advantage's `refine_step` makes of one episode. Each array has an entry for each sampled token."""

    advantages: FloatArray
    """The final advantages."""
    returns: FloatArray | None = None
    """What a critic should have predicted. Losses find it in `batch.returns`."""


def _ignore(name: str, share: "Tensor") -> None:
    pass


@dataclass(frozen=True)
class Batch:
    """One micro-batch. Unless it says otherwise, a tensor is [episodes, scored tokens], padded on the right.

    A batch is only a part of an optimiser step, so a loss must never divide by the batch's own size. `aggregate`,
    `totals` and `count` all count the whole step.
    """

    logp: "Tensor"
    """The log-probs under the present weights, with a gradient. Sampled tokens are scored at the sampling
    temperature, and all others at 1."""
    old_logp: "Tensor"
    """The sampler's log-probs. With a correction, they are the trainer's from before the step."""
    advantages: "Tensor"
    """The final advantage of each sampled token."""
    mask: "Tensor"
    """True on the tokens that the policy sampled."""
    body_mask: "Tensor"
    """True on the tokens that the environment produced, if a loss needs `observations`."""
    warning_mask: "Tensor"
    """True on the harness's notes in an observation, if a loss needs `observations`."""
    template_mask: "Tensor"
    """True on what the chat template puts round an observation, if a loss needs `template_tokens`."""
    turns: "Tensor"
    """The turn that each token belongs to, counted from 0."""
    entropy: "Tensor"
    """The entropy of the distribution at each token. It has a gradient if a loss needs `entropy`."""
    old_entropy: "Tensor"
    """The entropy before this training step's first update, if a loss needs `old_policy`."""
    weights: "Tensor"
    """The corrections' factor on the policy loss."""
    taught: "Tensor"
    """For each episode, whether it has a teacher."""
    episodes: Sequence[Episode]
    """The episode of each row."""
    totals: Totals
    """Counts over the whole optimiser step."""
    count: Callable[[Callable[["Batch"], "Tensor"]], int]
    """`count(select)` is how many tokens of the whole optimiser step the function `select(batch)` marks. That
    function may read only masks."""
    step: int
    """The training step, counted from 1."""
    vocabulary: int
    """The size of the model's vocabulary."""
    aggregation: Aggregation
    """How `aggregate` reduces a loss."""
    horizon: int | None
    """The divisor of the aggregation "seq-mean-token-sum-norm"."""
    ref_logp: "Tensor | None" = None
    """The log-probs under the weights that reinforcement learning started from, if a loss needs `reference`."""
    teacher: Teaching | None = None
    """The teacher's log-probs, if a loss needs a `teacher`."""
    values: "Tensor | None" = None
    """If a loss needs a `head`, its outputs for the state before each token, along a third axis and with a gradient.
    Those of a pooled head are [episodes, outputs]."""
    old_values: "Tensor | None" = None
    """The same before this training step's first update, if the loss also needs `old_policy`."""
    returns: "Tensor | None" = None
    """The targets for `values`, if the advantage gives any."""
    groups: Sequence[Sequence[int]] = ()
    """The rows of each task. They are all of its trained episodes if a loss needs `whole_groups`."""
    pairs: Sequence[Pair] = ()
    """The pairs of rows, if a loss needs `pairs`."""
    report: "Callable[[str, Tensor], None]" = _ignore
    """`report(name, share)` adds this batch's share to a metric of the step, such as an accuracy."""
    rewrite_mask: "Tensor | None" = None
    """True on the tokens of the episodes' `rewrites`, if a loss needs them. They count as turn 0."""
    head_weight: "Tensor | None" = None
    """If a loss needs a `head`, the weight [outputs, width] of its last layer, with a gradient."""

    @property
    def log_ratio(self) -> "Tensor":
        """The present log-prob minus the old one on sampled tokens, and 0 elsewhere."""
        return (self.logp - self.old_logp).where(self.mask, 0)

    @property
    def ratio(self) -> "Tensor":
        """The present probability over the old one, kept between exp(-20) and exp(20)."""
        return self.log_ratio.clamp(-20, 20).exp()

    def pair_sums(self, values: "Tensor") -> tuple["Tensor", "Tensor"]:
        """For each pair, the sum of `values` over the compared tokens of the better side, and of the worse."""
        turns = self.turns.new_tensor([-1 if pair.turn is None else pair.turn for pair in self.pairs])[:, None]

        def sums(rows: list[int]) -> "Tensor":
            compared = self.mask[rows] & ((turns < 0) | (self.turns[rows] == turns))
            return values[rows].where(compared, 0).sum(-1)

        return sums([pair.chosen for pair in self.pairs]), sums([pair.rejected for pair in self.pairs])

    def aggregate(self, token_loss: "Tensor") -> "Tensor":
        """This micro-batch's share of the step's loss over sampled tokens. It is 0 if there are none."""
        sums = token_loss.where(self.mask, 0).sum(-1)
        episodes = max(self.totals.episodes_with_actions, 1)
        match self.aggregation:
            case "token-mean":
                return sums.sum() / max(self.totals.action_tokens, 1)
            case "token-sum":
                return sums.sum()
            case "seq-mean-token-sum":
                return sums.sum() / episodes
            case "seq-mean-token-mean":
                return (sums / self.mask.sum(-1).clamp_min(1)).sum() / episodes
            case "seq-mean-token-sum-norm":
                return sums.sum() / (episodes * needed_horizon(self.horizon))


def needed_horizon(horizon: int | None) -> int:
    if horizon is None:
        raise ConfigError('"seq-mean-token-sum-norm" divides by a fixed number of tokens. Set horizon beside it.')
    return horizon
