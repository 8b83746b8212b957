"""Direct reasoning optimisation has two parts: a reward, and a filter that reads what the reward measured."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeFloat

from agentgym.core.replies import announcements, boxes
from agentgym.methods.probes import answer_logprobs, answer_text
from agentgym.methods.rewards.unpaid import unpaid
from agentgym.methods.turn_scores import moves
from agentgym.seams import (
    ConfigError,
    Episode,
    FloatArray,
    Message,
    Needs,
    RecipeInfo,
    RunContext,
    Tree,
    gather,
    with_needs,
)

_SPREAD = "dro_spread"


@dataclass(frozen=True)
class DRO:
    """Direct reasoning optimisation rewards reasoning that makes the reference answer likely, and needs no verifier.

        R = sum_j w_j * l_j + length_weight * (1 - beta * |n - n_ref| / n_ref),   w = s / sum(s)

    l_j is the log-prob of token j of the reference answer, in the place of the episode's own answer. s_j is the
    standard deviation of l_j over the group, so the tokens that depend on the reasoning count most. n and n_ref are the
    lengths of the episode's answer and of the reference. The reference is the oracle's last action, or else the task's
    `answer`.

    An episode's reasoning is its earlier turns, the last turn's thinking, and that turn's text up to a call or a marked
    answer. An episode with no turn gets the lowest reward of its group.

    Source: arXiv 2506.13351, first version.

    Provenance: the paper.

    Checked against: plain forward passes of the model.

    Where we differ: the form of w, the defaults of the length term, and measuring lengths in characters are ours. The
    paper subtracts the log-probs without reasoning. Those are the same for a whole group, so we do not compute them.

    Args:
        length_weight: The weight of the length term.
        beta: How fast the length term falls.
        keep_rewards: Whether the environment's rewards still count. Otherwise they move to `scores`.
    """

    length_weight: NonNegativeFloat = 0.1
    beta: NonNegativeFloat = 1.0
    keep_rewards: bool = False

    @property
    def needs(self) -> Needs:
        return Needs(check_recipe=_check_groups)

    async def __call__(self, tree: Tree, run: RunContext) -> Tree:
        played = list(filter(moves, tree.episodes))
        reference = await run.right_reply(tree)
        rewards: dict[Episode, float] = {}
        spread = 0.0
        if played:
            found = await gather([_reference_logprobs(episode, reference, run) for episode in played])
            width = min(map(len, found))  # the first token can merge with the text before it
            logprobs = np.array([own[-width:] for own in found])  # [episodes, tokens]
            deviations = logprobs.std(axis=0)
            spread = float(deviations.max())
            certainties = np.average(logprobs, axis=1, weights=deviations if spread else None)
            for episode, certainty in zip(played, certainties, strict=True):
                rewards[episode] = certainty + self.length_weight * self._length_term(episode, reference)
        lowest = min(rewards.values(), default=0.0)
        values = [rewards.get(episode, lowest) for episode in tree.episodes]
        paid = (tree if self.keep_rewards else unpaid(tree)).with_rewards("dro", values)
        return paid.with_rewards(_SPREAD, [spread] * len(values), weight=0)

    def _length_term(self, episode: Episode, reference: Message) -> float:
        length = len(answer_text(moves(episode)[-1].action.messages[0]))
        wanted = max(len(answer_text(reference)), 1)
        return 1 - self.beta * abs(length - wanted) / wanted


async def _reference_logprobs(episode: Episode, reference: Message, run: RunContext) -> FloatArray:
    action = moves(episode)[-1].action
    assert action.parent is not None
    [own] = action.messages
    policy = run.models["policy"]
    return await answer_logprobs(policy, action.parent, reference, lead=_before_answer(own), reasoning=own.reasoning)


def _before_answer(reply: Message) -> str:
    """The text before the first answer that a reply marks. A reply that marks none is all answer."""
    text = reply.content
    starts = [span.start for span in [*(boxes(text) or ()), *announcements(text)]]
    starts += [tag.start() for tag in re.finditer("<answer>", text, re.IGNORECASE)]
    return text[: min(starts, default=len(text) if reply.tool_calls else 0)]


def _check_groups(recipe: RecipeInfo) -> None:
    if recipe.group_size == 1:
        raise ConfigError("rewards.dro compares a task's episodes, and each task has one. Raise sampler.samples.")


def _check_reward(recipe: RecipeInfo) -> None:
    if not any(reward.name == "dro" for reward in recipe.plugins["rewards"]):
        raise ConfigError("filters.dro_spread reads what the reward dro measures. Add rewards.dro=true.")


@with_needs(Needs(check_recipe=_check_reward))
def dro_spread(trees: Sequence[Tree], *, drop: Annotated[float, Field(ge=0, lt=1)] = 0.25) -> list[bool]:
    """DRO's filter drops the tasks whose reference answer depends least on the reasoning.

        spread = max_j s_j

    s_j is the standard deviation over the group of the log-prob of the reference's token j.

    Source: arXiv 2506.13351, first version.

    Provenance: the paper.

    Checked against: cases worked out from the formula.

    Where we differ: the paper filters the whole set of tasks from time to time, and we filter each step's. The share is
    ours. Its second rule, on the rank of the reference's hardest tokens, is left out.

    Args:
        drop: The share of a step's tasks to drop, rounded down.
    """
    spreads = [tree.episodes[0].scores[_SPREAD] for tree in trees]
    dropped = np.argsort(spreads, kind="stable")[: int(drop * len(trees))]
    return [index not in dropped for index in range(len(trees))]
