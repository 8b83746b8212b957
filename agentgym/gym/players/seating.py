"""What the collector reads of a game for several players."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

POLICY = "policy"
TEAM_REWARD = "team"
"""The name of the turn reward that every seat gets."""
WINNERS = "winners"
"""The note on a game's last turn that lists the seats that succeeded, if the payoffs do not tell."""


@dataclass(frozen=True)
class Seating:
    seat: str
    """The seat that the latest observation is for."""
    own_seat: str
    """The task's seat, whose payoff is the environment's reward."""
    learners: Mapping[str, str]
    """The role of the model at each seat that is played from outside the environment."""
    payoffs: Mapping[str, float] = field(default_factory=dict)
    """They are empty until the game has ended."""


def game_scores(seat: str, payoff: float, winners: Collection[str] | None) -> dict[str, float]:
    if winners is not None:
        return {"win": float(seat in winners), "draw": 0.0, "loss": float(seat not in winners)}
    return {"win": float(payoff > 0), "draw": float(payoff == 0), "loss": float(payoff < 0)}
