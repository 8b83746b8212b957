"""Measures which MiniWoB pages repeat byte for byte, and writes them where `MiniWoB-v0` reads them.

Random actions are played on each page. They are then replayed in another browser, with pauses, in windows that have
shown other pages before.

    python benchmarks/miniwob_replay.py
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

import agentgym
from agentgym.base.seeds import derive_seed
from agentgym.envs.miniwob.tasks import EXACT_PAGES_FILE, page_files

WINDOWS = 4
PAUSE_SECONDS = 0.1


@dataclass
class Recording:
    task: str
    actions: list = field(default_factory=list)
    text: list = field(default_factory=list)
    image: list = field(default_factory=list)

    def note(self, observation, info):
        self.text.append((observation, info.get("episode_scores")))
        self.image.append((info.get("images"), info.get("episode_scores")))


def play(env, task, turns, earlier=None):
    """Random calls, or those of an earlier recording."""
    rng = np.random.default_rng(derive_seed("miniwob", task))
    recording = Recording(task)
    recording.note(*env.reset(seed=0, options={"task": task}))
    for turn in range(len(earlier.actions) if earlier else turns):
        if earlier:
            time.sleep(PAUSE_SECONDS)
        action = earlier.actions[turn] if earlier else random_call(env, rng)
        observation, _, terminated, truncated, info = env.step(action)
        recording.actions.append(action)
        recording.note(observation, info)
        if terminated or truncated:
            break
    return recording


def random_call(env, rng):
    while True:
        action = env.random_action(rng)
        if agentgym.Message.from_action(action).tool_calls:
            return action


def play_all(tasks, turns, earlier):
    def play_share(share):
        with closing(agentgym.make("MiniWoB-v0", pages="all", observation="both", max_turns=turns)) as env:
            return [play(env, task, turns, earlier.get(task)) for task in share]

    with ThreadPoolExecutor(WINDOWS) as threads:
        shares = threads.map(play_share, [tasks[first::WINDOWS] for first in range(WINDOWS)])
        return {recording.task: recording for share in shares for recording in share}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--turns", type=int, default=8)
    arguments = parser.parse_args()
    pages = list(page_files())
    tasks = [f"{page}/{seed}" for seed in range(arguments.seeds) for page in pages]
    first = play_all(tasks, arguments.turns, {})
    second = play_all(tasks[::-1], arguments.turns, first)
    print(f"{len(tasks)} episodes, {sum(len(each.actions) for each in first.values())} actions")
    exact = {}
    for kind in ("text", "image"):
        differing = [task for task in tasks if getattr(first[task], kind) != getattr(second[task], kind)]
        inexact = {task.partition("/")[0] for task in differing}
        exact[kind] = [page for page in pages if page not in inexact]
        print(f"{kind}: {len(exact[kind])} of {len(pages)} pages are exact. These tasks differ: {', '.join(differing)}")
    EXACT_PAGES_FILE.write_text(json.dumps(exact, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
