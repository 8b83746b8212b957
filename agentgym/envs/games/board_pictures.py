"""Draws a board that is written as text, for agents that see."""

import functools
from typing import Literal, TypeAlias

import PIL.Image
import PIL.ImageDraw

from agentgym.core.images.image import Image

Observation: TypeAlias = Literal["text", "image"]

_SIDE = 384
_FLOOR = "#eeeeee"
_GOAL = "#3cb44b"
_GROUND = {"#": "#444444", "G": _GOAL, "*": _GOAL, "+": _GOAL}


@functools.lru_cache(maxsize=1024)
def board_picture(board: str) -> Image:
    """Walls are dark grey, goals green, holes black discs, boxes brown squares, and the player a red disc."""
    rows = [line.split() for line in board.split("\n")]
    cell = max(_SIDE // max(len(rows), len(rows[0])), 8)
    picture = PIL.Image.new("RGB", (cell * len(rows[0]), cell * len(rows)))
    pen = PIL.ImageDraw.Draw(picture)
    for row, symbols in enumerate(rows):
        for column, symbol in enumerate(symbols):
            left = column * cell
            top = row * cell
            pen.rectangle((left, top, left + cell, top + cell), _GROUND.get(symbol, _FLOOR), outline="#999999")
            inside = (left + cell / 6, top + cell / 6, left + cell * 5 / 6, top + cell * 5 / 6)
            if symbol in "P+":
                pen.ellipse(inside, "#e6194b")
            elif symbol in "B*":
                pen.rectangle(inside, "#9a6324")
            elif symbol == "H":
                pen.ellipse(inside, "black")
    return Image(picture)
