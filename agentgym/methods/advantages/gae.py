import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from agentgym.seams import ConfigError, Episode, Estimate, FloatArray, Needs, RecipeInfo, Share, Tokens, Tree

_log = logging.getLogger("agentgym")


@dataclass(frozen=True)
class GAE:
    """Generalised advantage estimation measures each step against a critic, and so needs no group.

        delta = reward + gamma * V(next) - V
        a = delta + gamma * lam * a(next)
        A = (a - mean) / sqrt(variance + 1e-8), over all the step's sampled tokens

    V is the critic's value of the state before a token, and it is 0 after the last. "Next" jumps over observations.
    A turn's reward is on its last token, and the outcome is on the episode's. The critic's target is a + V. An episode
    that a limit cut short is not bootstrapped. Stored trees show the reward still to come at each turn, and not A.

    With `level="turn"` the steps are whole turns, discounted by `turn_gamma`, and all of a turn's tokens share its
    advantage. With `level="bilevel"` that runs first, on the value at each turn's last token. It gives each turn a
    return, which is then the reward of an estimate over that turn's tokens alone.

    Source: arXiv 1506.02438, 2505.11821 for turn rewards, and 2504.20073 for the two levels.

    Provenance: a framework's code, and the authors' for the two levels.

    Checked against: verl, and the authors' code for the two levels.

    Where we differ: their code finds the end of a turn by a reward that is not 0, and we use the real end. The level
    "turn" is ours.

    Args:
        level: What one step is.
        gamma: The discount from one token to the next.
        lam: With 1 the advantage follows the rewards to the end, and with 0 it trusts the next value.
        turn_gamma: The discount from one turn to the next, at the levels "turn" and "bilevel".
    """

    level: Literal["token", "turn", "bilevel"] = "token"
    gamma: Share = 1.0
    lam: Share = 1.0
    turn_gamma: Share = 0.95

    def __post_init__(self) -> None:
        if self.level == "token" and self.turn_gamma != GAE.turn_gamma:
            _log.warning('advantage.turn_gamma has no effect at the level "token". Set gamma, or another level.')
        if self.level == "turn" and self.gamma != GAE.gamma:
            _log.warning('advantage.gamma has no effect at the level "turn". Set turn_gamma, or another level.')

    @property
    def needs(self) -> Needs:
        return Needs(by_turn=True, refine_step=self.refine_step, check_recipe=_check_recipe)

    def __call__(self, trees: Sequence[Tree]) -> list[list[FloatArray]]:
        return [[np.cumsum(_turn_rewards(episode)[::-1])[::-1] for episode in tree.episodes] for tree in trees]

    def refine_step(self, episodes: Sequence[Tokens]) -> list[Estimate]:
        raw = [self._estimate(tokens) for tokens in episodes]
        every = np.concatenate([estimate.advantages for estimate in raw])
        mean = every.mean()
        spread = np.sqrt((every.var(ddof=1) if len(every) > 1 else 0) + 1e-8)
        return [Estimate((estimate.advantages - mean) / spread, estimate.returns) for estimate in raw]

    def _estimate(self, tokens: Tokens) -> Estimate:
        assert tokens.values is not None
        assert tokens.turns is not None
        values = tokens.values[:, 0]
        numbers, firsts, lengths = np.unique(tokens.turns, return_index=True, return_counts=True)
        lasts = firsts + lengths - 1
        # A turn whose tokens are masked hands its reward to the turn before.
        rewards = np.add.reduceat(_turn_rewards(tokens.episode), numbers)
        if self.level == "turn":
            by_turn = _gae(rewards, values[firsts], self.turn_gamma, self.lam)
            return Estimate(by_turn.repeat(lengths), (by_turn + values[firsts]).repeat(lengths))
        token_rewards = np.zeros_like(values)
        if self.level == "token":
            token_rewards[lasts] = rewards
            advantages = _gae(token_rewards, values, self.gamma, self.lam)
        else:
            token_rewards[lasts] = _gae(rewards, values[lasts], self.turn_gamma, self.lam) + values[lasts]
            turns = zip(np.split(token_rewards, firsts[1:]), np.split(values, firsts[1:]), strict=True)
            advantages = np.concatenate([_gae(*turn, self.gamma, self.lam) for turn in turns])
        return Estimate(advantages, advantages + values)


def _gae(rewards: FloatArray, values: FloatArray, gamma: float, lam: float) -> FloatArray:
    advantages: FloatArray = rewards + gamma * np.append(values[1:], 0) - values
    for index in reversed(range(len(values) - 1)):
        advantages[index] += gamma * lam * advantages[index + 1]
    return advantages


def _turn_rewards(episode: Episode) -> FloatArray:
    """The outcome counts as part of the last turn's reward."""
    rewards = np.array([turn.reward for turn in episode.turns])
    rewards[-1:] += episode.outcome
    return rewards


def _check_recipe(recipe: RecipeInfo) -> None:
    if not any(loss.needs.head for loss in recipe.plugins["auxiliary"]):
        raise ConfigError('The advantage "gae" needs a critic. Add auxiliary.value=true, or use the preset "ppo".')
