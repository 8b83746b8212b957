"""How many seeds of the race's recipe reach 85% held-out success within 12 steps.

Start it again with the same --out to go on after a stop. KEY=VALUE changes the recipe, and needs another --out.
"""

import argparse
import json
from pathlib import Path

from sweeps import sweep
from time_to_success import MAX_STEPS, RECIPE, TASKS

from agentgym.evaluation.statistics import wilson

TARGET = 0.85
SEEDS_IN_A_SWEEP = 4  # whose weights are on disk together


def evaluations(metrics):
    return {line["step"]: line["eval/success_rate"] for line in metrics if "eval/success_rate" in line}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("changes", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--first-seed", type=int, default=9001)
    parser.add_argument("--sweeps", type=int, default=5, help=f"of {SEEDS_IN_A_SWEEP} seeds each")
    parser.add_argument("--out", type=Path, default=Path("runs/steadiness"))
    arguments = parser.parse_args()
    recipe = RECIPE | {"steps": MAX_STEPS, "eval": {"tasks": TASKS, "every": 4, "target": TARGET}}
    changes = {key: [json.loads(value)] for key, value in (change.split("=") for change in arguments.changes)}
    by_seed = {}
    for number in range(arguments.sweeps):
        first = arguments.first_seed + number * SEEDS_IN_A_SWEEP
        seeds = list(range(first, first + SEEDS_IN_A_SWEEP))
        runs = sweep(recipe, changes | {"seed": seeds}, arguments.out / f"from-{first}")
        by_seed |= {seed: evaluations(metrics) for seed, metrics in zip(seeds, runs, strict=True)}
    reached = sum(max(by_step.values()) >= TARGET for by_step in by_seed.values())
    interval = wilson(reached / len(by_seed), len(by_seed))
    print(json.dumps({"reached": reached, "seeds": len(by_seed), "interval": interval, "success": by_seed}, indent=2))


if __name__ == "__main__":
    main()
