"""Generates a room and its goal from a task's id."""

import collections
import functools
import random
from collections.abc import Iterable
from typing import NamedTuple

from agentgym.base.seeds import derive_fraction, derive_seed
from agentgym.core.tasks import Split
from agentgym.envs.household.commands import kind_of
from agentgym.envs.household.furnishings import APPLIANCES, LAMP, LAMP_STANDS, ROOM_KINDS, THINGS, RoomKind
from agentgym.envs.household.planner import next_command
from agentgym.envs.household.untidy import draw_untidy
from agentgym.envs.household.world import Goal, State, apply, is_won

_HELDOUT_SHARE = 0.25


class Level(NamedTuple):
    receptacles: tuple[int, int]
    """The fewest and the most."""
    things: int
    turns: int


LEVELS = {
    1: Level((3, 4), 3, 15),
    2: Level((5, 7), 7, 20),
    3: Level((8, 12), 14, 30),
    4: Level((13, 19), 24, 40),
    5: Level((20, 32), 40, 50),
}


@functools.lru_cache(maxsize=2048)
def generate(task_id: str, split: Split, task_type: str, difficulty: int, is_tidy: bool) -> tuple[State, Goal]:
    """A puzzle that the planner solves in time. A hash of its content decides which split may have it."""
    rng = random.Random(derive_seed("Household", task_id, task_type, difficulty))
    level = LEVELS[difficulty]
    while True:
        if is_tidy:
            state, goal = _draw(rng, task_type, level)
        else:
            state, goal = draw_untidy(rng, task_type, rng.randint(*level.receptacles), level.things)
        heldout = derive_fraction("Household", *goal, str(state.contents)) < _HELDOUT_SHARE
        if heldout == (split == "heldout") and _solved_in(level.turns, state, goal):
            return state, goal


def _draw(rng: random.Random, task_type: str, level: Level) -> tuple[State, Goal]:
    room = rng.choice([room for room in ROOM_KINDS if task_type in room.task_types])
    appliance = APPLIANCES.get(task_type)
    thing = rng.choice([kind for kind in room.things if not appliance or task_type in THINGS[kind].treatments])
    homes = [home for home in THINGS[thing].homes if home in room.receptacles]
    if task_type == "look":
        goal = Goal(task_type, thing, LAMP)
        needed = [rng.choice(homes), rng.choice([stand for stand in LAMP_STANDS if stand in room.receptacles])]
    elif len(homes) < 2:  # this room has nowhere else to put it
        return _draw(rng, task_type, level)
    else:
        goal = Goal(task_type, thing, rng.choice([home for home in homes if home != appliance]))
        needed = [goal.place, rng.choice([home for home in homes if home != goal.place])]
    places = _furnish(rng, room, [*needed, appliance] if appliance else needed, rng.randint(*level.receptacles))
    return State(_fill(rng, room, places, goal, level.things)), goal


def _furnish(rng: random.Random, room: RoomKind, needed: Iterable[str], count: int) -> list[str]:
    kinds = collections.Counter(dict.fromkeys(needed, 1))
    spare = collections.Counter(room.receptacles) - kinds
    while spare and kinds.total() < count:
        added = collections.Counter([rng.choice(list(spare))])
        kinds += added
        spare -= added
    return [f"{kind} {number}" for kind in sorted(kinds) for number in range(1, kinds[kind] + 1)]


def _fill(rng: random.Random, room: RoomKind, places: list[str], goal: Goal, count: int) -> dict[str, tuple[str, ...]]:
    spots = {kind: [place for place in places if kind_of(place) in THINGS[kind].homes] for kind in room.things}
    spots[goal.thing] = [place for place in spots[goal.thing] if kind_of(place) != goal.place]
    kinds = [goal.thing] * (2 if goal.task_type == "pick2" else 1)
    kinds += rng.choices([kind for kind in room.things if spots[kind]], k=count - len(kinds))
    if goal.place == LAMP:
        spots[LAMP] = [place for place in places if kind_of(place) in LAMP_STANDS]
        kinds.append(LAMP)
    contents: dict[str, list[str]] = {place: [] for place in places}
    for kind, copies in sorted(collections.Counter(kinds).items()):
        # Numbered in order of place, so that no puzzle is another one renumbered.
        for number, place in enumerate(sorted(rng.choices(spots[kind], k=copies)), 1):
            contents[place].append(f"{kind} {number}")
    return {place: tuple(things) for place, things in contents.items()}


def _solved_in(turns: int, state: State, goal: Goal) -> bool:
    for _ in range(turns):
        state = apply(state, next_command(state, goal))
        if is_won(state, goal):
            return True
    return False
