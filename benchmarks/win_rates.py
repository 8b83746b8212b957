"""Prints a Markdown table of how often the oracle and the random agent win each procedural environment.

python benchmarks/win_rates.py [--seeds 200] [ID ...]
"""

import argparse
import itertools
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

import agentgym

MAX_TURNS = 1000
NOT_PROCEDURAL = {"MiniWoB-v0", "Mix-v0", "SWE-v0", "ScienceWorld-v0"}
VARIANTS = {"FrozenLake-v0": [{}, {"slippery": True}]}


def settings(id: str) -> Iterator[dict[str, Any]]:
    """Each difficulty that the environment takes, or its defaults if it takes none."""
    for variant in VARIANTS.get(id, [{}]):
        for difficulty in itertools.count(1):
            try:
                agentgym.make(id, difficulty=difficulty, **variant).close()
            except agentgym.ConfigError:
                if difficulty == 1:
                    yield variant
                break
            yield {"difficulty": difficulty, **variant}


def wins(id: str, options: dict[str, Any], seed: int, *, by_oracle: bool) -> bool:
    rng = np.random.default_rng([seed, 1])  # the bare seed would repeat the draws that chose the task
    with closing(agentgym.make(id, **options)) as env:
        env.reset(seed=seed)
        for _ in range(MAX_TURNS):
            *_, terminated, truncated, info = env.step(env.oracle() if by_oracle else env.random_action(rng))
            if terminated or truncated:
                return bool(info["success"])
    return False


def main() -> None:
    procedural = [e["id"] for e in agentgym.list_envs() if "data" not in e["needs"] and e["id"] not in NOT_PROCEDURAL]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ids", nargs="*", default=procedural, metavar="ID")
    parser.add_argument("--seeds", type=int, default=200)
    arguments = parser.parse_args()
    seeds = range(arguments.seeds)
    print("| Environment | Options | Oracle | Random |\n|---|---|---|---|")
    for id in arguments.ids:
        for options in settings(id):
            words = " ".join(f"`{key}={str(value).lower()}`" for key, value in options.items())
            oracle, random = (sum(wins(id, options, s, by_oracle=guided) for s in seeds) for guided in (True, False))
            print(f"| `{id}` | {words} | {oracle}/{len(seeds)} | {random}/{len(seeds)} |", flush=True)


if __name__ == "__main__":
    main()
