"""Find things in a room, clean, heat or cool them, and put them away."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from agentgym.base.validation import Switch, validate, whole_number
from agentgym.core.messages import Action
from agentgym.core.tasks import Task, Tasks, numbered_tasks
from agentgym.envs.household import world
from agentgym.envs.household.alfworld_words import AlfworldWords
from agentgym.envs.household.plain_words import PlainWords
from agentgym.envs.household.planner import next_command
from agentgym.envs.household.protocol import TASK_TYPES, Refusal, check_task_types, choose, offer, turn
from agentgym.envs.household.rooms import LEVELS, generate
from agentgym.envs.turn_rewards import check_total
from agentgym.gym.env import Env, Start, Step, not_running


@functools.cache
def _tasks(task_types: tuple[str, ...]) -> Tasks:
    return Tasks(
        Task(task.id, fields={"task_type": task_types[number % len(task_types)]}, split=task.split)
        for number, task in enumerate(numbered_tasks())
    )


class Household(Env):
    """A generated room with one of ALFWorld's six types of task.

    Args:
        difficulty: From 1 (3 or 4 receptacles) to 5 (20 to 32).
        task_types: Any of pick, look, clean, heat, cool and pick2. By default all.
        max_turns: By default 15, 20, 30, 40 or 50, by difficulty.
        show_commands: End each observation with the admissible commands.
        turn_reward: Shared among the task's sub-goals, each of which pays once.
        like_alfworld: Use the words of ALFWorld's engine, and fuller rooms in which a thing may be anywhere.
    """

    blocking = False
    replayable = True
    shared = ("_state", "_goal", "_admissible", "_reached", "_words")  # each is replaced, never changed

    def __init__(
        self,
        difficulty: int = 1,
        task_types: str | Sequence[str] | None = None,
        max_turns: int | None = None,
        show_commands: bool = False,
        turn_reward: float = 0.2,
        like_alfworld: bool = False,
    ) -> None:
        self.difficulty = validate("difficulty", difficulty, whole_number(1, max(LEVELS)))
        if max_turns is None:
            max_turns = LEVELS[difficulty].turns
        self.max_turns = validate("max_turns", max_turns, whole_number(1))
        self.show_commands = validate("show_commands", show_commands, Switch)
        self.turn_reward = check_total("turn_reward", turn_reward, allow_negative=True)
        self.like_alfworld = validate("like_alfworld", like_alfworld, Switch)
        self.tasks = _tasks(check_task_types(task_types) or TASK_TYPES)
        self._turns_left = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        _, info = super().reset(seed=seed, options=options)
        task = self.task
        is_tidy = not self.like_alfworld
        self._state, self._goal = generate(task.id, task.split, task["task_type"], self.difficulty, is_tidy)
        self._words = AlfworldWords(task.id) if self.like_alfworld else PlainWords()
        self._admissible = world.admissible(self._state)
        self._reached: frozenset[str] = frozenset()
        self._turns_left = self.max_turns
        text = self._words.opening(self._state, self._goal)
        text, offered = offer(text, self._admissible, self.show_commands)
        return text, info | offered

    def step(self, action: Action) -> Step:
        if not self._turns_left:
            raise not_running()
        chosen = choose(action, self._admissible, functools.partial(self._words.why_not, self._state))
        if isinstance(chosen, Refusal):
            text, error = chosen
        else:
            command = self._admissible[chosen]
            self._state = world.apply(self._state, command)
            text = self._words.result(self._state, command)
            error = None
            self._admissible = world.admissible(self._state)
        stages = world.subgoals(self._state, self._goal)
        new = {stage for stage, holds in stages.items() if holds} - self._reached
        self._reached |= new
        won = world.is_won(self._state, self._goal)
        self._turns_left = 0 if won else self._turns_left - 1
        text, info = offer(text, self._admissible, self.show_commands and self._turns_left > 0)
        rewards = {"subgoal": self.turn_reward * len(new) / len(stages)}
        return turn(text, info, error, rewards, won=won, last=not self._turns_left)

    def oracle(self) -> Action:
        """The planner's move. It uses only what the agent has seen, so its episodes can be imitated."""
        if not self._turns_left:
            raise not_running()
        planned = next_command(self._state, self._goal)
        return next(text for text, command in self._admissible.items() if command == planned)

    def random_action(self, rng: np.random.Generator) -> Action:
        return list(self._admissible)[rng.integers(len(self._admissible))]
