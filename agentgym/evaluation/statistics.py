"""Success rates with intervals."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import Any

from agentgym.core.tree import Tree
from agentgym.rollout.metrics import summarise

_Z = NormalDist().inv_cdf(0.975)


def wilson(rate: float, count: int) -> list[float]:
    """Wilson's 95% interval, which unlike the normal one is not empty at 0% or 100%."""
    centre = rate + _Z**2 / (2 * count)
    spread = _Z * math.sqrt(rate * (1 - rate) / count + _Z**2 / (4 * count**2))
    low, high = ((centre + sign * spread) / (1 + _Z**2 / count) for sign in (-1, 1))
    return [low if rate > 0 else 0.0, high if rate < 1 else 1.0]


def result(env: str, trees: Sequence[Tree]) -> dict[str, Any]:
    """An entry of `summary.json`.

    The rate is the mean over tasks, and the interval counts tasks and not episodes: samples of one task
    are correlated, and this is the bound for when they agree entirely.
    """
    scored = [[episode.success for episode in tree.episodes if episode.error is None] for tree in trees]
    rates = [fmean(successes) for successes in scored if successes]
    means = summarise(trees)
    return {
        "env": env,
        "tasks": len(trees),
        "episodes": means["episodes"],
        "errors": means["errors"],
        "successes": sum(map(sum, scored)),
        "success_rate": fmean(rates) if rates else None,
        "ci95": wilson(fmean(rates), len(rates)) if rates else [0.0, 1.0],
        "success_rate_with_errors": means["success_rate_with_errors"],
        "reward": means.get("reward"),
        "turns": means.get("turns"),
    }
