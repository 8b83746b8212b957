"""Compares six methods at equal budgets of sampled tokens. Needs the `bench` extra.

    python benchmarks/methods.py --pilot   # each method's learning rate, on seeds that the comparison never uses
    python benchmarks/methods.py           # the comparison, with the rates below

Runs go one to a core. Finished ones are kept in --out, so a second call goes on where the first stopped.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import shutil
from pathlib import Path
from statistics import fmean

os.environ["OMP_NUM_THREADS"] = "1"

import torch
import transformers
from methods_report import draw_curves, print_comparison, print_pilot
from small_model import save_small_model

import agentgym

# Every method has 8 episodes a task, the same rewards and the same clipped loss. Options are at their defaults.
METHODS = {
    "GRPO": {},
    "Turn-level GRPO": {"advantage": "turn_grpo"},
    "GiGPO": {"advantage": {"name": "gigpo", "invalid_penalty": 0.01}},
    "SALT": {"advantage": "salt"},
    "Tree-GRPO": {"advantage": "tree_grpo", "sampler": {"name": "tree", "trees": 2, "branches": 3}},
    "GRPO + ECHO": {"auxiliary": {"echo": {}}},
}
ENVS = {
    "RockPaperScissors-v0": {"oracle_steps": 150, "random_steps": 20, "tasks_per_step": 2, "budget": 4_000},
    "Sokoban-v0": {"oracle_steps": 500, "random_steps": 80, "tasks_per_step": 4, "budget": 16_000},
}
OPTIONS, REPLY_TOKENS = {"difficulty": 1}, 3
PILOT_SEEDS = {"RockPaperScissors-v0": [100, 101], "Sokoban-v0": [100]}
PILOT_RATES = [3e-5, 1e-4, 3e-4, 1e-3]
SEEDS = range(5)
RATES = {env: dict.fromkeys(METHODS, 3e-4) for env in ENVS}
RATES["RockPaperScissors-v0"] |= {"GRPO": 1e-3, "SALT": 1e-4}
HELDOUT_TASKS = 300


def recipe(env, model):
    return {
        "model": {"name": str(model), "device": "cpu", "max_batch": 64},
        "env": {"id": env, **OPTIONS},
        "tasks_per_step": ENVS[env]["tasks_per_step"],
        "rollout": {"max_turn_tokens": REPLY_TOKENS},
        "update": {"micro_batch_tokens": 768},
        "eval": {"tasks": 0},
    }


def heldout(env, model, limit=HELDOUT_TASKS):
    """An episode for each task, sampled as in training."""
    options = {"env_options": OPTIONS, "max_turn_tokens": REPLY_TOKENS, "concurrency": 32}
    return agentgym.collect(env, {"name": str(model), "device": "cpu"}, tasks="heldout", limit=limit, **options)


@torch.no_grad()
def observation_loss(model, trees):
    """Mean cross-entropy of observation bodies, by an ordinary forward pass for each episode."""
    module, losses = transformers.AutoModelForCausalLM.from_pretrained(model), []
    for tree in trees:
        nodes = list(tree.episodes[0].nodes())
        ids = torch.tensor(nodes[-1].context())
        each = torch.nn.functional.cross_entropy(module(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        for node in nodes:
            first = node.length - len(node.tokens) - 1
            losses += [loss for start, end in node.body for loss in each[first + start : first + end].tolist()]
    return fmean(losses)


def examine(env, model, folder):
    """Every model predicts the observations of the same held-out episodes: those that the start played."""
    shown = agentgym.read_trees(folder / "start" / "trees" / "000000-eval.jsonl")
    return {
        "success": fmean(tree.episodes[0].success for tree in heldout(env, model)),
        "observation_loss": observation_loss(model, shown),
    }


def blur(env, folder):
    """Imitate the random agent a little. The model then knows more than it shows, which is where RL starts from."""
    options = {"split": "train", "limit": 1000, "env_options": OPTIONS, "progress": False}
    agentgym.evaluate(env, "random", out=folder / "aimless", **options)
    imitation = {"steps": ENVS[env]["random_steps"], "learning_rate": 1e-4, "only_successes": False}
    own = {"steps": 0, "seed": 1000, "eval.tasks": 100, "eval.temperature": 1.0}
    own["warm_start"] = imitation | {"data": str(folder / "aimless")}
    agentgym.train(recipe(env, folder / "taught" / "model"), own, out=folder / "start", progress=False)


def warm_start(job):
    env, folder = job
    if not (folder / "start.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        parameters = save_small_model(folder / "random", env, OPTIONS)
        own = {"steps": 0, "seed": 1000, "warm_start": {"steps": ENVS[env]["oracle_steps"], "learning_rate": 1e-3}}
        agentgym.train(recipe(env, folder / "random"), own, out=folder / "taught", progress=False)
        blur(env, folder)
        found = examine(env, folder / "start" / "model", folder) | {"parameters": parameters}
        (folder / "start.json").write_text(json.dumps(found))
    return env, json.loads((folder / "start.json").read_text())


def unbranched_success(trees):
    """A subtree's first episode is an ordinary sample, so that trees and chains are measured alike."""
    firsts = [{e.subtree: e for e in reversed(tree.episodes)}.values() for tree in trees]
    return fmean(episode.success for episodes in firsts for episode in episodes)


def run(job):
    env, method, rate, seed, folder = job
    out = folder / f"{list(METHODS).index(method)}-{rate}-{seed}"
    if not (result := out.with_name(f"{out.name}.json")).exists():
        shutil.rmtree(out, ignore_errors=True)
        own = {"seed": seed, "steps": 10_000, "token_budget": ENVS[env]["budget"], "update.learning_rate": rate}
        lines = agentgym.train(
            recipe(env, folder / "start" / "model"), METHODS[method] | own, out=out, progress=False
        ).metrics
        by_step = itertools.groupby(agentgym.read_trees(out), key=lambda tree: tree.step)
        found = {
            "env": env,
            "method": method,
            "rate": rate,
            "seed": seed,
            "tokens": list(itertools.accumulate(line["tokens/sampled"] for line in lines)),
            "curve": [unbranched_success(trees) for _, trees in by_step],
            "env_steps": sum(line["env_steps"] for line in lines),
            "errors": sum(line["errors"] for line in lines),
        }
        result.write_text(json.dumps(found | examine(env, out / "model", folder)))
        shutil.rmtree(out)
    return json.loads(result.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--pilot", action="store_true")
    parser.add_argument("--rate", type=float, help="one learning rate for every method")
    parser.add_argument("--out", type=Path, default=Path("runs/methods"))
    arguments = parser.parse_args()
    folders = {env: arguments.out / env for env in ENVS}
    jobs = [
        (env, method, rate, seed, folders[env])
        for env, method in itertools.product(ENVS, METHODS)
        for seed in (PILOT_SEEDS[env] if arguments.pilot else SEEDS)
        for rate in (PILOT_RATES if arguments.pilot else [arguments.rate or RATES[env][method]])
    ]
    quiet = transformers.logging.disable_progress_bar
    with multiprocessing.get_context("spawn").Pool(initializer=quiet) as pool:
        starts = dict(pool.map(warm_start, folders.items(), chunksize=1))
        results = pool.map(run, jobs, chunksize=1)
    if arguments.pilot:
        print_pilot(results)
    else:
        print_comparison(results, starts)
        draw_curves(results, arguments.out / "comparison.png")


if __name__ == "__main__":
    main()
