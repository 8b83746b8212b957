"""Six methods on SmolLM2-135M-Instruct, with the same budget of sampled tokens on each of two environments.

In each, a method first gets its learning rate on a seed that the comparison does not use, unless --rate gives one for
all. Every run has one thread.

Start it again with the same --out to go on after a stop. It needs the `bench` extra and an idle machine.
"""

import argparse
import concurrent.futures
import functools
import itertools
import multiprocessing
import os
from pathlib import Path
from statistics import fmean

from methods_report import draw_curves, print_comparison
from sweeps import sweep
from workloads import MODEL

import agentgym

RATES = [2e-5, 4e-5, 8e-5]
PILOT_SEED = 101
SEEDS = [0, 1, 2, 3, 4]
SHARED = {
    "model": {"name": MODEL, "device": "cpu", "precision": "float32"},
    "tasks_per_step": 2,
    "sampler": {"name": "chain", "samples": 8},
    "update": {"warmup_steps": 3, "beta1": 0.0},
    "checkpoint_every": 0,
    "eval": {"tasks": 0},
}
METHODS = {
    "GRPO": {},
    "Turn-level GRPO": {"advantage": "turn_grpo"},
    "GiGPO": {"advantage": {"name": "gigpo", "invalid_penalty": 0.01}},
    "Tree-GRPO": {"advantage": "tree_grpo", "sampler": {"name": "tree", "trees": 2, "branches": 3}},
    "GRPO + ECHO": {"auxiliary": {"echo": {}}},
    "PPO": {"advantage": "gae", "auxiliary": {"value": {}}, "sampler": {"samples": 1}, "tasks_per_step": 16},
}
ENVS = {
    "Lookup-v1": {
        "options": {"hops": 3, "max_turns": 4},
        "reply_tokens": 12,
        "token_budget": 2000,
        "scored_on": {"tasks": "heldout", "limit": 64},
    },
    "GuessNumber-v1": {
        "options": {"high": 7},
        "reply_tokens": 3,
        "token_budget": 1400,
        "scored_on": {"tasks": "train", "sampler": {"samples": 16}},  # a held-out number is never worth guessing
    },
}


def success(env, model):
    """The share of episodes that a model wins at temperature 1."""
    setting = ENVS[env]
    trees = agentgym.collect(
        env,
        SHARED["model"] | {"name": str(model)},
        env_options=setting["options"],
        max_turn_tokens=setting["reply_tokens"],
        temperature=1.0,
        **setting["scored_on"],
    )
    return fmean(episode.success for tree in trees for episode in tree.episodes)


def describe(env, run):
    steps = [line for line in run.metrics if line["step"]]
    return {
        "success": success(env, run.path / "model"),
        "tokens": list(itertools.accumulate(line["tokens/sampled"] for line in steps)),
        "seconds": list(itertools.accumulate(line["seconds/rollout"] + line["seconds/update"] for line in steps)),
        "curve": [unbranched_success(run, line["step"]) for line in steps],
    }


def unbranched_success(run, step):
    """A subtree's first episode is an ordinary sample, so that trees and chains are measured alike."""
    firsts = {}
    for number, tree in enumerate(agentgym.read_trees(run.path / "trees" / f"{step:06d}-train.jsonl")):
        for episode in tree.episodes:
            firsts.setdefault((number, episode.subtree), episode)
    return fmean(episode.success for episode in firsts.values())


def train(env, method, grid, out):
    setting = ENVS[env]
    own = {
        "env": {"id": env, **setting["options"]},
        "rollout": {"max_turn_tokens": setting["reply_tokens"]},
        "token_budget": setting["token_budget"],
    }
    return sweep(SHARED | own | METHODS[method], grid, out / env / method, functools.partial(describe, env))


def train_all(pool, env, grids, out):
    """The runs of each method, given each method's grid."""
    futures = {method: pool.submit(train, env, method, grid, out) for method, grid in grids.items()}
    return {method: future.result() for method, future in futures.items()}


def choose_rates(pool, env, out):
    grid = {"seed": [PILOT_SEED], "update.learning_rate": RATES}
    rates = {}
    for method, runs in train_all(pool, env, dict.fromkeys(METHODS, grid), out).items():
        by_rate = {rate: run["success"] for rate, run in zip(RATES, runs, strict=True)}
        rates[method] = max(by_rate, key=by_rate.get)
        print(f"{method} on the pilot seed:", {rate: f"{share:.0%}" for rate, share in by_rate.items()}, flush=True)
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", nargs="+", choices=ENVS, default=list(ENVS))
    parser.add_argument("--rate", type=float, help="one learning rate for every method, in place of the pilot's")
    parser.add_argument("--out", type=Path, default=Path("runs/methods"))
    parser.add_argument("--workers", type=int, default=2, help="at most one for each core")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    by_env = {}
    with concurrent.futures.ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn")) as pool:
        for env in arguments.envs:
            if arguments.rate:
                rates = dict.fromkeys(METHODS, arguments.rate)
            else:
                rates = choose_rates(pool, env, arguments.out / "pilot")
            grids = {method: {"seed": SEEDS, "update.learning_rate": [rate]} for method, rate in rates.items()}
            by_env[env] = train_all(pool, env, grids, arguments.out / "comparison")
            print(f"\n{env}: the untrained model wins {pool.submit(success, env, MODEL).result():.0%}\n")
            print_comparison(by_env[env], rates)
    draw_curves(by_env, arguments.out / "comparison.png")


if __name__ == "__main__":
    main()
