"""Advantage estimators.

Each takes the step's trees, without the episodes that failed, and returns for each tree and each of its
episodes one number, or a list with an entry for each turn (a number, or a number for each token).
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import NonNegativeFloat

from agentgym.core.tree import Episode, Tree

FloatArray: TypeAlias = NDArray[np.float64]
Single: TypeAlias = Literal["zero", "reward"]


def normalise(rewards: ArrayLike, eps: float, single: Single = "zero") -> FloatArray:
    """Each reward's distance from the mean in sample standard deviations.

    A group of one has nothing to be compared with. `single="reward"` gives it mean 0 and deviation 1,
    as verl and Tree-GRPO do.
    """
    values = np.asarray(rewards, dtype=np.float64)
    if len(values) == 1 and single == "reward":
        return values / (1 + eps)
    if len(values) < 2 or values.min() == values.max():
        return np.zeros_like(values)  # exactly: the mean's rounding error would be divided by almost nothing
    normalised: FloatArray = (values - values.mean()) / (values.std(ddof=1) + eps)
    return normalised


def grpo(trees: Sequence[Tree], *, eps: NonNegativeFloat = 1e-6, single: Single = "zero") -> list[FloatArray]:
    """Each episode's reward, normalised within its task (DeepSeekMath, arXiv 2402.03300)."""
    return [normalise([episode.reward for episode in tree.episodes], eps, single) for tree in trees]


def tree_grpo(
    trees: Sequence[Tree],
    *,
    intra: float = 1.0,
    inter: float = 1.0,
    eps: NonNegativeFloat = 1e-6,
    single: Single = "zero",
) -> list[FloatArray]:
    """GRPO within an episode's subtree plus GRPO within its task (Tree-GRPO, arXiv 2509.21240)."""
    advantages = []
    for tree in trees:
        rewards = np.array([episode.reward for episode in tree.episodes])
        subtrees = np.array([episode.subtree for episode in tree.episodes])
        within = np.zeros_like(rewards)
        for subtree in np.unique(subtrees):
            within[subtrees == subtree] = normalise(rewards[subtrees == subtree], eps, single)
        advantages.append(intra * within + inter * normalise(rewards, eps, single))
    return advantages


def turn_grpo(
    trees: Sequence[Tree], *, turn_coef: float = 1.0, gamma: NonNegativeFloat = 1.0, eps: NonNegativeFloat = 1e-4
) -> list[list[list[float]]]:
    """Turn-level GRPO (MT-GRPO, arXiv 2505.11821), extended from one tool result to any number.

    The turns that lead to an episode's k-th reply get z(outcome) + turn_coef * z(G_k), where G_k is the
    turn reward from that reply on, discounted by `gamma`, and is 0 for an episode with fewer replies.
    Turns after the last reply get z(outcome). An episode with no reply gets z(total reward).
    """
    return [_turn_advantages(tree.episodes, turn_coef, gamma, eps) for tree in trees]


def _turn_advantages(episodes: Sequence[Episode], turn_coef: float, gamma: float, eps: float) -> list[list[float]]:
    stages = [_stages(episode) for episode in episodes]
    to_go = np.zeros((len(episodes), max((len(episode.turns) for episode in episodes), default=0) + 1))
    for row, episode in enumerate(episodes):
        for turn, stage in zip(episode.turns, stages[row], strict=True):
            to_go[row, stage] += turn.reward
    for stage in reversed(range(to_go.shape[1] - 1)):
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
        scored = {
            stage for turn, stage in zip(episode.turns, stages[row], strict=True) if turn.observation or turn.rewards
        }
        advantages.append([by_outcome[row] + (turn_coef * by_stage[s][row] if s in scored else 0) for s in stages[row]])
    return advantages


def _stages(episode: Episode) -> list[int]:
    """For each turn, how many replies came before it."""
    stages, replies = [], 0
    for turn in episode.turns:
        stages.append(replies)
        replies += turn.observation is not None
    return stages


ADVANTAGES: dict[str, Callable[..., Any]] = {"grpo": grpo, "tree_grpo": tree_grpo, "turn_grpo": turn_grpo}
