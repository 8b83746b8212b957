"""Plays scripted episodes for `check`, and keeps what happened in them."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from agentgym.base.errors import describe
from agentgym.core.messages import Action, Message
from agentgym.core.observations import shorten
from agentgym.core.tasks import Task
from agentgym.gym.env import Env
from agentgym.gym.steps import StepResult, read_start, read_step
from agentgym.gym.wrappers import innermost

MAX_TURNS = 200
_SHOWN_CHARS = 200
_SHOWN_TURNS = 16

Script = Callable[[Env], Iterable[Action]]
"""Gives an episode's actions. Each is asked for only when its turn has come."""


@dataclass
class Play:
    """One episode. If its script ran out before the end, it counts as a loss."""

    task: Task
    prompt: str = ""
    actions: list[Action] = field(default_factory=list)
    steps: list[StepResult] = field(default_factory=list)
    error: str | None = None
    """What the environment raised, if it did."""
    is_of_chance: bool = False
    """Whether even the best play may fail to win it."""

    @property
    def ended(self) -> bool:
        return bool(self.steps) and self.steps[-1].ended

    @property
    def won(self) -> bool:
        return self.ended and self.steps[-1].success

    @property
    def outcome(self) -> float:
        return math.fsum(self.steps[-1].outcome_rewards.values()) if self.steps else 0.0

    @property
    def turn_rewards(self) -> list[float]:
        return [math.fsum(step.turn_rewards.values()) for step in self.steps]

    @property
    def reward(self) -> float:
        return math.fsum([*self.turn_rewards, self.outcome])

    def transcript(self) -> str:
        turns = [
            _turn(action, step, reward)
            for action, step, reward in zip(self.actions, self.steps, self.turn_rewards, strict=False)
        ]
        if len(turns) > _SHOWN_TURNS:
            turns[_SHOWN_TURNS - 2 : -2] = [_said("", f"({len(turns) - _SHOWN_TURNS} more turns)")]
        if self.error is None:
            result = f"{'success' if self.won else 'failure'}, reward {self.reward:.4g}"
        else:
            turns += [_turn(action, None, 0) for action in self.actions[len(self.steps) :]]
            result = f"error: {self.error}"
        return "\n".join([_said("env", self.prompt), *turns, f"task {self.task.id}: {result}"])


def _said(speaker: str, text: str) -> str:
    return f"{speaker:>6}  {' '.join(shorten(text, _SHOWN_CHARS).split())}"


def _turn(action: Action, step: StepResult | None, reward: float) -> str:
    lines = [_said("agent", Message.from_action(action).text or "(says nothing)")]
    for message in step.messages if step else ():
        lines.append(_said("tool" if message.role == "tool" else "env", message.text))
    if reward:
        lines[-1] += f"  [turn reward {reward:.4g}]"
    return "\n".join(lines)


class Player:
    """Plays every episode in one environment, since making one may start a server, and replaces it after an error."""

    def __init__(self, make: Callable[[], Env]) -> None:
        self._make = make
        self.env = make()

    def play(self, task: Task, seed: int, script: Script) -> Play:
        play = Play(task)
        try:
            play.prompt = read_start(*self.env.reset(seed=seed, options={"task": task.id})).content
            play.is_of_chance = innermost(self.env)._oracle_can_lose
            for action in itertools.islice(script(self.env), MAX_TURNS):
                play.actions.append(action)
                play.steps.append(read_step(self.env.step(action)))
                if play.ended:
                    break
        except Exception as error:
            play.error = describe(error)
        if play.error is not None or self.env._gave_up:
            self.env.close()
            self.env = self._make()
        return play

    def close(self) -> None:
        self.env.close()


def has_oracle(env: Env) -> bool:
    """Whether the task in play has a reference solution."""
    try:
        env.oracle()
    except NotImplementedError:
        return False
    return True


def oracle_actions(env: Env) -> Iterator[Action]:
    """The oracle's actions, or none if the task has no oracle."""
    if has_oracle(env):
        while True:
            yield env.oracle()


def random_actions(env: Env, rng: np.random.Generator) -> Iterator[Action]:
    for turn in itertools.count():
        yield random_action(env, rng, turn)


def random_action(env: Env, rng: np.random.Generator, turn: int) -> Action:
    """Text usually ends an episode, so the first turns draw several actions and take the first call among them."""
    prefer_call = bool(env.tools) and turn < 4
    drawn = [env.random_action(rng) for _ in range(16 if prefer_call else 1)]
    calls = (action for action in drawn if Message.from_action(action).tool_calls)
    return next(calls, drawn[0])


def fixed(actions: Sequence[Action]) -> Script:
    return lambda env: actions
