"""The quickstart's held-out success and wall time by seed, and the time that importing takes.

Run it on an otherwise idle machine, with the model already downloaded.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def import_seconds(module: str) -> float:
    code = f"import time; began = time.perf_counter(); import {module}; print(time.perf_counter() - began)"
    return float(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)


def imports() -> dict[str, float]:
    """Medians of alternating runs. Gymnasium is the floor, since agentgym imports it."""
    runs = [(import_seconds("agentgym"), import_seconds("gymnasium")) for _ in range(9)]
    ours, floor = map(statistics.median, zip(*runs, strict=True))
    return {"agentgym_seconds": ours, "gymnasium_seconds": floor, "ratio": ours / floor}


def quickstart(seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        command = [sys.executable, "-m", "agentgym", "train", "quickstart", f"seed={seed}", "--out", folder]
        subprocess.run(command, stdout=sys.stderr, check=True)
        seconds = time.perf_counter() - began
        first, *steps = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return {
        "seed": seed,
        "before": first["eval/success_rate"],
        "after": steps[-1]["eval/success_rate"],
        "seconds": seconds,
        "tokens_saved": 1 - sum(s["tokens/computed"] for s in steps) / sum(s["tokens/in_rows"] for s in steps),
        "logprob_gap": max(step["logprob_gap"] for step in steps),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    seeds = parser.parse_args().seeds
    print(json.dumps({"import": imports(), "runs": [quickstart(seed) for seed in seeds]}, indent=2))
