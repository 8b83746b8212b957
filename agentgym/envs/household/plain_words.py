"""Says what happens in a room in few words, and explains why a command cannot be carried out."""

from collections.abc import Sequence

from agentgym.envs.household.commands import Command, kind_of
from agentgym.envs.household.furnishings import APPLIANCES, LAMP, THINGS
from agentgym.envs.household.world import Goal, State

_RULES = (
    "Reply with one command: go to PLACE, open PLACE, take THING from PLACE, put THING in/on PLACE, "
    "clean THING with sinkbasin 1, heat THING with microwave 1, cool THING with fridge 1, use desklamp 1. "
    "Go to a place before you act there. You can hold one thing."
)
_ADJECTIVES = {"clean": "clean", "heat": "hot", "cool": "cool"}


class PlainWords:
    def opening(self, state: State, goal: Goal) -> str:
        return f"{_RULES}\n{_room(state)}\nYour task is to: {_goal(goal)}."

    def result(self, state: State, command: Command) -> str:
        """What the agent is told of a command, given the state after it."""
        verb, target, place = command
        match verb:
            case "go" | "open":
                return _place(state)
            case "close" | "clean" | "heat" | "cool":
                return f"You {verb} the {target}."
            case "take":
                return f"You pick up the {target}."
            case "put":
                return f"You put the {target} in/on the {place}."
            case "use":
                return f"The {target} is on."
            case "examine" if target == state.at:
                return _place(state)
            case "examine":
                marks = [word for treatment, word in _ADJECTIVES.items() if (treatment, target) in state.treated]
                return f"The {target} is {' and '.join(marks) or 'as you found it'}."
            case "inventory":
                carried = f"the {state.held}" if state.held else "nothing"
                return f"You are carrying {carried}."
            case _:
                return _room(state)

    def why_not(self, state: State, command: Command) -> str:
        """The reason that a command is not admissible. It gives away nothing that the agent has not seen."""
        return f"Nothing happens. {_obstacle(state, command)}"


def _goal(goal: Goal) -> str:
    if goal.task_type == "look":
        return f"look at some {goal.thing} under the {goal.place} (hold it and use the lamp)"
    if goal.task_type == "pick2":
        return f"put two {goal.thing} in one {goal.place}"
    adjective = _ADJECTIVES.get(goal.task_type)
    wanted = f"a {adjective} {goal.thing}" if adjective else f"some {goal.thing}"
    return f"put {wanted} in {goal.place}"


def _room(state: State) -> str:
    where = f"at the {state.at}" if state.at else "in the middle of a room"
    return f"You are {where}. Places: {_listed(list(state.contents))}."


def _place(state: State) -> str:
    if state.shut:
        return f"The {state.at} is closed."
    return f"{'In' if state.at in state.opened else 'On'} the {state.at}, you see {_listed(state.in_view)}."


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names) or "nothing"


def _obstacle(state: State, command: Command) -> str:
    verb, target, place = command
    if verb in ("go", "open", "close") or (verb == "examine" and target in state.contents):
        place = target
    if place and not any(_names(place, name) for name in state.contents):
        return f"There is no place called {place}."
    if verb == "go":
        return "You are there already."
    if place and not _names(place, state.at):
        return f"Go to the {place} first."
    if verb in ("open", "close"):
        if not state.at_door:
            return "It has no door."
        return f"It is {'closed' if state.shut else 'open'} already."
    if verb in ("put", "examine", *APPLIANCES) and not _names(target, state.held):
        return f"You are not holding the {target}."
    if verb in APPLIANCES:
        if verb in THINGS[kind_of(state.held)].treatments:
            return f"That takes a {APPLIANCES[verb]}."
        return f"You cannot {verb} that."
    if verb not in ("put", "take", "use"):
        return f"You cannot {verb} here."
    if state.shut:
        return f"The {state.at} is closed."
    if not any(_names(target, thing) for thing in state.in_view):
        return f"You see no {target} here."
    if verb == "take" and kind_of(target) != LAMP:
        return f"Put down the {state.held} first."
    return f"You cannot {verb} that."


def _names(written: str, name: str) -> bool:
    return written in (name, kind_of(name))
