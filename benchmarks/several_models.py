"""What a critic, a teacher and stored episodes each teach SmolLM2-135M-Instruct on Lookup-v0.

It runs the recipes in trainers/, in a folder where a finished run is not repeated. The teacher and the stored episodes
come from one run of quickstart-v0, whose trees branch.
"""

import argparse
import contextlib
import json
from pathlib import Path

import agentgym

RECIPES = Path(__file__).resolve().parent.parent / "trainers"
METHODS = ["ppo", "distill", "sft", "dpo", "step_dpo"]
START = "HuggingFaceTB/SmolLM2-135M-Instruct"


def evaluate(model, out):
    """Greedy play of 100 held-out tasks, under the quickstart's limits."""
    limits = {"env_options": {"max_turns": 3}, "max_turn_tokens": 12}
    [result] = agentgym.evaluate("Lookup-v0", model, limit=100, out=out, resume=True, progress=False, **limits)
    return result["success_rate"]


def prepare():
    agentgym.train("quickstart-v0", {"eval.tasks": 0}, out="runs/quickstart", resume=True, progress=False)
    if not Path("runs/successes.jsonl").exists():
        agentgym.export("runs/quickstart", out="runs/successes.jsonl", successes=True)
    print(json.dumps({"start": evaluate(START, "start"), "teacher": evaluate("runs/quickstart/model", "teacher")}))


def measure(method, seed):
    name = f"{method}-{seed}"
    keys = {"seed": seed, "eval.tasks": 0}
    run = agentgym.train(RECIPES / f"lookup_{method}.toml", keys, out=f"runs/{name}", resume=True, progress=False)
    success = evaluate(str(run.path / "model"), name)
    [gain] = agentgym.compare("start", name)
    print(json.dumps({"method": method, "seed": seed, "success": success, "gain": gain}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("build/several-models"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(arguments.out):
        prepare()
        for method in arguments.methods:
            for seed in arguments.seeds:
                measure(method, seed)
