"""Training time until 90% held-out success on Lookup-v0, against TRL with the same GRPO settings.

Needs the `bench` extra and an idle machine. Loading and evaluation are off the clock on both sides.
"""

import argparse
import json
import math
import sys
import tempfile
from statistics import fmean, median

import sides
from workloads import MODEL

import agentgym
from agentgym.core.parts import heldout_sample

TARGET, TASKS, MAX_STEPS = 0.9, 100, 12
RECIPE = {
    "model": {"name": MODEL, "device": "cpu", "precision": "float32"},
    "env": {"id": "Lookup-v0", "max_turns": 3},
    "tasks_per_step": 2,
    "sampler": {"name": "chain", "samples": 8},
    "rollout": {"max_turn_tokens": 12},
    "update": {"learning_rate": 2e-5, "warmup_steps": 3, "beta1": 0.0},
}


def examine(model):
    """The evaluation that agentgym's own training makes, on a copy of TRL's weights."""
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
        options = {"env_options": {"max_turns": 3}, "temperature": 0.0, **RECIPE["rollout"]}
        tasks = heldout_sample(agentgym.make("Lookup-v0").tasks, TASKS)
        trees = agentgym.collect("Lookup-v0", {**RECIPE["model"], "name": folder}, tasks=tasks, **options)
    return {"success": fmean(tree.episodes[0].success for tree in trees)}


def race(*trainer):
    seconds, curve = 0.0, []
    with sides.Side(*trainer) as side:
        while len(curve) < MAX_STEPS and max(curve, default=0) < TARGET:
            step = side.step()
            seconds += step["seconds"] - step.get("evaluation_seconds", 0)
            curve.append(step["success"])
            print(f"{seconds:.0f} s: {curve}", file=sys.stderr)
    return {"reached": curve[-1] >= TARGET, "seconds": seconds, "success": curve}


def ratios(runs):
    """A run that fell short counts as endless for agentgym, and as the time that it had for TRL."""
    ours = median(run["agentgym"]["seconds"] if run["agentgym"]["reached"] else math.inf for run in runs)
    per_step = {
        side: sum(run[side]["seconds"] for run in runs) / sum(len(run[side]["success"]) for run in runs)
        for side in ("agentgym", "trl")
    }
    return {"speedup_vs_trl": median(run["trl"]["seconds"] for run in runs) / ours, "seconds_per_step": per_step}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[9101, 9102, 9103, 9104, 9105])
    parser.add_argument("--tasks", type=int, default=RECIPE["tasks_per_step"], help="in each step, on both sides")
    parser.add_argument("--micro-batch", type=int, help="TRL's; by default the best of a sweep")
    arguments, runs = parser.parse_args(), []
    if not (micro_batch := arguments.micro_batch):
        swept = sides.apart(sides.trl_sweep, RECIPE, [1, 2, 4, 8])
        micro_batch = min(swept, key=swept.get)
    for seed in arguments.seeds:
        recipe = RECIPE | {"seed": seed, "tasks_per_step": arguments.tasks}
        ours = race(sides.ours, recipe, {"eval.tasks": TASKS, "eval.every": 1})
        runs.append({"seed": seed, "agentgym": ours, "trl": race(sides.trl, recipe, micro_batch, examine)})
    print(json.dumps({**ratios(runs), "micro_batch": micro_batch, "runs": runs}, indent=2))


if __name__ == "__main__":
    main()
