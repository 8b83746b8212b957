"""`BabyAI-v0`: the levels of BabyAI (arXiv 1810.08272), from the minigrid package."""

import functools
import importlib
import os
import re
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator

from agentgym.base.errors import ConfigError, require_extra, suggest
from agentgym.base.validation import validate
from agentgym.core.messages import Action, Message, observation_info
from agentgym.core.tasks import Task
from agentgym.envs.adapters.babyai_bot import Adviser
from agentgym.envs.adapters.babyai_view import PICTURE_KEY, describe_view, view_picture
from agentgym.envs.adapters.seeding import seed_in_split
from agentgym.envs.games.board_pictures import Observation
from agentgym.envs.games.moves import committed, spoken
from agentgym.gym.env import Env, Start, Step, not_running

MOVES = ("turn left", "turn right", "go forward", "pick up", "drop", "toggle")
"""In the order of minigrid's action numbers."""

_NO_MOVE = 6  # minigrid's "done", which only uses up a step
_ASK_MOVE = "Reply with one move: turn left, turn right, go forward, pick up, drop or toggle."
_RULES = (
    "The moves pick up, drop and toggle act on the cell in front of you. Toggle opens or closes a door, and a locked "
    "door needs you to carry the key of its colour. To go to a thing, stand next to it and face it. "
    "Directions in the mission are as seen from where you start."
)

_WORDS = ("left", "right", "forward", "pick", "drop", "toggle")
_IN_A_DESCRIPTION = r"(?<!step )(?<!steps )(?<!my )(?<!your )(?<!the )(?<!all )(?<!'s )"
_VERB = r"(?:turn|go|move)[ _]|turn to (?:the|my|your) |(?:^|(?<=: )|(?<=>)|(?<=take a ))step (?=forward)"
_MOVE = rf"\b(?a:{_VERB}|{_IN_A_DESCRIPTION})(?a:(left|right|forward|pick(?=[ _]?up)|drop|toggle))"
_MOVE += r"(?:[ _]?up|s)?\b"
_PLAN = re.compile(rf"{_MOVE}(?:(?:[ ,]|then|and|to){{1,12}}{_MOVE})*", re.IGNORECASE)


def read_move(reply: str) -> int | None:
    """The number of the move that a reply commits to. Of a plan of several moves, it is the first."""
    mention = committed(_PLAN.finditer(spoken(reply)))
    return _WORDS.index(mention[1].lower()) if mention else None


@functools.cache
def _level_ids() -> dict[str, str]:
    """Each level's id in minigrid, by its name. Of several versions, it is the newest."""
    require_extra("babyai", "BabyAI-v0", "minigrid")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # or else importing minigrid prints pygame's greeting
    importlib.import_module("minigrid")
    specs = [spec for spec in gymnasium.registry.values() if spec.id.startswith("BabyAI-")]
    specs.sort(key=lambda spec: (spec.name, spec.version))
    return {spec.name.removeprefix("BabyAI-"): spec.id for spec in specs}


def _find_level(level: str) -> str:
    ids = _level_ids()
    if level in ids:
        return ids[level]
    if level.startswith("BabyAI-") and level in gymnasium.registry:
        return level
    raise ConfigError(f'BabyAI has no level "{level}". {suggest(level.removeprefix("BabyAI-"), ids)}')


def _start_level(level_id: str, seed: int) -> Any:
    """Always a new object, since some levels keep state from one reset to the next."""
    spec = gymnasium.registry[level_id]
    make: Callable[..., Any] = load_env_creator(str(spec.entry_point))
    world = make(**spec.kwargs)
    world.reset(seed=seed)
    return world


@functools.lru_cache(maxsize=16_384)
def _seed(level_id: str, task: Task) -> int:
    def content(seed: int) -> str:
        """Without the agent's place, so that walking about in a training task cannot lead to a held-out one."""
        world = _start_level(level_id, seed)
        return f"{world.mission} {world.grid.encode().tolist()}"

    return seed_in_split(level_id, task, content)


class BabyAI(Env):
    """Carry out a mission in a grid of rooms. The reward is minigrid's own, which is higher for a quicker win.

    Args:
        level: A name such as "PutNextLocal", or a whole id of minigrid's such as "BabyAI-UnlockPickup-v0".
        observation: "text" describes what the agent sees, and "image" shows it as a picture.
    """

    replayable = True

    def __init__(self, level: str = "GoToLocal", observation: Observation = "text") -> None:
        self.level = _find_level(str(level))
        self.shows_images = validate("observation", observation, Observation) == "image"
        if os.environ.get("BABYAI_DONE_ACTIONS"):
            raise ConfigError('BABYAI_DONE_ACTIONS makes a win need the move "done", which BabyAI-v0 lacks. Unset it.')
        self._running = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        _, info = super().reset(seed=seed, options=options)
        level_seed = _seed(self.level, self.task)
        self._world = _start_level(self.level, level_seed)
        self._adviser = Adviser(functools.partial(_start_level, self.level, level_seed))
        self._moves: list[int] = []
        self._running = True
        rules = f"{_RULES} {PICTURE_KEY}" if self.shows_images else _RULES
        first = self._showing(self._world.gen_obs(), f"{rules}\nYour mission: {self._world.mission}.", _ASK_MOVE)
        return first.content, info | {"level_seed": level_seed} | observation_info([first])

    def step(self, action: Action) -> Step:
        if not self._running:
            raise not_running()
        move = read_move(Message.from_action(action).text)
        self._moves.append(_NO_MOVE if move is None else move)
        view, reward, terminated, out_of_steps, _ = self._world.step(self._moves[-1])
        reward = float(reward)
        won = reward > 0
        if terminated:
            shown = Message("user", "You have completed the mission." if won else "You have failed the mission.")
        elif move is None:
            shown = Message("user", _ASK_MOVE, error="malformed")
        else:
            shown = self._showing(view, after=_ASK_MOVE if self.shows_images else "")
        info = observation_info([shown])
        if terminated or out_of_steps:
            self._running = False
            info |= {"outcome_rewards": {"outcome": reward}, "success": won}
        return shown.content, reward, terminated, out_of_steps and not terminated, info

    def _showing(self, view: dict[str, Any], before: str = "", after: str = "") -> Message:
        description = "" if self.shows_images else describe_view(view["image"])
        text = "\n".join(filter(None, [before, description, after]))
        return Message("user", text, images=[view_picture(self._world)] if self.shows_images else ())

    def oracle(self) -> Action:
        """The advice of BabyAI's bot, which has followed every move so far."""
        if not self._running:
            raise not_running()
        if self.level.startswith("BabyAI-KeyInBox-"):
            raise NotImplementedError("KeyInBox has no oracle, since BabyAI's bot never opens a box.")
        move = self._adviser.advise(self._moves)
        return "I cannot finish this." if move is None else MOVES[move]

    def random_action(self, rng: np.random.Generator) -> Action:
        return MOVES[rng.integers(len(MOVES))]
