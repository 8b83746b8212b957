"""The rules: which commands a state admits, what they do, and how far the goal has been reached."""

from collections.abc import Mapping
from typing import NamedTuple

from agentgym.envs.household.commands import Command, kind_of
from agentgym.envs.household.furnishings import APPLIANCES, CLOSABLE, LAMP, THINGS

_LAMP_NAME = f"{LAMP} 1"
_UNDOES = {"heat": "cool", "cool": "heat"}


class Goal(NamedTuple):
    task_type: str
    thing: str
    place: str
    """A kind of receptacle, or the lamp."""


class State(NamedTuple):
    """Never changed in place, so forks share it."""

    contents: Mapping[str, tuple[str, ...]]
    """What each receptacle holds."""
    at: str = ""
    held: str = ""
    lit: bool = False
    opened: frozenset[str] = frozenset()
    treated: frozenset[tuple[str, str]] = frozenset()
    """Pairs such as ("heat", "egg 1")."""
    seen: frozenset[str] = frozenset()
    """The receptacles that the agent has looked into. Only it moves things, so it knows what they hold."""
    is_tidy: bool = True
    """Whether every thing began in one of the places where its kind is usually kept."""
    doorless: frozenset[str] = frozenset()
    """The receptacles that have no door, although others of their kind do."""
    blocked: frozenset[str] = frozenset()
    """The receptacles that cannot be reached. They hold nothing."""

    @property
    def at_door(self) -> bool:
        return kind_of(self.at) in CLOSABLE and self.at not in self.doorless

    @property
    def shut(self) -> bool:
        """Whether the agent stands at a closed receptacle."""
        return self.at_door and self.at not in self.opened

    @property
    def in_view(self) -> tuple[str, ...]:
        return self.contents[self.at] if self.at and not self.shut else ()


def admissible(state: State) -> dict[str, Command]:
    """The commands that can be given now, by their wording."""
    at = state.at
    held = state.held
    commands = {f"go to {place}": Command("go", place) for place in state.contents if place != at}
    if state.at_door:
        verb = "open" if state.shut else "close"
        commands[f"{verb} {at}"] = Command(verb, at)
    for thing in state.in_view:
        if thing == _LAMP_NAME:
            commands[f"use {thing}"] = Command("use", thing)
        elif not held:
            commands[f"take {thing} from {at}"] = Command("take", thing, at)
    if held:
        if not state.shut:
            commands[f"put {held} in/on {at}"] = Command("put", held, at)
        for verb in THINGS[kind_of(held)].treatments:
            if APPLIANCES[verb] == kind_of(at):
                commands[f"{verb} {held} with {at}"] = Command(verb, held, at)
        commands[f"examine {held}"] = Command("examine", held)
    if at:
        commands[f"examine {at}"] = Command("examine", at)
    return commands | {"look": Command("look"), "inventory": Command("inventory")}


def apply(state: State, command: Command) -> State:
    """The state after an admissible command."""
    verb, target, place = command
    match verb:
        case "go" if target in state.blocked:
            return state._replace(seen=state.seen | {target})
        case "go":
            return _having_looked(state._replace(at=target))
        case "open":
            return _having_looked(state._replace(opened=state.opened | {target}))
        case "close":
            return state._replace(opened=state.opened - {target})
        case "take":
            left = tuple(thing for thing in state.contents[place] if thing != target)
            return state._replace(held=target, contents={**state.contents, place: left})
        case "put":
            return state._replace(held="", contents={**state.contents, place: (*state.contents[place], target)})
        case "clean" | "heat" | "cool":
            return state._replace(treated=state.treated - {(_UNDOES.get(verb), target)} | {(verb, target)})
        case "use":
            return state._replace(lit=True)
        case _:
            return state


def _having_looked(state: State) -> State:
    return state if state.shut else state._replace(seen=state.seen | {state.at})


def is_ready(state: State, goal: Goal, thing: str) -> bool:
    """Whether a thing is of the kind asked for, and as clean, hot or cool as asked."""
    return kind_of(thing) == goal.thing and (
        goal.task_type not in APPLIANCES or (goal.task_type, thing) in state.treated
    )


def delivered(state: State, goal: Goal) -> dict[str, int]:
    """How many ready things each receptacle of the goal's kind holds."""
    return {
        place: sum(is_ready(state, goal, thing) for thing in things)
        for place, things in state.contents.items()
        if kind_of(place) == goal.place
    }


def is_won(state: State, goal: Goal) -> bool:
    if goal.task_type == "look":
        return state.lit and _LAMP_NAME in state.in_view and is_ready(state, goal, state.held)
    return max(delivered(state, goal).values()) >= (2 if goal.task_type == "pick2" else 1)


def subgoals(state: State, goal: Goal) -> dict[str, bool]:
    """The stages that every solution passes through, and whether each holds now."""
    holding = kind_of(state.held) == goal.thing
    stages = {"found": any(kind_of(thing) == goal.thing for thing in state.in_view), "taken": holding}
    if goal.task_type in APPLIANCES:
        stages["treated"] = is_ready(state, goal, state.held)
    elif goal.task_type == "look":
        stages["lit"] = state.lit
    elif goal.task_type == "pick2":
        placed = any(delivered(state, goal).values())
        stages |= {"placed one": placed, "taken another": placed and holding}
    return stages
