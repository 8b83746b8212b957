"""A player that knows where things are usually kept, but not where they are: it searches as an agent must."""

from agentgym.envs.household.commands import Command, kind_of
from agentgym.envs.household.furnishings import APPLIANCES, CLOSABLE, LAMP, LAMP_STANDS, THINGS
from agentgym.envs.household.world import Goal, State, delivered, is_ready

_NUMEROUS = ("cabinet", "drawer")


def next_command(state: State, goal: Goal) -> Command:
    """A command that brings the goal nearer, from any state that is not yet won."""
    held = state.held
    destination = _destination(state, goal)
    if not held:
        finished = destination if goal.task_type == "pick2" else ""
        if found := _recall(state, goal.thing, skip=finished):
            return _reach_into(state, found[1]) or Command("take", *found)
        # Nothing starts where the goal wants it.
        return _search(state, tuple(home for home in THINGS[goal.thing].homes if home != goal.place))
    if kind_of(held) != goal.thing:
        return _reach_into(state, state.at) or Command("put", held, state.at)
    if not is_ready(state, goal, held):
        appliance = f"{APPLIANCES[goal.task_type]} 1"
        return Command(goal.task_type, held, appliance) if state.at == appliance else Command("go", appliance)
    if goal.task_type != "look":
        return _reach_into(state, destination) or Command("put", held, destination)
    if found := _recall(state, LAMP):
        return _reach_into(state, found[1]) or Command("use", found[0])
    return _search(state, LAMP_STANDS)


def _destination(state: State, goal: Goal) -> str:
    counts = delivered(state, goal)  # none start there, so the agent has seen every one
    return max(sorted(counts), key=lambda place: (counts[place], bool(state.held) and place == state.at), default="")


def _recall(state: State, kind: str, skip: str = "") -> tuple[str, str] | None:
    """A thing of this kind that has been seen, and its place. One within reach comes first."""
    for place in (state.at, *state.contents):
        if place in state.seen and place != skip:
            for thing in state.contents[place]:
                if kind_of(thing) == kind:
                    return thing, place
    return None


def _reach_into(state: State, place: str) -> Command | None:
    if state.at != place:
        return Command("go", place)
    return Command("open", place) if state.shut else None


def _search(state: State, kinds: tuple[str, ...]) -> Command:
    """Open places come first, since each takes one turn and not two.

    In a tidy room only these kinds of place are searched. In an untidy one all are, with the numerous ones last.
    """
    unseen = [place for place in state.contents if place not in state.seen]
    if state.is_tidy:
        unseen = [place for place in unseen if kind_of(place) in kinds]
    else:
        unseen.sort(key=lambda place: kind_of(place) in _NUMEROUS)
    if state.at in unseen:
        return Command("open", state.at)
    return Command("go", min(unseen, key=lambda place: kind_of(place) in CLOSABLE))
