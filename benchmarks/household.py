"""Steps per second of Household-v0, at its hardest, against real ALFWorld, as one JSON object.

Needs the alfworld extra and its games, and an otherwise idle machine:
    .venv-alfworld/bin/python benchmarks/household.py

Both play one episode at a time, with random admissible commands, and list the admissible commands at each
step. ALFWorld is also timed bare, in this process, and the ratio is taken against whichever is faster.
Choosing a command is never timed, and resets are timed apart from steps.
"""

import argparse
import contextlib
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import agentgym

Turn = tuple[list[str], bool]
"""The admissible commands, and whether the episode has ended."""


def measure(reset: Callable[[Any], Turn], step: Callable[[str], Turn], tasks: list[Any], turns: int) -> dict[str, Any]:
    rng, resets, steps = np.random.default_rng(0), [], []
    reset(tasks[-1])  # imports and the worker's start are not counted
    for task in tasks:
        began = time.perf_counter()
        commands, ended = reset(task)
        resets.append(time.perf_counter() - began)
        for _ in range(turns):
            command = commands[rng.integers(len(commands))]
            began = time.perf_counter()
            commands, ended = step(command)
            steps.append(time.perf_counter() - began)
            if ended:
                break
    return {
        "steps": len(steps),
        "steps_per_second": round(len(steps) / sum(steps), 1),
        "reset_ms": round(1000 * statistics.mean(resets), 2),
    }


def through_agentgym(env: agentgym.Env, tasks: list[agentgym.Task], turns: int) -> dict[str, Any]:
    def step(command: str) -> Turn:
        _, _, terminated, truncated, info = env.step(command)
        return info["admissible_commands"], terminated or truncated

    with contextlib.closing(env):
        return measure(
            lambda task: (env.reset(options={"task": task})[1]["admissible_commands"], False), step, tasks, turns
        )


def bare_alfworld(tasks: list[agentgym.Task], turns: int) -> dict[str, Any]:
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
    from textworld.envs.pddl import PddlEnv

    engine = AlfredDemangler(PddlEnv(), shuffle=False)

    def reset(task: agentgym.Task) -> Turn:
        engine.load(task["game"])
        return engine.reset()["admissible_commands"], False

    def step(command: str) -> Turn:
        state, _, done = engine.step(command)
        return state["admissible_commands"], done

    return measure(reset, step, tasks, turns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="the folder of ALFWorld's games")
    parser.add_argument("--games", type=int, default=12, help="spread evenly over the folder")
    parser.add_argument("--turns", type=int, default=50, help="in each episode, at most 50")
    options = parser.parse_args()
    real, ours = agentgym.make("ALFWorld-v0", data=options.data), agentgym.make("Household-v0", difficulty=5)
    games = list(real.tasks[:: max(1, len(real.tasks) // options.games)][: options.games])
    results = {
        "household": through_agentgym(ours, list(ours.tasks[: 50 * len(games)]), options.turns),
        "alfworld": through_agentgym(real, games, options.turns),
        "alfworld_bare": bare_alfworld(games, options.turns),
    }
    household, *others = (result["steps_per_second"] for result in results.values())
    print(json.dumps(results | {"ratio": round(household / max(others))}, indent=2))


if __name__ == "__main__":
    main()
