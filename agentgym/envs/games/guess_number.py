"""Guess a hidden number from "higher" and "lower"."""

import functools
import re
from typing import Any

import numpy as np

from agentgym.core.env import Env, Start, Step, not_running
from agentgym.core.messages import Action, Message, observation_entry
from agentgym.core.options import check_count, check_number
from agentgym.core.seeds import derive_seed
from agentgym.core.tasks import Task, Tasks

_MAX_HIGH = 100_000
_NUMBER = r"(?<![\w.])-?\d{1,3}(?:,\d{3})+(?!\d)|(?<![\w.])-?\d+(?:\.\d+)?"
_STATED = re.compile(rf"(?:boxed\{{|\[|\*\*|<answer>|guess(?:\s+is)?)[\s:(=]*({_NUMBER})", re.IGNORECASE)


@functools.cache
def _tasks(high: int) -> Tasks:
    """One task for each number. A fifth of the numbers, scattered over the range, are held out."""
    numbers = range(1, high + 1)
    heldout = set(sorted(numbers, key=lambda number: derive_seed("GuessNumber", number))[: max(1, high // 5)])
    return Tasks(Task(n - 1, fields={"answer": n}, split="heldout" if n in heldout else "train") for n in numbers)


def read_guess(text: str) -> int | None:
    """The number marked as the guess, or else the last one: models reason first and commit after."""
    found = _STATED.findall(text) or re.findall(_NUMBER, text)
    digits = found[-1].replace(",", "") if found else ""
    return int(digits) if re.fullmatch(r"-?\d{1,12}", digits) else None


class GuessNumber(Env):
    """Find a number from 1 to `high`.

    Args:
        high: The largest number, at most 100,000.
        max_turns: By default as many as halving the range needs.
        turn_reward: What a guess earns for ruling out half of the numbers left; less in proportion.
    """

    blocking = False
    replayable = True

    def __init__(self, high: int = 20, max_turns: int | None = None, turn_reward: float = 0.1) -> None:
        self.high = check_count("high", high, 2, _MAX_HIGH)
        self.max_turns = high.bit_length() if max_turns is None else check_count("max_turns", max_turns, 1)
        self.turn_reward = check_number("turn_reward", turn_reward)
        self.tasks = _tasks(high)
        self._turns_left = 0
        self._possible = range(1, high + 1)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        _, info = super().reset(seed=seed, options=options)
        self._turns_left, self._possible = self.max_turns, range(1, self.high + 1)
        return (
            f"I am thinking of a whole number from 1 to {self.high}. You have {self.max_turns} guesses, and after "
            "each I will say whether my number is higher or lower. Reply with one number."
        ), info

    def step(self, action: Action) -> Step:
        if not self._turns_left:
            raise not_running()
        guess, secret = read_guess(Message.from_action(action).text), self.task["answer"]
        self._turns_left -= 1
        gain, error = 0.0, None
        if guess is None or not 1 <= guess <= self.high:
            text, error = f"Reply with one whole number from 1 to {self.high}.", "malformed"
        else:
            gain = self._gain(guess)
            text = "Correct." if guess == secret else f"{'Higher' if guess < secret else 'Lower'} than {guess}."
            self._narrow(guess, secret)
        won = guess == secret
        info: dict[str, Any] = {
            "messages": [observation_entry(Message("user", text, error=error))],
            "turn_rewards": {"halving": 0.0 if won else self.turn_reward * gain},
        }
        if won or not self._turns_left:
            self._turns_left = 0
            info |= {"outcome_rewards": {"outcome": float(won)}, "success": won}
        # Running out of guesses is a loss by the game's own rules, so it terminates and does not truncate.
        return text, info["turn_rewards"]["halving"] + won, not self._turns_left, False, info

    def _gain(self, guess: int) -> float:
        """How many numbers the guess is sure to rule out, as a share of what the best guess would."""
        left = self._possible
        if guess not in left:
            return 0.0
        return (min(guess - left[0], left[-1] - guess) + 1) / ((len(left) + 1) // 2)

    def _narrow(self, guess: int, secret: int) -> None:
        left = self._possible
        if guess < secret:
            self._possible = range(max(left.start, guess + 1), left.stop)
        elif guess > secret:
            self._possible = range(left.start, min(left.stop, guess))

    def oracle(self) -> Action:
        return str(self._possible[(len(self._possible) - 1) // 2])

    def random_action(self, rng: np.random.Generator) -> Action:
        return str(rng.integers(1, self.high + 1))
