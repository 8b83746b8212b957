# A random model writes nothing that is well formed, so all its rewards are equal. The entropy bonus gives it updates.
_ENTROPY = {"auxiliary.entropy.weight": 0.01}
DOUBLING = {"prompt": "Double a number.", "test_list": ["assert f(2) == 4"], "code": "def f(x): return 2 * x"}

SETUPS = {
    "magrpo": lambda model, folder: {
        "env": {"id": "TeamSum-v0", "players": {"first": "policy", "second": "partner"}},
        "models.partner": {"name": "policy", "train": True},
        "sampler.samples": 2,
        "tasks_per_step": 2,
        **_ENTROPY,
    },
    "absolute-zero": lambda model, folder: {
        "env": "ProgramPuzzles-v0",
        "task_sampler.references": 1,
        "tasks_per_step": 12,
        **_ENTROPY,
    },
    "opensir": lambda model, folder: {
        "env": "GuessNumber-v1",
        "models.embedder": model,
        "sampler.samples": 2,
        "tasks_per_step": 2,
        **_ENTROPY,
    },
    "code-a1": lambda model, folder: {
        "env": {"id": "CodeDuel-v0", "data": [DOUBLING], "heldout": 0},
        "sampler.samples": 2,
        "tasks_per_step": 1,
        **_ENTROPY,
    },
}
