"""The presets that have an environment of their own."""

import json

from tests.support.sandbox_setup import need

PROBLEM = {"prompt": "Double a number.", "test_list": ["assert f(2) == 4"], "code": "def f(x): return 2 * x"}
SMALL = {"tasks_per_step": 1, "sampler.samples": 2, "rollout.max_turns": 2}
WHEN_REWARDS_ARE_EQUAL = {"auxiliary.entropy": {}}  # so that a model that never succeeds is still updated


def random_crypto(model, folder):
    need("bubblewrap")
    return {"env": "Ciphers-v0"} | SMALL | WHEN_REWARDS_ARE_EQUAL


def codegym(model, folder):
    return {"env": "CodeGym-v0", "env.families": "BinarySearch"} | SMALL | WHEN_REWARDS_ARE_EQUAL


def reveal(model, folder):
    need("bubblewrap")
    data = folder / "problems.jsonl"
    data.write_text(json.dumps(PROBLEM))
    return {"env": "ReVeal-v0", "env.data": str(data), "env.rounds": 1} | SMALL


def llm_in_sandbox(model, folder):
    need("bubblewrap")
    return {"env": "Documents-v0"} | SMALL | WHEN_REWARDS_ARE_EQUAL


SETUPS = {"random-crypto": random_crypto, "codegym": codegym, "reveal": reveal, "llm-in-sandbox": llm_in_sandbox}
