"""An episode as the learner sees it: the tokens to score, each in the context that it was sampled in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from agentgym.core.batch import FloatArray, Kind, Pair
from agentgym.core.images.tokens import model_inputs
from agentgym.core.tree import Episode, Node
from agentgym.models.token_rows import TokenRow


@dataclass(eq=False)
class Row(TokenRow):
    """The lists have an entry for each scored token. Kinds come from the tree, and never from the text."""

    episode: Episode
    group: Sequence[Episode] = ()
    turns: list[int] = field(default_factory=list)
    old_logprobs: list[float] = field(default_factory=list)
    """NaN on a token that was sampled in another context, until the learner has scored it."""
    advantages: list[float] = field(default_factory=list)
    old_entropy: list[float] = field(default_factory=list)
    """This and the weights are empty until a pass before the update fills them."""
    weights: list[float] = field(default_factory=list)
    gap: float = 0.0
    """The largest difference between the trainer's and the sampler's log-probs, once it has been corrected for."""
    own_logprobs: FloatArray = field(default_factory=lambda: np.zeros(0))
    """The trainer's log-probs from that pass."""
    old_values: FloatArray | None = None
    """A head's outputs [tokens, outputs] from before the update, or [outputs] if it is pooled."""
    reference_logprobs: FloatArray | None = None
    """They are kept only if the advantage needs them."""
    second_log_ratio: FloatArray | None = None
    """A second model's log-probs from before the update, minus those of its reference."""
    returns: FloatArray | None = None
    teacher: TokenRow | None = None
    teacher_logprobs: FloatArray | None = None
    """NaN on a token that the teacher does not score."""
    wins: list[tuple["Row", Pair]] = field(default_factory=list)
    """The pairs in which it is the better side, each with the other side's row."""
    is_paired: bool = False

    def samples(self, turn: int | None) -> bool:
        """Whether it has a sampled token in that turn, or with None in any."""
        return any(
            kind == Kind.ACTION and turn in (None, own) for kind, own in zip(self.kinds, self.turns, strict=True)
        )


def episode_row(
    episode: Episode,
    group: Sequence[Episode] = (),
    *,
    observations: bool,
    template: bool = False,
    rewrites: bool = False,
    mask_truncated: bool = False,
) -> Row:
    """Score the sampled tokens and, if a loss needs them, observations: bodies and warnings, or every token."""
    assert episode.advantages is not None
    row = Row(episode, group)
    last_scored: Node | None = None

    def score(node: Node, offsets: list[int], turn: int, kinds: list[int]) -> None:
        nonlocal last_scored
        start = node.length - len(node.tokens)
        inputs = model_inputs(node)[: start + offsets[-1]]  # nothing reads the output of the last token
        if last_scored in node.path():
            row.paths[-1] = inputs
        else:
            row.paths.append(inputs)
        last_scored = node
        row.places += [(len(row.paths) - 1, start + offset - 1) for offset in offsets]
        row.tokens += [node.tokens[offset] for offset in offsets]
        row.kinds += kinds
        row.turns += [turn] * len(offsets)

    for index, (turn, credit) in enumerate(zip(episode.turns, episode.advantages, strict=True)):
        if turn.given:
            continue
        action = turn.action
        count = len(action.tokens)
        first = action.given
        if count > first and not (mask_truncated and action.stop_reason == "length"):
            score(action, list(range(first, count)), index, [Kind.ACTION] * (count - first))
            row.old_logprobs += (action.logprobs or [math.nan] * count)[first:]
            row.advantages += np.broadcast_to(credit, count)[first:].tolist()
        if observations and turn.observation is not None:
            kinds = _observation_kinds(turn.observation, template)
            if offsets := sorted(kinds):
                score(turn.observation, offsets, index, [kinds[offset] for offset in offsets])
                row.old_logprobs += [0.0] * len(offsets)
                row.advantages += [0.0] * len(offsets)
    for reply in episode.rewrites if rewrites else ():
        if count := len(reply.tokens):
            score(reply, list(range(count)), 0, [Kind.REWRITE] * count)
            row.old_logprobs += [0.0] * count
            row.advantages += [0.0] * count
    return row


def _observation_kinds(node: Node, template: bool) -> dict[int, int]:
    """The kind of each token to score, by its offset in the observation."""
    kinds: dict[int, int] = dict.fromkeys(range(len(node.tokens)), Kind.TEMPLATE) if template else {}
    for kind, spans in ((Kind.WARNING, node.warning), (Kind.BODY, node.body)):
        for start, end in spans:
            kinds |= dict.fromkeys(range(start, end), kind)
    for start, end in node.image_spans:  # nothing predicts a picture
        for offset in range(start, end):
            kinds.pop(offset, None)
    return kinds
