from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from pydantic import PositiveInt

from agentgym.methods.baselines import is_flat
from agentgym.methods.judging import ask, json_objects, transcript
from agentgym.methods.rewards.unpaid import unpaid
from agentgym.methods.steps import taken_turns
from agentgym.methods.turn_scores import moves, on_turns
from agentgym.seams import ConfigError, Episode, FloatArray, ModelOption, RunContext, Tree, gather

_TOP_SCORE = 10
_TOP_SHARE = 3
_DIMENSIONS = {
    "goal": "how far the agent reached its goal",
    "relationship": "how much the agent improved its relationship with the others",
    "knowledge": "how much new and important information the agent gained",
}


@dataclass(frozen=True)
class SotopiaRL:
    """Sotopia-RL has a judge share out an episode's scores among its turns, with hindsight.

        r = S * a / 3, for each dimension
        reward = the mean over the dimensions of (r - min(r)) / (max(r) - min(r))

    S is the episode's score on a dimension, and a is the turn's share of it, from 0 to 3. S is the episode's own score
    of that name if it has one, and otherwise the judge's, from 0 to 10. The result is the turn reward "sotopia_rl".
    Shares do not add up to 1, so a sum of these rewards pays for more turns. The preset compares them turn by turn.

    Source: arXiv 2508.03905.

    Provenance: the authors' code.

    Checked against: cases worked out from the formula.

    Where we differ: they scale over a whole set of stored episodes, fit a reward model to the result, and train single
    turns against it. We scale over the turns of a group, and train on the rewards directly. The prompt is ours.

    Args:
        judge: The model that judges.
        dimensions: What each dimension measures, by its name. The default has goal, relationship and knowledge.
        keep_rewards: Whether the environment's rewards still count. Otherwise they move to `scores`.
        max_tokens: The most tokens in the judge's reply.
    """

    judge: ModelOption = "judge"
    dimensions: Mapping[str, str] | None = None
    keep_rewards: bool = False
    max_tokens: PositiveInt = 1024

    def __post_init__(self) -> None:
        if self.dimensions is not None and not self.dimensions:
            raise ConfigError('rewards.sotopia_rl.dimensions is empty. Give one, as in dimensions.goal="its progress".')

    async def __call__(self, tree: Tree, run: RunContext) -> Tree:
        dimensions = self.dimensions or _DIMENSIONS
        scaled = await gather([self._scaled(tree, name, meaning) for name, meaning in dimensions.items()])
        ends = np.cumsum([len(moves(episode)) for episode in tree.episodes])
        rewards = list(map(on_turns, tree.episodes, np.split(np.mean(scaled, axis=0), ends[:-1])))
        return (tree if self.keep_rewards else unpaid(tree)).with_rewards("sotopia_rl", rewards)

    async def _scaled(self, tree: Tree, name: str, meaning: str) -> FloatArray:
        """One dimension's reward for all the group's moves, from 0 to 1."""
        rewards = np.concatenate(await gather([self._attribute(each, name, meaning) for each in tree.episodes]))
        return np.zeros_like(rewards) if is_flat(rewards) else (rewards - rewards.min()) / np.ptp(rewards)

    async def _attribute(self, episode: Episode, name: str, meaning: str) -> FloatArray:
        if not moves(episode):
            return np.zeros(0)
        shown = taken_turns(episode)
        request = (
            f"{transcript(replace(episode, turns=tuple(shown)))}\n\n"
            f"Consider {meaning}. Score the whole episode on that from 0 to {_TOP_SCORE}. Then say how much each of "
            f"the agent's {len(shown)} turns contributed, from 0 (not at all) to {_TOP_SHARE} (it was decisive). "
            'Reply with JSON, like {"score": a number, "turns": a list with a number for each turn}.'
        )
        verdict = await ask(self.judge, request, partial(_read, count=len(shown)), max_tokens=self.max_tokens)
        shares = [share for turn, share in zip(shown, verdict["turns"], strict=True) if not turn.given]
        return float(episode.scores.get(name, verdict["score"])) * np.array(shares, dtype=np.float64) / _TOP_SHARE


def _read(reply: str, count: int) -> dict[str, Any] | None:
    verdict = next((each for each in reversed(json_objects(reply)) if {"score", "turns"} <= each.keys()), None)
    if verdict is None or not isinstance(verdict["turns"], list) or len(verdict["turns"]) != count:
        return None
    shares_are_valid = all(_is_within(share, _TOP_SHARE) for share in verdict["turns"])
    return verdict if shares_are_valid and _is_within(verdict["score"], _TOP_SCORE) else None


def _is_within(value: Any, top: int) -> bool:
    return type(value) in (int, float) and 0 <= value <= top
