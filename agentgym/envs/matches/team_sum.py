"""`TeamSum-v0`."""

import itertools
import re
from typing import Any

import numpy as np

from agentgym.base.validation import validate, whole_number
from agentgym.core.messages import Action
from agentgym.core.replies import marked_answers
from agentgym.gym.players.multiplayer import MultiplayerEnv

_CARDS = range(1, 10)
_HAND = 5
_WORST_MISS = 2 * (_CARDS[-1] - _CARDS[0])


class TeamSum(MultiplayerEnv):
    """Two partners each play a card at the same time, and win together if the cards add up to the target.

    Args:
        rounds: How many tries they have.
        **options: The options of `MultiplayerEnv`. The default opponent is "solver".
    """

    system_prompt = (
        "You and your partner each play one card at the same time. You both win if the two cards add up to the target. "
        "A card may be played again. Reply with your card."
    )
    blocking = False

    def __init__(self, *, rounds: int = 2, **options: Any) -> None:
        if "players" not in options:
            options.setdefault("opponent", "solver")
        super().__init__(**options)
        self._rounds = validate("rounds", rounds, whole_number(1))

    def begin(self) -> None:
        self._hands = {seat: sorted(self.np_random.permutation(_CARDS)[:_HAND].tolist()) for seat in self.seats}
        self._target = sum(int(self.np_random.choice(hand)) for hand in self._hands.values())
        self._played: dict[str, int | None] = {}
        self._round = 1
        for seat, partner in itertools.permutations(self.seats):
            self.tell(f"You are the {seat} player, and the target is {self._target}.", to=seat)
            self.tell(f"Your cards: {self._hands[seat]}. Your partner's: {self._hands[partner]}.", to=seat)

    def move(self, reply: str) -> None:
        numbers = re.findall(r"-?[0-9]+(?:\.[0-9]+)?", [reply, *marked_answers(reply)][-1])
        self._played[self.to_move] = next((card for card in self._hands[self.to_move] if numbers == [str(card)]), None)
        self.to_move = self.seats[len(self._played) % 2]
        if len(self._played) == len(self.seats):
            self._finish_round()

    def _finish_round(self) -> None:
        for seat, partner in itertools.permutations(self.seats):
            own, other = (self._played[each] or "none of the cards" for each in (seat, partner))
            self.tell(f"You played {own}, and your partner played {other}.", to=seat)
        cards = [card for card in self._played.values() if card is not None]
        miss = abs(sum(cards) - self._target) if len(cards) == len(self.seats) else _WORST_MISS
        self._played = {}
        if miss == 0:
            self.tell("You both win.")
            self.end(dict.fromkeys(self.seats, 1.0))
            return
        self.reward_team(-miss / (_WORST_MISS * self._rounds))
        if self._round == self._rounds:
            self.tell("You both lose.")
            self.end(dict.fromkeys(self.seats, 0.0), winners=[])
        else:
            self.tell("Try again.")
            self._round += 1

    def oracle(self) -> Action:
        """Of the pairs that make the target, both partners choose the one with the first player's lowest card."""
        pair = next(pair for pair in itertools.product(*self._hands.values()) if sum(pair) == self._target)
        return str(pair[self.seats.index(self.to_move)])

    def random_action(self, rng: np.random.Generator) -> Action:
        return str(rng.choice(self._hands[self.to_move]))
