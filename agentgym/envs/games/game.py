"""What the games share: counting turns, naming rewards, and keeping held-out puzzles out of training."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from agentgym.base.seeds import derive_fraction, derive_seed
from agentgym.base.validation import validate, whole_number
from agentgym.core.images.image import Image
from agentgym.core.messages import Action, Message, observation_info
from agentgym.core.tasks import Split, Task
from agentgym.envs.games.board_pictures import Observation, board_picture
from agentgym.envs.games.boards import WHICH_WAY
from agentgym.envs.turn_rewards import EqualWins, check_total
from agentgym.gym.env import Env, Info, Start, Step, not_running

T = TypeVar("T")

CACHED_PUZZLES = 512
_HELDOUT_SHARE = 0.2


@dataclass(slots=True)
class MoveResult:
    """What came of a reply."""

    text: str
    reward_share: float = 0.0
    """The share of `turn_reward` that the move earned."""
    won: bool = False
    lost: bool = False
    error: str | None = None
    image: Image | None = None


def malformed(advice: str) -> MoveResult:
    """The answer to a reply that holds no move. It costs a turn."""
    return MoveResult(advice, error="malformed")


class Game(Env):
    """One move a turn, until the game is won, lost or out of turns. Write `_begin` and `_play`."""

    blocking = False
    replayable = True
    shared = ("_puzzle",)
    _reward_name: str
    """The name under which the game's turn reward is recorded."""

    def __init__(self, max_turns: int | None, usual_turns: int, turn_reward: float) -> None:
        self.max_turns = usual_turns if max_turns is None else validate("max_turns", max_turns, whole_number(1))
        self.turn_reward = check_total("turn_reward", turn_reward, allow_negative=not isinstance(self, EqualWins))
        self._reward_total = self.turn_reward
        self._turns_left = 0

    def _begin(self) -> str | Message:
        """Set up `self.task` and return the prompt."""
        raise NotImplementedError

    def _play(self, reply: str) -> MoveResult:
        """Make the reply's move. Its turn is already counted."""
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        _, info = super().reset(seed=seed, options=options)
        self._turns_left = self.max_turns
        first = self._begin()
        return (first, info) if isinstance(first, str) else (first.content, info | observation_info([first]))

    def step(self, action: Action) -> Step:
        if not self._turns_left:
            raise not_running()
        reply = action if isinstance(action, str) else Message.from_action(action).text
        self._turns_left -= 1
        result = self._play(reply)
        earned = self.turn_reward * result.reward_share
        shown = Message("user", result.text, error=result.error, images=[result.image] if result.image else ())
        info: Info = {**observation_info([shown]), "turn_rewards": {self._reward_name: earned}}
        # Running out of turns is a loss by the game's own rules, so it terminates and does not truncate.
        if result.won or result.lost or not self._turns_left:
            self._turns_left = 0
            info |= {"outcome_rewards": {"outcome": float(result.won)}, "success": result.won}
        return result.text, earned + result.won, not self._turns_left, False, info


class BoardGame(Game):
    """A walk on a board, which the agent is shown as text or as a picture."""

    def _choose_observation(self, observation: Observation) -> None:
        self.shows_images = validate("observation", observation, Observation) == "image"

    def _opening(self, rules: str, board: str) -> str | Message:
        if not self.shows_images:
            return f"{rules}\n{board}\n{WHICH_WAY}"
        return Message("user", f"{rules}\n{WHICH_WAY}", images=[board_picture(board)])

    def _showing(self, board: str, reward_share: float) -> MoveResult:
        if not self.shows_images:
            return MoveResult(board, reward_share)
        return MoveResult(WHICH_WAY, reward_share, image=board_picture(board))


class Progress:
    """Pays for getting nearer to a win than ever before, so a whole episode earns at most 1 and a circle nothing."""

    def __init__(self, distance: int | None) -> None:
        self._first = self._least = distance or 0

    def reach(self, distance: int | None) -> float:
        if distance is None or distance >= self._least:
            return 0.0
        gained = self._least - distance
        self._least = distance
        return gained / self._first


def split_of(game: str, content: object) -> Split:
    """The only split in which this content may appear. Its `repr` must be the same in every process."""
    return "heldout" if derive_fraction(game, repr(content)) < _HELDOUT_SHARE else "train"


def task_random(game: str, task: Task) -> random.Random:
    """A generator that depends on the task alone, so that its puzzle is the same whatever the seed."""
    return random.Random(derive_seed(game, task.id))


def draw_for(game: str, task: Task, draw: Callable[[], T]) -> T:
    """The first draw that belongs in the task's split.

    Games draw in this way the part of a puzzle that play does not change, such as its walls. No position of a
    held-out puzzle can then turn up in the middle of a training episode.
    """
    while True:
        content = draw()
        if split_of(game, content) == task.split:
            return content
