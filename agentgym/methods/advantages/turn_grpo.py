from collections.abc import Sequence

import numpy as np
from pydantic import NonNegativeFloat

from agentgym.methods.baselines import normalise
from agentgym.seams import Episode, Needs, Tree, with_needs


@with_needs(Needs(groups=True, by_turn=True))
def turn_grpo(
    trees: Sequence[Tree], *, turn_coef: float = 1.0, gamma: NonNegativeFloat = 1.0, eps: NonNegativeFloat = 1e-4
) -> list[list[list[float]]]:
    """Turn-level GRPO (MT-GRPO) adds a comparison of the turn rewards still to come.

        A = z(O) + turn_coef * z(G)

    G is the discounted turn reward from this turn's reply on. It is 0 in an episode that ended earlier. A turn that
    neither draws a reply nor earns a turn reward gets z(O) alone. An episode with no reply at all gets z(R).

    Source: arXiv 2505.11821.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Where we differ: their code has one tool result. The rule for more is ours.

    Args:
        turn_coef: The weight of the turn rewards.
        gamma: The discount from one reply to the next.
        eps: Added to the standard deviations.
    """
    return [_turn_advantages(tree.episodes, turn_coef, gamma, eps) for tree in trees]


def _turn_advantages(episodes: Sequence[Episode], turn_coef: float, gamma: float, eps: float) -> list[list[float]]:
    stages = [_stages(episode) for episode in episodes]
    longest = max((len(episode.turns) for episode in episodes), default=0)
    to_go = np.zeros((len(episodes), longest + 1))  # [episodes, stages]
    for row, episode in enumerate(episodes):
        for turn, stage in zip(episode.turns, stages[row], strict=True):
            to_go[row, stage] += turn.reward
    for stage in reversed(range(longest)):
        to_go[:, stage] += gamma * to_go[:, stage + 1]
    by_stage = [normalise(column, eps) for column in to_go.T]
    by_outcome = normalise([episode.outcome for episode in episodes], eps)
    by_total = normalise([episode.reward for episode in episodes], eps)

    advantages = []
    for row, episode in enumerate(episodes):
        if all(turn.observation is None for turn in episode.turns):
            advantages.append([by_total[row]] * len(episode.turns))
            continue
        # The stage after the last reply counts only if it earned a turn reward of its own.
        turns = zip(episode.turns, stages[row], strict=True)
        scored = {stage for turn, stage in turns if turn.observation or turn.rewards}
        bonuses = [turn_coef * by_stage[stage][row] if stage in scored else 0 for stage in stages[row]]
        advantages.append([by_outcome[row] + bonus for bonus in bonuses])
    return advantages


def _stages(episode: Episode) -> list[int]:
    """For each turn, how many replies came before it."""
    stages = []
    replies = 0
    for turn in episode.turns:
        stages.append(replies)
        replies += turn.observation is not None
    return stages
