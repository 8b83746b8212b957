import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import PositiveInt

from agentgym.methods.rewards.unpaid import unpaid
from agentgym.methods.steps import taken_turns
from agentgym.seams import ConfigError, Episode, Needs, RunContext, Share, Tree


@dataclass
class RouterR1:
    """Router-R1 pays a right answer more, the less its questions to other models cost.

        x = sqrt(cost)
        cheapness = 1 - clip((x - p5) / (p95 - p5), 0, 1), or 0.5 if p95 - p5 < 1e-8
        R = -1 if malformed, 0 if wrong, and else (1 - cost_weight) + cost_weight * cheapness

    p5 and p95 are percentiles of x over the latest episodes. An episode is malformed if any call is, as one to an
    unknown model is, or if it gives no answer. R replaces the environment's rewards. The environment must note each
    turn's `cost`, as `Router-v0` does.

    Source: arXiv 2506.09033.

    Provenance: the authors' code.

    Checked against: vectors from the authors' code, with `one_at_a_time`.

    Where we differ: their released script has a `cost_weight` of 0, which turns the cost off, so our default is our
    own. Their window takes in one episode at a time, so that equal costs can earn different rewards. Ours holds the
    earlier steps and the whole of the group that is scored. The agent uses tool calls, and not tags.

    Args:
        cost_weight: The share of a right answer's reward that depends on its cost.
        window: How many episodes the percentiles are taken over.
        one_at_a_time: Whether an episode is ranked without the later ones of its group, as in the authors' code.
    """

    cost_weight: Share = 0.5
    window: PositiveInt = 1000
    one_at_a_time: bool = False

    def __post_init__(self) -> None:
        self.state: dict[str, Any] = {"earlier": [], "step": 0, "groups": []}

    @property
    def needs(self) -> Needs:
        return Needs(state=True)

    def __call__(self, tree: Tree, run: RunContext) -> Tree:
        self._begin(run.step)
        roots = [math.sqrt(_cost(episode)) for episode in tree.episodes]
        cheapness = []
        for count, root in enumerate(roots, 1):
            of_group = roots[:count] if self.one_at_a_time else roots
            cheapness.append(_cheapness(root, [*self.state["earlier"], *of_group][-self.window :]))
        fresh = [root for root, episode in zip(roots, tree.episodes, strict=True) if not episode.replayed]
        self.state["groups"] = sorted([*self.state["groups"], [tree.seed, tree.task, fresh]])
        rewards = [self._reward(*pair) for pair in zip(tree.episodes, cheapness, strict=True)]
        return unpaid(tree).with_rewards("router_r1", rewards).with_rewards("cheapness", cheapness, weight=0)

    def _begin(self, step: int) -> None:
        """A step's groups join the window when the next begins, so that the order in which they end does not matter."""
        if step != self.state["step"]:
            latest = [root for _, _, roots in self.state["groups"] for root in roots]
            self.state = {"earlier": [*self.state["earlier"], *latest][-self.window :], "step": step, "groups": []}

    def _reward(self, episode: Episode, cheapness: float) -> float:
        if episode.ending != "terminated" or any(turn.malformed for turn in episode.turns):
            return -1.0
        return 1 - self.cost_weight + self.cost_weight * cheapness if episode.success else 0.0


def _cost(episode: Episode) -> float:
    turns = taken_turns(episode)
    if turns and episode.ending != "time_limit" and not any("cost" in turn.notes for turn in turns):
        raise ConfigError(
            'rewards.router_r1 needs the cost of each turn. Set env=Router-v0, or give info["turn_notes"]["cost"].'
        )
    return math.fsum(turn.notes.get("cost", 0.0) for turn in turns)


def _cheapness(root: float, window: Sequence[float]) -> float:
    low, high = np.percentile(window, [5, 95])
    if high - low < 1e-8:
        return 0.5
    return 1 - float(np.clip((root - low) / (high - low), 0, 1))
