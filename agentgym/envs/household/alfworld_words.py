"""Says what happens in a room as the grammar of ALFWorld's engine does, in its older or its newer release."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from agentgym.base.seeds import derive_seed
from agentgym.envs.household.commands import Command
from agentgym.envs.household.plain_words import PlainWords
from agentgym.envs.household.world import Goal, State

_NOTHING_HAPPENS = "Nothing happens."
_RULES = (
    "Reply with one command: go to PLACE, open PLACE, close PLACE, take THING from PLACE, {put}, inventory, "
    "examine PLACE, examine THING, use THING, heat THING with PLACE, clean THING with PLACE, cool THING with PLACE, "
    "slice THING with THING, look."
)
_GOALS = {
    "pick": ("put a {thing} in {place}", "put some {thing} on {place}"),
    "look": ("look at {thing} under the {place}", "examine the {thing} with the {place}"),
    "clean": ("put a clean {thing} in {place}", "clean some {thing} and put it in {place}"),
    "heat": ("put a hot {thing} in {place}", "heat some {thing} and put it in {place}"),
    "cool": ("put a cool {thing} in {place}", "cool some {thing} and put it in {place}"),
    "pick2": ("put two {thing} in {place}", "find two {thing} and put them in {place}"),
}
_MOST_LOCATIONS = 50


@dataclass(frozen=True)
class AlfworldWords:
    """A task's id chooses the release, and one of the two ways to word its goal."""

    task_id: str

    @property
    def _is_older(self) -> bool:
        return derive_seed("Household", "release", self.task_id) % 2 == 0

    def opening(self, state: State, goal: Goal) -> str:
        rules = _RULES.format(put="put THING in/on PLACE" if self._is_older else "move THING to PLACE")
        wording = random.Random(derive_seed("Household", "goal", self.task_id)).choice(_GOALS[goal.task_type])
        return f"{rules}\n{_room(state)}\n\nYour task is to: {wording.format(thing=goal.thing, place=goal.place)}."

    def result(self, state: State, command: Command) -> str:
        """What the agent is told of a command, given the state after it."""
        verb, target, place = command
        match verb:
            case "go" if target in state.blocked:
                return _NOTHING_HAPPENS
            case "go" if self._is_older:
                location = derive_seed("Household", self.task_id, target) % _MOST_LOCATIONS
                return f"You arrive at loc {location}. {_place(state)}"
            case "go":
                return f"You arrive at {target}. {_place(state)}"
            case "open":
                return f"You open the {target}. {_place(state)}"
            case "take":
                return f"You pick up the {target} from the {place}."
            case "put" if not self._is_older:
                return f"You move the {target} to the {place}."
            case "clean" | "heat" | "cool":
                return f"You {verb} the {target} using the {place}."
            case "use":
                return f"You turn on the {target}."
            case "examine" if target == state.at:
                return _place(state)
            case "look":
                return f"You are facing the {state.at}." if state.at else _room(state)
            case _:
                return PlainWords().result(state, command)

    def why_not(self, state: State, command: Command) -> str:
        return _NOTHING_HAPPENS


def _room(state: State) -> str:
    return f"You are in the middle of a room. Looking quickly around you, you see {_listed(list(state.contents))}."


def _place(state: State) -> str:
    if state.shut:
        return f"The {state.at} is closed."
    if state.at in state.opened:
        return f"The {state.at} is open. In it, you see {_listed(state.in_view)}."
    return f"On the {state.at}, you see {_listed(state.in_view)}."


def _listed(names: Sequence[str]) -> str:
    if not names:
        return "nothing"
    *others, last = (f"a {name}" for name in names)
    return f"{', '.join(others)}, and {last}" if others else last
