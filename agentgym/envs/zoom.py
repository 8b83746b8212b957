"""A generated visual task: find a card by its colour, and zoom in to read the number on it."""

import functools
import random
from typing import Any, NamedTuple

import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

from agentgym.base.errors import ConfigError
from agentgym.base.seeds import derive_seed
from agentgym.core.images.image import Image
from agentgym.core.messages import Action, Message, ToolCall
from agentgym.core.tasks import Task, Tasks
from agentgym.envs.games.game import split_of
from agentgym.envs.options import at_difficulty
from agentgym.gym.tool_env import ToolEnv
from agentgym.gym.tools import tool
from agentgym.rewards import number

_SIDE = 256
"""Of the whole picture and of each close-up, in pixels."""
_MAGNIFICATION = 16  # in the whole picture a digit is two pixels high
_GRIDS = ((1, 2), (2, 2), (2, 3), (3, 3), (4, 4))
_COLOURS = {
    "red": "#e02020",
    "green": "#20a040",
    "blue": "#2040e0",
    "yellow": "#f5e020",
    "purple": "#8020c0",
    "orange": "#ff8c10",
}
_TASKS = 2500


class _Card(NamedTuple):
    colour: str
    number: int


@functools.cache
def _tasks(rows: int, columns: int) -> Tasks:
    """A number is the answer in one split only, so a held-out answer has to be read and cannot be recalled."""
    tasks = []
    for index in range(_TASKS):
        rng = random.Random(derive_seed("Zoom", rows, columns, index))
        count = rows * columns
        wanted, *others = rng.sample(list(_COLOURS), len(_COLOURS))
        colours = [wanted, *(others[card % len(others)] for card in range(count - 1))]
        rng.shuffle(colours)
        cards = list(map(_Card, colours, rng.sample(range(100, 1000), count)))
        answer = cards[colours.index(wanted)].number
        fields = {"answer": answer, "cards": cards, "colour": wanted}
        tasks.append(Task(index, f"What number is on the {wanted} card?", fields, split_of("Zoom", answer)))
    return Tasks(tasks)


def _draw_label(card: _Card) -> PIL.Image.Image:
    picture = PIL.Image.new("RGB", (_SIDE, _SIDE), _COLOURS[card.colour])
    pen = PIL.ImageDraw.Draw(picture)
    pen.rectangle((_SIDE / 4, _SIDE / 3, _SIDE * 3 / 4, _SIDE * 2 / 3), "white")
    pen.text((_SIDE / 2, _SIDE / 2), str(card.number), "black", PIL.ImageFont.load_default(52), anchor="mm")
    return picture


@functools.lru_cache(maxsize=1024)
def _close_up(card: _Card) -> Image:
    return Image(_draw_label(card))


@functools.lru_cache(maxsize=1024)
def _whole_picture(cards: tuple[_Card, ...], columns: int) -> Image:
    width = _SIDE // columns
    height = _SIDE // (len(cards) // columns)
    picture = PIL.Image.new("RGB", (_SIDE, _SIDE), "white")
    for index, card in enumerate(cards):
        left = index % columns * width
        top = index // columns * height
        picture.paste(_COLOURS[card.colour], (left + 4, top + 4, left + width - 4, top + height - 4))
        label = _draw_label(card).reduce(_MAGNIFICATION)
        picture.paste(label, (left + (width - label.width) // 2, top + (height - label.height) // 2))
    return Image(picture)


class Zoom(ToolEnv):
    """The agent sees a grid of coloured cards, whose numbers are too small to read without the `zoom` tool.

    Args:
        difficulty: From 1 (two cards) to 5 (a grid of 4 by 4). The default is 2, which has four cards.
        max_turns: By default 2, which is one look and the answer. With more, the agent can try several cards.
    """

    shows_images = True

    def __init__(self, difficulty: int = 2, *, max_turns: int = 2, **options: Any) -> None:
        self._rows, self._columns = at_difficulty(difficulty, _GRIDS)
        if options.keys() & {"data", "heldout"}:
            raise ConfigError("Zoom makes its own tasks. For a task file, name your own environment.")
        super().__init__(**{"reward": number, "max_calls": 1, **options}, max_turns=max_turns)
        if self.max_turns < 2:
            raise ConfigError("Zoom cannot be solved in one turn. Give max_turns=2 or more.")
        self.tasks = _tasks(self._rows, self._columns)

    def setup(self, task: Task) -> Message:
        self._has_seen_it = False
        return Message("user", task.prompt, images=[_whole_picture(tuple(task["cards"]), self._columns)])

    @tool
    def zoom(self, row: int, column: int) -> Image | str:
        """Look closely at a card. The top left one is in row 1 and column 1."""
        if not (1 <= row <= self._rows and 1 <= column <= self._columns):
            return f"The rows go from 1 to {self._rows}, and the columns from 1 to {self._columns}."
        card = self.task["cards"][(row - 1) * self._columns + column - 1]
        self._has_seen_it |= card.colour == self.task["colour"]
        return _close_up(card)

    def oracle(self) -> Action:
        if self._has_seen_it:
            return str(self.task["answer"])
        place = [card.colour for card in self.task["cards"]].index(self.task["colour"])
        row, column = divmod(place, self._columns)
        return ToolCall("zoom", {"row": row + 1, "column": column + 1})
