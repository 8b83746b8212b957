"""Summaries of collected trees."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from agentgym.core.tree import Tree

_OF_EACH_PART = ("success_rate", "reward", "turns", "episodes", "errors")


def trees_by_part(trees: Sequence[Tree]) -> dict[str, list[Tree]]:
    """The trees of each part of a mix, whose `env` is "ID/PART". Empty for any other environment."""
    parts = defaultdict(list)
    for tree in trees:
        if part := tree.env.partition("/")[2]:
            parts[part].append(tree)
    return dict(parts)


def summarise(trees: Sequence[Tree]) -> dict[str, float]:
    """Means are over the episodes without an error, and are left out if there is none."""
    metrics = _summary(trees)
    for part, played in sorted(trees_by_part(trees).items()):
        summary = _summary(played)
        metrics |= {f"parts/{part}/{name}": summary[name] for name in _OF_EACH_PART if name in summary}
    return metrics


def _summary(trees: Sequence[Tree]) -> dict[str, float]:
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
