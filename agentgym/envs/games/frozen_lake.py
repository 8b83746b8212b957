"""Cross a frozen lake without falling in. Gymnasium's FrozenLakeEnv makes the moves."""

import copy
import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from gymnasium.envs.toy_text.frozen_lake import DOWN, LEFT, RIGHT, UP, FrozenLakeEnv
from numpy.typing import NDArray

from agentgym.base.validation import Switch, validate, whole_number
from agentgym.core.messages import Action, Message
from agentgym.core.tasks import Task
from agentgym.envs.games.board_pictures import Observation
from agentgym.envs.games.boards import (
    ASK_DIRECTION,
    DIRECTIONS,
    draw,
    neighbour,
    random_direction,
    read_direction,
)
from agentgym.envs.games.game import CACHED_PUZZLES, BoardGame, MoveResult, Progress, draw_for, malformed, task_random
from agentgym.envs.options import at_difficulty
from agentgym.envs.turn_rewards import EqualWins

_ACTIONS = {"left": LEFT, "down": DOWN, "right": RIGHT, "up": UP}
_SLIPPERY_TURNS = 50
_MOST_TURNS = 1000
_NEAR_BEST = 0.01  # of the chance to win


class _Setting(NamedTuple):
    side: int
    holes: int
    moves: range
    turns: int


_SETTINGS = (
    _Setting(3, 2, range(1, 4), 6),
    _Setting(4, 3, range(3, 7), 10),
    _Setting(5, 6, range(5, 10), 14),
    _Setting(6, 10, range(8, 13), 18),
    _Setting(8, 20, range(12, 21), 28),
)


@dataclass(frozen=True)
class _Lake:
    tiles: str
    """Gymnasium's letters, row after row."""
    distances: dict[int, int]
    rules: FrozenLakeEnv


def _distances(side: int, goal: int, holes: list[int]) -> dict[int, int]:
    """The fewest moves to the goal, from each cell that can reach it."""
    distances = {goal: 0}
    queue = [goal]
    for cell in queue:
        for down, right in DIRECTIONS.values():
            near = neighbour(cell, down, right, side)
            if near is not None and near not in distances and near not in holes:
                distances[near] = distances[cell] + 1
                queue.append(near)
    return distances


@functools.lru_cache(CACHED_PUZZLES)
def _lake(task: Task, setting: _Setting, slippery: bool) -> _Lake:
    rng = task_random("FrozenLake", task)
    side = setting.side

    def layout() -> tuple[int, list[int]]:
        goal, *holes = rng.sample(range(side * side), setting.holes + 1)
        return goal, sorted(holes)

    starts: list[int] = []
    while not starts:
        goal, holes = draw_for("FrozenLake", task, layout)
        distances = _distances(side, goal, holes)
        starts = [cell for cell, distance in distances.items() if distance in setting.moves]
    letters = {rng.choice(starts): "S", goal: "G", **dict.fromkeys(holes, "H")}
    tiles = "".join(letters.get(cell, "F") for cell in range(side * side))
    rows = [tiles[start : start + side] for start in range(0, len(tiles), side)]
    return _Lake(tiles, distances, FrozenLakeEnv(desc=rows, is_slippery=slippery))


@functools.lru_cache(64)
def _win_chances(rules: FrozenLakeEnv, turns: int) -> NDArray[np.float64]:
    """Value iteration: the chance that best play wins after an action, by [later turns, cell, action]."""
    cells = len(rules.P)
    wins = np.zeros((cells, len(_ACTIONS)))
    goes_on = np.zeros((cells, len(_ACTIONS), cells))
    for cell, actions in rules.P.items():
        for action, outcomes in actions.items():
            for chance, reached, reward, ended in outcomes:
                wins[cell, action] += chance * reward
                goes_on[cell, action, reached] += chance * (not ended)
    chances = [wins]
    while len(chances) < turns:
        chances.append(wins + goes_on @ chances[-1].max(axis=1))
    return np.stack(chances)


