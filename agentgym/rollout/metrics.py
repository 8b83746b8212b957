"""Summaries of collected trees."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from agentgym.core.tree import Tree


def summarise(trees: Sequence[Tree]) -> dict[str, float]:
    """Means are over the episodes without an error, and are left out if there is none."""
    everything = [episode for tree in trees for episode in tree.episodes]
    scored = [episode for episode in everything if episode.error is None]
    turns = dict.fromkeys(turn for episode in everything for turn in episode.turns)  # shared ones count once
    replies = [message for turn in turns if turn.observation for message in turn.observation.messages]
    metrics: dict[str, float] = {
        "episodes": len(everything),
        "errors": len(everything) - len(scored),
        "retries": sum(episode.retries for episode in everything),
        "bad_calls": sum(message.error is not None for message in replies),
        "env_steps": len(turns),
        "tokens/sampled": sum(len(turn.action.tokens) for turn in turns),
        "success_rate_with_errors": sum(episode.success for episode in scored) / max(len(everything), 1),
    }
    if not scored:
        return metrics
    named: dict[str, float] = defaultdict(float)
    for episode in scored:
        for rewards in [episode.outcome_rewards, *(turn.rewards for turn in episode.turns)]:
            for name, value in rewards.items():
                named[f"reward/{name}"] += value
    return {
        "reward": fmean(episode.reward for episode in scored),
        "success_rate": fmean(episode.success for episode in scored),
        "turns": fmean(len(episode.turns) for episode in scored),
        "truncated": fmean(episode.ending != "terminated" for episode in scored),
        **{name: total / len(scored) for name, total in sorted(named.items())},
        **metrics,
    }
