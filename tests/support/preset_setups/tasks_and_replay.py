"""The presets that choose or make tasks, help with the hard ones, or replay earlier episodes."""

import agentgym

FOUR = {"sampler.samples": 4}
LEVELS = {"env": "Mix-v1", "env.parts.easy.id": "Parity-v0", "env.parts.hard.id": "Flat-v0"}
SUMS = [{"prompt": f"What is {n} and {n + 1}?", "answer": str(2 * n + 1)} for n in range(4)]
DOUBLING = {"prompt": "Double a number.", "test_list": ["assert f(2) == 4"], "code": "def f(x): return 2 * x"}


def _h1(model, folder):
    agentgym.register("Sums-v0", agentgym.ToolEnv, data=SUMS, heldout=0)
    return FOUR | {"env": "Sums-v0", "task_sampler.longest": 2}


_KEYS = {
    "dps": FOUR,
    "e2h": FOUR | LEVELS,
    "dots": FOUR | {"task_sampler.samples": 2, "tasks_per_step": 2, "task_sampler.survey": 3},
    "re-schedule": FOUR | {"task_sampler.branches": 2, "task_sampler.depth": 2},
    "pairing": FOUR | {"task_sampler.samples": 3, "task_sampler.rare": 1},
    "coderl-plus": {"env": "Code-v0", "env.data": [DOUBLING], "sampler.samples": 2, "tasks_per_step": 1},
    "reverse-curriculum": FOUR,
    "ghpo": {"sampler.samples": 2},
    "lope": {"sampler.samples": 2, "sampler.retries": 2, "sampler.min_words": 2, "sampler.max_words": 4},
    "ar3po": {"sampler.samples": 2},
    "rlep": FOUR,
    "ettrl": {"sampler.trees": 2, "sampler.points": 1, "sampler.branches": 1},
}
SETUPS = {name: lambda model, folder, keys=keys: keys for name, keys in _KEYS.items()} | {"h1": _h1}
