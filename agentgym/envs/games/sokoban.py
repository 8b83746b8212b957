"""Push boxes on to goals, in generated rooms or in those of a file."""

import functools
import itertools
import os
import threading
from typing import NamedTuple

import numpy as np

from agentgym.base.errors import ConfigError
from agentgym.core.messages import Action, Message
from agentgym.core.tasks import DEFAULT_HELDOUT, Task, load_tasks
from agentgym.envs.games.board_pictures import Observation
from agentgym.envs.games.boards import ASK_DIRECTION, DIRECTIONS, random_direction, read_direction
from agentgym.envs.games.boxoban import read_levels
from agentgym.envs.games.game import CACHED_PUZZLES, BoardGame, MoveResult, Progress, draw_for, malformed, task_random
from agentgym.envs.games.sokoban_rules import Distances, Position, Room, each_cell, layers, parse_level
from agentgym.envs.options import at_difficulty

_FILE_TURNS = 120


class _Setting(NamedTuple):
    side: int
    walls: int
    boxes: int
    moves: range
    turns: int


_SETTINGS = (
    _Setting(4, 2, 1, range(1, 4), 6),
    _Setting(4, 2, 1, range(4, 9), 14),
    _Setting(5, 5, 2, range(6, 15), 24),
    _Setting(6, 9, 2, range(14, 25), 38),
    _Setting(6, 11, 3, range(20, 33), 50),
)


@functools.lru_cache(CACHED_PUZZLES)
def _generate(task: Task, setting: _Setting) -> tuple[Room, Position]:
    """A random room, and a start that the solver has found to be a chosen number of moves from a win."""
    rng = task_random("Sokoban", task)
    side = setting.side
    cells = [1 << row * (side + 1) + column for row in range(side) for column in range(side)]

    def layout() -> tuple[int, int]:
        floor = rng.sample(cells, len(cells) - setting.walls)
        return sum(floor), sum(floor[: setting.boxes])

    moves = rng.choice(setting.moves)
    while True:
        room = Room(side, side, *draw_for("Sokoban", task, layout))
        layer = next(itertools.islice(layers(room), moves, None), {})
        if starts := sorted(boxes for boxes in layer if not boxes & room.goals):
            boxes = rng.choice(starts)
            return room, Position(rng.choice(list(each_cell(layer[boxes]))), boxes)


_solve_generated = functools.lru_cache(CACHED_PUZZLES)(Distances)
_solve_large = functools.lru_cache(32)(Distances)
# Episodes of one level then share a search, and the event loop has one busy thread to take turns with.
_one_search_at_a_time = threading.Lock()


class Sokoban(BoardGame):
    """Push every box on to a goal. A box cannot be pulled, so a wrong push can lose the game.

    Args:
        difficulty: From 1 (the default: one box, at most 3 moves) to 5 (three boxes, 20 to 32 moves).
        data: A file of levels in Boxoban's notation, or a folder of such files, to play in place of generated ones.
        heldout: The share of `data` to hold out, by default a tenth, or a second file or folder to hold out whole.
        max_turns: By default from 6 to 50 by difficulty, or 120 with `data`.
        turn_reward: What the moves of a shortest solution earn together. At 0, only the oracle searches.
        observation: "text", or "image" to show the room as a picture.
    """

    _reward_name = "progress"

    def __init__(
        self,
        difficulty: int | None = None,
        *,
        data: str | os.PathLike[str] | None = None,
        heldout: float | str | os.PathLike[str] | None = None,
        max_turns: int | None = None,
        turn_reward: float = 0.2,
        observation: Observation = "text",
    ) -> None:
        self._choose_observation(observation)
        self._setting: _Setting | None = None
        if data is None:
            if heldout is not None:
                raise ConfigError("heldout divides the levels of a file. Give data too, or leave it out.")
            self._setting = at_difficulty(1 if difficulty is None else difficulty, _SETTINGS)
        elif difficulty is not None:
            raise ConfigError("difficulty is for generated levels, and data replaces them. Give only one.")
        else:
            heldout = DEFAULT_HELDOUT if heldout is None else heldout
            held = heldout if isinstance(heldout, int | float) else read_levels(heldout)
            self.tasks = load_tasks(read_levels(data), heldout=held)
            self.blocking = True  # a search can take seconds
        super().__init__(max_turns, self._setting.turns if self._setting else _FILE_TURNS, turn_reward)

    def _begin(self) -> str | Message:
        level = _generate(self.task, self._setting) if self._setting else parse_level(self.task.prompt.split("\n"))
        self._puzzle, self._position = level
        self._distances: Distances | None = None
        self._progress = Progress(self._distance(self._position) if self.turn_reward else None)
        if self.shows_images:
            rules = (
                f"You are the red disc. Push each brown box on to a green goal in {self.max_turns} moves. "
                "The dark squares and the edge are walls."
            )
        else:
            rules = (
                f"You are P. Push each box (B) on to a goal (G) in {self.max_turns} moves. # and the edge are walls, "
                "* is a box on a goal, + is you on one."
            )
        return self._opening(rules, self._puzzle.draw(self._position))

    def _distance(self, position: Position) -> int | None:
        if self._distances is None:
            if self._setting:
                self._distances = _solve_generated(self._puzzle)
            else:
                with _one_search_at_a_time:
                    self._distances = _solve_large(self._puzzle)
        return self._distances.of(position)

    def _play(self, reply: str) -> MoveResult:
        direction = read_direction(reply)
        if direction is None:
            return malformed(ASK_DIRECTION)
        room = self._puzzle
        self._position = position = room.move(self._position, direction)
        reward_share = self._progress.reach(self._distance(position)) if self.turn_reward else 0.0
        if position.boxes == room.goals:
            return MoveResult("Solved.", reward_share, won=True)
        if position.boxes & ~room.live:
            return MoveResult("A box can no longer reach a goal.", lost=True)
        return self._showing(room.draw(position), reward_share)

    def oracle(self) -> Action:
        distances = {move: self._distance(self._puzzle.move(self._position, move)) for move in DIRECTIONS}
        winning = {move: distance for move, distance in distances.items() if distance is not None}
        return min(winning, key=winning.__getitem__, default="up")

    def random_action(self, rng: np.random.Generator) -> Action:
        return random_direction(rng)
