"""Long sweeps that can be stopped and started again, and that keep no weights."""

import json
from pathlib import Path

import agentgym


def sweep(recipe, grid, out, describe=lambda run: run.metrics):
    """What `describe` says of each run of a sweep. A run's weights take 2 GB, so they are deleted afterwards."""
    finished = Path(out, "finished.json")
    if not finished.exists():
        runs = agentgym.sweep(recipe, grid, out=out, resume=True, progress=False)
        finished.write_text(json.dumps([describe(run) for run in runs]))
    for weights in Path(out).rglob("*.safetensors"):
        weights.unlink()
    return json.loads(finished.read_text())
