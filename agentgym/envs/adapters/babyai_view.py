"""What the agent sees in BabyAI, as text or as a picture."""

from typing import Any

import PIL.Image
from numpy.typing import NDArray

from agentgym.core.images.image import Image

PICTURE_KEY = "In the picture you are the red triangle, what you carry is under it, and the cells you see are lit."

_DOOR_STATES = ("an open", "a closed", "a locked")  # in the order of minigrid's numbers
_THINGS = ("door", "key", "ball", "box")


def view_picture(world: Any) -> Image:
    return Image(PIL.Image.fromarray(world.get_frame(agent_pov=True)))


def describe_view(view: NDArray[Any]) -> str:
    """Every thing in view, the nearest first, and the first wall straight ahead and to each side.

    Args:
        view: minigrid's observation, of shape (column, row, 3). The agent is in the middle of the last row, and
            faces the first. A cell holds the numbers of its kind, its colour and its state.
    """
    from minigrid.core.constants import IDX_TO_COLOR, IDX_TO_OBJECT

    columns, rows, _ = view.shape
    things = {}  # by the steps forward and the steps to the right
    walls = []
    for column, cells in enumerate(view.tolist()):
        for row, (kind_number, colour, state) in enumerate(cells):
            place = (rows - 1 - row, column - columns // 2)
            kind = IDX_TO_OBJECT[kind_number]
            if kind == "wall":
                walls.append(place)
            elif kind in _THINGS:
                article = _DOOR_STATES[state] if kind == "door" else "a"
                things[place] = f"{article} {IDX_TO_COLOR[colour]} {kind}"
    carried = things.pop((0, 0), None)
    things |= dict.fromkeys(_first_walls(walls), "a wall")
    lines = [f"You see {things[place]} {_directions(*place)}." for place in sorted(things, key=_distance)]
    if not lines:
        lines.append("You see only the floor.")
    if carried:
        lines.append(f"You carry {carried}.")
    return "\n".join(lines)


def _distance(place: tuple[int, int]) -> int:
    forward, right = place
    return forward + abs(right)


def _first_walls(walls: list[tuple[int, int]]) -> list[tuple[int, int]]:
    ahead = [(forward, right) for forward, right in walls if right == 0]
    on_the_left = [(forward, right) for forward, right in walls if forward == 0 and right < 0]
    on_the_right = [(forward, right) for forward, right in walls if forward == 0 and right > 0]
    return [min(line, key=_distance) for line in (ahead, on_the_left, on_the_right) if line]


def _directions(forward: int, right: int) -> str:
    legs = {"forward": forward, "left": -right, "right": right}
    parts = [f"{steps} {'step' if steps == 1 else 'steps'} {way}" for way, steps in legs.items() if steps > 0]
    return " and ".join(parts)
