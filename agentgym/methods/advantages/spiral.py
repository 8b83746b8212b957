from collections.abc import Sequence
from dataclasses import dataclass, field

from agentgym.seams import Episode, Needs, Share, Tree


@dataclass
class Spiral:
    """SPIRAL compares each game with a running mean of what the same seat has earned.

        A = (R - b) * gamma^k,  and then  b = decay * b + (1 - decay) * R

    R is the seat's reward, b its baseline, which starts at 0, and k the number of its turns that are still to come.
    There are no groups, so one game for each task is enough.

    Source: arXiv 2506.24119.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Where we differ: each environment of a mix and each trained model has baselines of its own.

    Args:
        decay: The share of a baseline that stays after each game.
        gamma: The discount from one of a seat's turns to the next.
    """

    decay: Share = 0.95
    gamma: Share = 1.0
    state: dict[str, float] = field(init=False, default_factory=dict)
    needs = Needs(state=True, by_turn=True)

    def __call__(self, trees: Sequence[Tree]) -> list[list[list[float]]]:
        return [[self._credit(tree.env, episode) for episode in tree.episodes] for tree in trees]

    def _credit(self, env: str, episode: Episode) -> list[float]:
        key = "/".join(filter(None, [env, episode.player, episode.seat]))
        baseline = self.state.get(key, 0.0)
        if not episode.replayed:
            self.state[key] = self.decay * baseline + (1 - self.decay) * episode.reward
        turns_to_come = reversed(range(len(episode.turns)))
        return [(episode.reward - baseline) * self.gamma**count for count in turns_to_come]
