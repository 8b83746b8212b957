"""Tests an environment against the contract."""

import copy
import random
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass

import numpy as np
from gymnasium.utils.env_checker import check_env, data_equivalence

from agentgym.base.errors import AgentGymError, describe
from agentgym.core.messages import Action, Message, ToolCall, observation_text
from agentgym.core.tasks import load_tasks
from agentgym.gym.check.player import MAX_TURNS, has_oracle, random_action
from agentgym.gym.check.report import Finding
from agentgym.gym.env import Env, Start, Step
from agentgym.gym.steps import read_start, read_step
from agentgym.gym.wrappers import innermost

_FORKS_PER_EPISODE = 8
_FORK_DIFFERS = "a fork differs from a replay, so it lost or shares state."
_PARENT_CHANGED = "playing a fork changed its parent, so they share state."
_KEEP_ON_SELF = "Keep state on self, and not in a global or a class attribute."


class _Skipped(Exception):
    """A test does not apply to this environment."""


@dataclass
class _Recording:
    """An episode as it was first played, for comparing with a replay or a fork."""

    seed: int
    start: Start
    actions: list[Action]
    steps: list[Step]


def check_contract(make: Callable[[], Env], episodes: int) -> tuple[Finding, ...]:
    """Test the API, seeding, fork, oracle and clean-up, each over `episodes` seeds."""
    checker = _Checker(make, episodes)
    findings = []
    for name, test in [
        ("API", checker.api),
        ("seeding", checker.seeding),
        ("fork", checker.fork),
        ("oracle", checker.oracle),
        ("clean-up", checker.clean_up),
    ]:
        try:
            findings.append(Finding(name, "passed", test()))
        except _Skipped as skipped:
            findings.append(Finding(name, "skipped", str(skipped)))
        except Exception as error:
            findings.append(Finding(name, "failed", describe(error)))
    return tuple(findings)


def _expect(condition: object, problem: str) -> None:
    if not condition:
        raise AgentGymError(problem)


def _expect_same(got: object, expected: object, problem: str) -> None:
    if not data_equivalence(got, expected, exact=True):
        raise AgentGymError(f"{problem} Expected {expected!r:.200}, got {got!r:.200}.")


