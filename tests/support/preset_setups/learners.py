import json

import agentgym

SMALL = {"sampler.samples": 4}


class Prompts(agentgym.Env):
    """One reply to each prompt of a pair file, which earns nothing."""

    blocking = False

    def __init__(self, data):
        self.tasks = agentgym.load_tasks(data, heldout=0)

    def step(self, action):
        return "", 0.0, True, False, {}


def pair_file(folder):
    rows = [{"prompt": f"Say {n}", "chosen": f"It is {n}.", "rejected": "No" + "!" * n} for n in range(4)]
    path = folder / "pairs.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def mpo(model, folder):
    """An untrained reward model's gaps are small, so each stage gets a threshold that leaves it every pair."""
    agentgym.register("Prompts-v0", Prompts)
    data = pair_file(folder)
    thresholds = {"stages.dpo.filters.mpo_pairs.threshold": -100.0, "stages.ppo.task_sampler.threshold": 100.0}
    return {"episodes": data, "env": "Prompts-v0", "env.data": data, **thresholds}


def _with(**keys):
    return lambda model, folder: SMALL | keys


SETUPS = {
    "prime": _with(),
    "distilled-rl": lambda model, folder: SMALL | {"models.teacher": model, "models.teacher.precision": "bfloat16"},
    "flowrl": _with(),
    "oreo": lambda model, folder: {"sampler.samples": 2},
    "oreal": _with(policy_loss={"frozen_steps": 1}),
    "clipo": _with(auxiliary={"clipo_head": {"outputs": 16}}),
    "odin": _with(),
    "mpo": mpo,
    "pacs": _with(update={"minibatches": 2}),
    "resrl": _with(advantage={"rank": 4}),
    "es": lambda model, folder: {"updater.members": 3, "updater.sigma": 0.05},
    "kimi": _with(rewards={"kimi_length": {"after_step": 1}}),
    "pnpo": _with(update={"epochs": 2}),
    "starpo-critic": _with(),
    "mu-grpo": _with(update={"minibatches": 2}),
}