class FrozenLake(BoardGame):
    """Walk to the goal, round the holes.

    Args:
        difficulty: From 1 (3 by 3, at most 3 moves from the goal) to 5 (8 by 8, 12 to 20 moves).
        slippery: Whether two moves in three go sideways, as in Gymnasium. A win cannot then be forced.
        max_turns: By default from 6 to 28 by difficulty, or 50 if slippery. At most 1,000.
        turn_reward: What the moves of a shortest path earn together.
        observation: "text", or "image" to show the lake as a picture.
    """

    _reward_name = "progress"

    def __init__(
        self,
        difficulty: int = 1,
        *,
        slippery: bool = False,
        max_turns: int | None = None,
        turn_reward: float = 0.2,
        observation: Observation = "text",
    ) -> None:
        self._choose_observation(observation)
        self._setting = at_difficulty(difficulty, _SETTINGS)
        self.slippery = validate("slippery", slippery, Switch)
        super().__init__(max_turns, _SLIPPERY_TURNS if slippery else self._setting.turns, turn_reward)
        validate("max_turns", self.max_turns, whole_number(1, _MOST_TURNS))

    def _begin(self) -> str | Message:
        self._puzzle = _lake(self.task, self._setting, self.slippery)
        self._cell = self._puzzle.tiles.index("S")
        self._progress = Progress(self._puzzle.distances[self._cell])
        slips = (
            " The ice is slippery: you go as you chose or to either side, all equally often." if self.slippery else ""
        )
        if self.shows_images:
            rules = (
                f"You are the red disc. Reach the green square in {self.max_turns} moves, and avoid the black holes."
            )
        else:
            rules = f"You are P. Reach G in {self.max_turns} moves, and avoid the holes (H)."
        return self._opening(rules + slips, self._board())

    def _board(self) -> str:
        cells = [tile if tile in "GH" else "." for tile in self._puzzle.tiles]
        cells[self._cell] = "P"
        return draw(cells, self._setting.side)

    def _play(self, reply: str) -> MoveResult:
        direction = read_direction(reply)
        if direction is None:
            return malformed(ASK_DIRECTION)
        well_chosen = True
        if self.slippery:  # a lucky slip earns nothing
            chances = self._chances(self._turns_left)
            well_chosen = chances[direction] >= max(chances.values()) - _NEAR_BEST
        rules = copy.copy(self._puzzle.rules)  # other episodes share the original
        rules.s = self._cell
        rules.np_random = self.np_random
        self._cell, reward, ended, _, _ = rules.step(_ACTIONS[direction])  # type: ignore[no-untyped-call]
        progress = self._progress.reach(self._puzzle.distances.get(self._cell))
        reward_share = progress if well_chosen else 0.0
        if not ended:
            return self._showing(self._board(), reward_share)
        if reward:
            return MoveResult("You reached the goal.", reward_share, won=True)
        return MoveResult("You fell in a hole.", lost=True)

    def _chances(self, later_turns: int) -> dict[str, float]:
        chances = _win_chances(self._puzzle.rules, self.max_turns)[later_turns, self._cell]
        # Rounded, so that the order of a sum does not break a tie differently on another machine.
        return {direction: round(float(chances[action]), 12) for direction, action in _ACTIONS.items()}

    def oracle(self) -> Action:
        if self.slippery:
            chances = self._chances(max(self._turns_left - 1, 0))
            return max(chances, key=chances.__getitem__)
        lake = self._puzzle
        reached = {direction: lake.rules.P[self._cell][action][0][1] for direction, action in _ACTIONS.items()}
        return min(reached, key=lambda direction: lake.distances.get(reached[direction], len(lake.tiles)))

    def random_action(self, rng: np.random.Generator) -> Action:
        return random_direction(rng)


class FrozenLakeV1(EqualWins, FrozenLake):
    """A win that was helped by a slip earns as much as any other."""
