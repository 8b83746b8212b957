from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import NonNegativeFloat

from agentgym.methods.baselines import normalise
from agentgym.methods.matching import best_matching
from agentgym.methods.rewards.unpaid import unpaid
from agentgym.methods.searching import is_search, result_of, searches
from agentgym.seams import ConfigError, Episode, FloatArray, Needs, RecipeInfo, RunContext, Share, Tree

_STEP_REWARDS = "lets_steps"

Chain = Sequence[set[str]]
"""The passages that each of an episode's searches returned."""


def lets_rewards(tree: Tree, run: RunContext, *, floor: Share = 0.1) -> Tree:
    """LeTS's rewards are an outcome for each episode, and step rewards for its searches that need no judge.

        R = floor + (1 - floor) * F1, or 0 for bad form
        J = the Jaccard overlap of the passages that two searches returned

    R replaces the environment's rewards. The step rewards are left in the note "lets_steps", by the first rule that
    applies. An episode with R = 0 has none. In the best episodes of a group, a search gets 1 less its largest J with an
    earlier one. The others have none unless the best R is 1. They are then compared with the better episode whose
    searches match theirs best, one to one, and a search gets the J of its match.

    Source: arXiv 2505.17447.

    Provenance: the authors' code.

    Checked against: the authors' code for the step rewards, and cases worked out from the formula for R.

    Where we differ: two empty results have J = 1. Good form and F1 are those of the search environment, which needs
    `notes=true`.

    Args:
        floor: What a wrong answer in good form earns.
    """
    results = [result_of(episode) for episode in tree.episodes]
    rewards = [floor + (1 - floor) * result.f1 if result.well_formed else 0.0 for result in results]
    chains = [[set(turn.notes["passages"]) for turn in searches(episode)] for episode in tree.episodes]
    steps = [_step_rewards(own, rewards, chains) for own in range(len(rewards))]
    return unpaid(tree).with_rewards("lets", rewards).with_notes(_STEP_REWARDS, steps)


def _step_rewards(own: int, rewards: Sequence[float], chains: Sequence[Chain]) -> list[float]:
    chain = chains[own]
    if rewards[own] == 0:
        return []
    if rewards[own] == max(rewards):
        repeats = [[_overlap(search, earlier) for earlier in chain[:index]] for index, search in enumerate(chain)]
        return [1 - max(overlaps, default=0.0) for overlaps in repeats]
    if max(rewards) < 1:
        return []
    better = [other for other, reward in zip(chains, rewards, strict=True) if reward > rewards[own]]
    return max((_matched(chain, other) for other in better), key=sum)


def _overlap(first: set[str], second: set[str]) -> float:
    return len(first & second) / len(first | second) if first or second else 1.0


def _matched(chain: Chain, other: Chain) -> list[float]:
    """Each search's overlap with its match in the other chain, or 0 if it has none."""
    overlaps = np.array([_overlap(search, theirs) for search in chain for theirs in other])
    table = overlaps.reshape(len(chain), len(other))
    matched = [0.0] * len(chain)
    for search, theirs in best_matching(table):
        matched[search] = float(table[search, theirs])
    return matched


@dataclass(frozen=True)
class LeTS:
    """LeTS moves an episode's advantage towards the searches that found something new, or what a better episode found.

        A = z(R)
        A(search) = A + |A| * strength * z(s)

    s is a search's step reward from `lets_rewards`, and z(s) is taken within the episode. Every other turn keeps A, and
    so does an episode with fewer than two step rewards.

    Source: arXiv 2505.17447.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Where we differ: their code runs with a strength of 1, which can flip a sign. Their launch script gives 0.1 to an
    option that is never read, and we take that as the default.

    Args:
        strength: How far a search's advantage moves for each standard deviation of its step reward.
        eps: Added to both standard deviations.
    """

    strength: NonNegativeFloat = 0.1
    eps: NonNegativeFloat = 1e-6

    @property
    def needs(self) -> Needs:
        return Needs(groups=True, by_turn=True, check_recipe=_check_recipe)

    def __call__(self, trees: Sequence[Tree]) -> list[list[FloatArray]]:
        return [self._of_group(tree.episodes) for tree in trees]

    def _of_group(self, episodes: Sequence[Episode]) -> list[FloatArray]:
        outcomes = normalise([episode.reward for episode in episodes], self.eps)
        return [self._by_turn(episode, outcome) for episode, outcome in zip(episodes, outcomes, strict=True)]

    def _by_turn(self, episode: Episode, advantage: float) -> FloatArray:
        by_turn = np.full(len(episode.turns), advantage)
        if steps := episode.notes.get(_STEP_REWARDS):
            searched = [is_search(turn) for turn in episode.turns]
            by_turn[searched] += abs(advantage) * self.strength * normalise(steps, self.eps)
        return by_turn


def _check_recipe(recipe: RecipeInfo) -> None:
    if not any(reward.name == "lets_rewards" for reward in recipe.plugins["rewards"]):
        raise ConfigError('The advantage "lets" needs step rewards. Add rewards.lets_rewards=true.')
