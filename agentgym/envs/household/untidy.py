"""Draws rooms that are as full and as untidy as ALFWorld's, where a thing may be anywhere."""

import collections
import random
from collections.abc import Sequence

from agentgym.envs.household.commands import kind_of
from agentgym.envs.household.furnishings import APPLIANCES, FULL_ROOM_KINDS, LAMP, LAMP_STANDS, THINGS, RoomKind
from agentgym.envs.household.world import Goal, State

_MISPLACED_SHARE = 0.15
_DOORLESS_SHARE = 0.25  # of the cabinets
_BLOCKED_SHARE = 0.15  # of the empty places that the task does not need


def draw_untidy(rng: random.Random, task_type: str, receptacles: int, things: int) -> tuple[State, Goal]:
    """A room with this many receptacles and things, and a goal in it."""
    room = rng.choice([room for room in FULL_ROOM_KINDS if task_type in room.task_types])
    appliance = APPLIANCES.get(task_type)
    thing = rng.choice([kind for kind in room.things if not appliance or task_type in THINGS[kind].treatments])
    if task_type == "look":
        goal = Goal(task_type, thing, LAMP)
        needed = [rng.choice([stand for stand in LAMP_STANDS if stand in room.receptacles])]
    else:
        goal = Goal(task_type, thing, rng.choice([kind for kind in room.receptacles if kind != appliance]))
        needed = [goal.place, appliance] if appliance else [goal.place]
    homes = [home for home in THINGS[thing].homes if home in room.receptacles and home != goal.place]
    if not homes:
        return draw_untidy(rng, task_type, receptacles, things)
    needed.append(rng.choice(homes))
    places = _furnish(rng, room, needed, receptacles)
    contents = _fill(rng, room, places, goal, things)
    cabinets = [place for place in places if kind_of(place) == "cabinet"]
    spare = [place for place in places if not contents[place] and kind_of(place) not in needed]
    doorless = frozenset(place for place in cabinets if rng.random() < _DOORLESS_SHARE)
    blocked = frozenset(place for place in spare if rng.random() < _BLOCKED_SHARE)
    return State(contents, is_tidy=False, doorless=doorless, blocked=blocked), goal


def _furnish(rng: random.Random, room: RoomKind, needed: Sequence[str], count: int) -> list[str]:
    kinds = list(dict.fromkeys(needed))
    spare = list((collections.Counter(room.receptacles) - collections.Counter(kinds)).elements())
    kinds += rng.sample(spare, min(count - len(kinds), len(spare)))
    return _numbered(kinds)


def _fill(rng: random.Random, room: RoomKind, places: list[str], goal: Goal, count: int) -> dict[str, tuple[str, ...]]:
    copies = rng.randint(2 if goal.task_type == "pick2" else 1, 3)
    others = [kind for kind in room.things if kind != goal.thing]
    kinds = [goal.thing] * copies + rng.choices(others, k=count - copies)
    if goal.place == LAMP:
        kinds.append(LAMP)
    contents: dict[str, list[str]] = {place: [] for place in places}
    for thing in _numbered(kinds):
        contents[_place_for(rng, kind_of(thing), places, goal)].append(thing)
    return {place: tuple(things) for place, things in contents.items()}


def _place_for(rng: random.Random, kind: str, places: list[str], goal: Goal) -> str:
    if kind == LAMP:
        return rng.choice([place for place in places if kind_of(place) in LAMP_STANDS])
    if kind == goal.thing and goal.task_type not in APPLIANCES:  # it would be delivered already
        places = [place for place in places if kind_of(place) != goal.place]
    homes = sorted({kind_of(place) for place in places}.intersection(THINGS[kind].homes))
    if not homes or rng.random() < _MISPLACED_SHARE:
        return rng.choice(places)
    home = rng.choice(homes)
    return rng.choice([place for place in places if kind_of(place) == home])


def _numbered(kinds: Sequence[str]) -> list[str]:
    """Names in the order in which ALFWorld lists them: by kind, and then from the highest number down."""
    counts = collections.Counter(kinds)
    return [f"{kind} {number}" for kind in sorted(counts) for number in range(counts[kind], 0, -1)]