class _Checker:
    """Each public method is a test. It returns what it showed, or raises what is wrong."""

    def __init__(self, make: Callable[[], Env], episodes: int) -> None:
        self.make = make
        self.seeds = range(episodes)
        self.threads_before = set(threading.enumerate())

    def _opened(self) -> AbstractContextManager[Env]:
        return closing(self.make())

    def _record(self, seed: int, *, oracle_share: float = 0.5) -> _Recording:
        """Play an episode that mixes the oracle's actions with random ones."""
        rng = np.random.default_rng(seed)
        with self._opened() as env:
            recording = _Recording(seed, copy.deepcopy(env.reset(seed=seed)), [], [])
            guided = has_oracle(env)
            for turn in range(MAX_TURNS):
                by_oracle = guided and rng.random() < oracle_share
                action = env.oracle() if by_oracle else random_action(env, rng, turn)
                recording.actions.append(action)
                recording.steps.append(copy.deepcopy(env.step(action)))
                if read_step(recording.steps[-1]).ended:
                    break
        return recording

    def _replay(self, env: Env, recording: _Recording, first: int, problem: str, last: int | None = None) -> None:
        """Take the recorded actions from turn `first` up to `last`, and expect the recorded steps."""
        for turn in range(first, len(recording.actions) if last is None else last):
            step = env.step(recording.actions[turn])
            _expect_same(step, recording.steps[turn], f"Seed {recording.seed}, turn {turn + 1}: {problem}")

    def api(self) -> str:
        for seed in self.seeds:
            recording = self._record(seed)
            read_start(*recording.start)
            _expect(recording.start[0], "The first observation is empty, so the agent has no task.")
            for observation, _, terminated, truncated, info in recording.steps:
                if "messages" in info:
                    parts = [Message("tool", e["body"], warning=e.get("warning", "")) for e in info["messages"]]
                    _expect_same(observation_text(parts), observation, 'info["messages"] must split the observation.')
                if terminated or truncated:
                    _expect(isinstance(info.get("success"), bool), 'The last step must set info["success"] to a bool.')
        with self._opened() as env, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tasks = load_tasks(env.tasks)
            for task in (tasks[0], tasks[-1]):
                env.reset(seed=0, options={"task": task.id})
                _expect(
                    getattr(env, "task", None) == task,
                    "reset() ignored the task it was given. Call super().reset(seed=seed, options=options).",
                )
            if env.tools:
                read_step(env.step(ToolCall("no_such_tool")))
            try:
                check_env(env, skip_render_check=True, skip_close_check=True)
            except AssertionError as error:
                if "truncates after 1 step" not in str(error):  # one turn is a fair limit for a text task
                    raise
        return f"{len(tasks)} tasks, {len(tasks.split('heldout'))} held out"

    def seeding(self) -> str:
        problem = (
            "the same seed and actions gave another result. Keep state on self, start it anew in each episode, "
            "and draw from self.np_random."
        )
        with self._opened() as reused:
            for seed in self.seeds:
                before = _global_random_state()
                recording = self._record(seed)
                _expect(before == _global_random_state(), "It uses a global random generator. Use self.np_random.")
                with self._opened() as fresh:
                    for env in (fresh, reused):
                        _expect_same(env.reset(seed=seed), recording.start, f"Seed {seed}: {problem}")
                        self._replay(env, recording, 0, problem)
        return f"{len(self.seeds)} episodes repeat exactly"

    def fork(self) -> str:
        with self._opened() as env:
            if not env.forkable:
                raise _Skipped("declares forkable = False")
        forks = 0
        for seed in self.seeds:
            recording = self._record(seed)
            for turn in range(min(len(recording.actions), _FORKS_PER_EPISODE)):
                with self._opened() as parent:
                    parent.reset(seed=seed)
                    self._replay(parent, recording, 0, "a replay differs, so episodes share state.", last=turn)
                    with closing(parent.fork()) as fork:
                        _expect(fork is not parent, "fork() returned the environment itself.")
                        self._replay(fork, recording, turn, _FORK_DIFFERS)
                    self._replay(parent, recording, turn, _PARENT_CHANGED)
                forks += 1
        with self._opened() as env, self._opened() as neighbour:
            for seed in self.seeds:
                recording = self._record(seed, oracle_share=1)
                self._end_after_a_fork(env, recording)
                self._replay_beside(env, neighbour, recording)
        return f"{forks} forks match a replay and leave their parent alone"

    def _end_after_a_fork(self, parent: Env, recording: _Recording) -> None:
        """The parent skips to the last action, since repeating the fork's would hide a tool that sets a value."""
        last_action = recording.actions[-1]
        parent.reset(seed=recording.seed)
        alone = copy.deepcopy(parent.step(last_action))
        parent.reset(seed=recording.seed)
        with closing(parent.fork()) as fork:
            self._replay(fork, recording, 0, _FORK_DIFFERS)
        problem = f"Seed {recording.seed}: {_PARENT_CHANGED} {_KEEP_ON_SELF}"
        _expect_same(parent.step(last_action), alone, problem)

    def _replay_beside(self, env: Env, neighbour: Env, recording: _Recording) -> None:
        """Another episode begins while this one is under way, as happens in training."""
        env.reset(seed=recording.seed)
        neighbour.reset(seed=recording.seed + 1)
        problem = f"starting another episode changed this one, so they share state. {_KEEP_ON_SELF}"
        self._replay(env, recording, 0, problem)

    def oracle(self) -> str:
        with self._opened() as env:
            env.reset(seed=0)
            if not has_oracle(env):
                raise _Skipped("has none")
            can_lose = innermost(env)._oracle_can_lose
        wins = 0
        for seed in self.seeds:
            last = self._record(seed, oracle_share=1).steps[-1]
            result = read_step(last)
            lost_fairly = can_lose and result.terminated and not any(message.error for message in result.messages)
            _expect(
                result.success or lost_fairly, f"Seed {seed}: the oracle did not succeed. Its last step: {last!r:.200}"
            )
            wins += result.success
        return f"won {wins} of {len(self.seeds)}"

    def clean_up(self) -> str:
        with self._opened() as env:
            env.reset(seed=0)
            env.close()
        deadline = time.monotonic() + 1
        while left := self._new_threads():
            _expect(time.monotonic() < deadline, f"Threads outlive close() and would hold up exit: {left[:3]}.")
            time.sleep(0.02)
        return "closes twice and leaves no thread"

    def _new_threads(self) -> list[str]:
        started = set(threading.enumerate()) - self.threads_before
        return [thread.name for thread in started if not thread.daemon]


def _global_random_state() -> object:
    legacy = np.random.get_state(legacy=False)["state"]
    return random.getstate(), legacy["pos"], legacy["key"].tobytes()
