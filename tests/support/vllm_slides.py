"""A short run with pictures on a vLLM server."""

import agentgym
from tests.support.vision import Slides


def train(model, url, folder, *keys):
    agentgym.register("Slides-v0", Slides)
    recipe = {"model": model, "env": "Slides-v0", "steps": 2, "tasks_per_step": 1, "eval.tasks": 0}
    recipe |= {"sampler.samples": 2, "rollout.max_turn_tokens": 3, "auxiliary.echo": True}
    engine = ["engine=vllm", f'engine.urls=["{url}"]']
    return agentgym.train(recipe, [*engine, *keys], out=folder / "run", progress=False)
