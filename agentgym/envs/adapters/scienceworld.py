"""`ScienceWorld-v0`: the science experiments of ScienceWorld (arXiv 2203.07540)."""

import functools
import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from agentgym.base.errors import ConfigError, require_extra, suggest
from agentgym.base.validation import validate, whole_number
from agentgym.core.messages import Action, Message, observation_info
from agentgym.core.tasks import Split, Task, Tasks
from agentgym.envs.adapters.scienceworld_simulator import Setup, Simulation, gold_path, variations
from agentgym.envs.games.moves import spoken
from agentgym.gym.env import Env, Start, Step, not_running

HeldoutSplit: TypeAlias = Literal["test", "dev"]

_FULL_SCORE = 100
_MAX_COMMAND_CHARS = 200
_NOT_UNDERSTOOD = "No known action matches that input."
_SIMPLIFICATIONS = (
    "easy",
    "noElectricalAction",
    "openContainers",
    "openDoors",
    "selfWateringFlowerPots",
    "teleportAction",
)
_EASY = ("noElectricalAction", "openDoors", "selfWateringFlowerPots", "teleportAction")
_TAGGED = re.compile(r"<(?:answer|action)>([^<]*)", re.IGNORECASE)
_LABELLED = re.compile(r"\b(?:action|command)\**:[\s*]*(.*)", re.IGNORECASE)
_DECORATION = " \t\r`*\"'>."


def read_command(reply: str) -> str:
    """After any thinking, what is in the last answer tags, or else follows "Action:", or else the last line."""
    text = spoken(reply).encode(errors="replace").decode()  # a lone surrogate cannot be sent to Java
    marked: list[str] = _TAGGED.findall(text) or _LABELLED.findall(text) or [text]
    lines = [line.strip(_DECORATION) for line in marked[-1].splitlines()]
    return next(filter(None, reversed(lines)), "")[:_MAX_COMMAND_CHARS]


def _read_names(option: str, given: str | Sequence[str], known: Collection[str]) -> tuple[str, ...]:
    """The names in a list or in a text with commas, in a fixed order."""
    names = given.replace(",", " ").split() if isinstance(given, str) else given
    if not isinstance(names, list | tuple):
        raise ConfigError(f"{option}={given!r}: give names, as a list or with commas.")
    for name in names:
        if name not in known:
            raise ConfigError(f'{option}: ScienceWorld has no "{name}". {suggest(str(name), known)}')
    return tuple(name for name in known if name in names)


def _is_electrical(task_type: str) -> bool:
    return "power-component" in task_type or "conductivity" in task_type


def _simplifications_for(task_type: str, chosen: Collection[str]) -> str:
    """The simulator knows "easy" only by itself, and fails the task if it comes with others. So it is spelt out."""
    names = set(chosen) - {"easy"}
    if "easy" in chosen:
        names.update(_EASY)
    if _is_electrical(task_type):
        names.discard("noElectricalAction")
    return ",".join(sorted(names))


@functools.lru_cache(maxsize=8)
def _tasks(task_types: tuple[str, ...], heldout_split: str) -> Tasks:
    """The types take turns, so that the first few tasks of a split cover them all."""

    def of_type(task_type: str, theirs: str, ours: Split) -> list[Task]:
        return [
            Task(f"{task_type}/{number}", "", {"task_type": task_type, "variation": number}, ours)
            for number in variations()[task_type][theirs]
        ]

    splits: dict[str, Split] = {"train": "train", heldout_split: "heldout"}
    tasks: list[Task] = []
    for theirs, ours in splits.items():
        by_type = [of_type(task_type, theirs, ours) for task_type in task_types]
        for one_of_each in itertools.zip_longest(*by_type):
            tasks += filter(None, one_of_each)
    return Tasks(tasks)


class ScienceWorld(Env):
    """A turn's reward is the change in the benchmark's score, which goes up to 100, and to -100 if the task fails.

    Args:
        task_types: Names such as "boil", as a list or with commas. By default all 30.
        heldout_split: The benchmark's split that is held out, "test" or "dev". The other is not played.
        simplifications: Names such as "openDoors", as a list or with commas, or "easy".
        max_turns: The episode is then truncated.
    """

    replayable = True

    def __init__(
        self,
        task_types: str | Sequence[str] | None = None,
        heldout_split: HeldoutSplit = "test",
        simplifications: str | Sequence[str] = (),
        max_turns: int = 200,
    ) -> None:
        require_extra("scienceworld", "ScienceWorld-v0", "scienceworld", "py4j")
        from scienceworld.constants import ID2TASK

        known = list(ID2TASK.values())
        self.task_types = _read_names("task_types", known if task_types is None else task_types, known)
        if not self.task_types:
            raise ConfigError('task_types is empty. Give names such as "boil,melt", or leave it out to play them all.')
        self.simplifications = _read_names("simplifications", simplifications, _SIMPLIFICATIONS)
        electrical = [name for name in self.task_types if _is_electrical(name)]
        if electrical and "noElectricalAction" in self.simplifications:
            raise ConfigError(f"noElectricalAction makes {electrical[0]} impossible. Leave out one or the other.")
        self.max_turns = validate("max_turns", max_turns, whole_number(1))
        self.heldout_split = validate("heldout_split", heldout_split, HeldoutSplit)
        self.tasks = _tasks(self.task_types, self.heldout_split)
        self._simulation: Simulation | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        _, info = super().reset(seed=seed, options=options)
        self._simulation = None
        task_type = self.task["task_type"]
        simplifications = _simplifications_for(task_type, self.simplifications)
        simulation = Simulation(Setup(task_type, self.task["variation"], simplifications))
        first = simulation.step("look around")  # as the package's own reset does
        rules = f"Reply with one command: {', '.join(simulation.command_forms())}."
        prompt = f"{rules}\n{simulation.task_description()}\n{first.text}"
        self._simulation = simulation
        self._score = first.score
        self._commands: list[str] = []
        return prompt, info

    def step(self, action: Action) -> Step:
        command = read_command(Message.from_action(action).text)
        text, score, completed = self._running().step(command)
        self._commands.append(command)
        reward = float(score - self._score)
        failed = score < 0
        terminated = completed or failed
        truncated = not terminated and len(self._commands) >= self.max_turns
        info = observation_info([Message("user", text, error="malformed" if text == _NOT_UNDERSTOOD else None)])
        if terminated or truncated:
            info["outcome_rewards"] = {"outcome": reward}
            info["episode_scores"] = {"score": score, "score_before_failing": self._score if failed else score}
            info["success"] = score >= _FULL_SCORE
            self._simulation = None
        else:
            info["turn_rewards"] = {"score": reward}
        self._score = score
        return text, reward, terminated, truncated, info

    def close(self) -> None:
        self._simulation = None

    def oracle(self) -> Action:
        """The first command of the gold path that has not been given in its turn. It does not undo other commands."""
        path = list(gold_path(self._running().setup))
        for command in self._commands:
            if path and command == read_command(path[0]):
                del path[0]
        return path[0] if path else "wait1"

    def random_action(self, rng: np.random.Generator) -> Action:
        """One of the commands that are valid now, as the benchmark's own random baseline chooses."""
        commands = self._running().valid_commands()
        return commands[rng.integers(len(commands))]

    def _running(self) -> Simulation:
        if self._simulation is None:
            raise not_running()
        return self._simulation
