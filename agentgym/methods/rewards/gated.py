import math
from dataclasses import replace

from agentgym.seams import Episode


def gated(episode: Episode, *, threshold: float = 1.0) -> Episode:
    """G-RA counts turn rewards only in an episode whose outcome is good enough.

    A length penalty is no part of that outcome, so the order of the two rewards does not matter.

    Source: arXiv 2508.10548.

    Provenance: the abstract, with constants of ours.

    Checked against: cases worked out from the abstract.

    Where we differ: the threshold is our choice.

    Args:
        threshold: The least outcome at which turn rewards count.
    """
    outcome = math.fsum(value for name, value in episode.outcome_rewards.items() if name != "overlong")
    if outcome >= threshold:
        return episode
    unpaid = [replace(turn, rewards=dict.fromkeys(turn.rewards, 0.0)) for turn in episode.turns]
    return replace(episode, turns=tuple(unpaid))
