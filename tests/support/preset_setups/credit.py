import agentgym

_FOUR = {"sampler.samples": 4}


class Twice(agentgym.Env):
    """Two turns that noise wins half of the time, and the oracle always."""

    blocking = False
    replayable = True
    tasks = agentgym.load_tasks([{"prompt": f"Say {n}"} for n in range(4)], heldout=0)

    def reset(self, *, seed=None, options=None):
        self.turns = 0
        return super().reset(seed=seed, options=options)

    def step(self, action):
        self.turns += 1
        ended = self.turns == 2
        won = ended and (action == "win" or sum(action.encode()) % 2 == 0)
        return "Again.", float(won), ended, False, {}

    def oracle(self):
        return "win"


def _blockwise(model, folder):
    agentgym.register("Twice-v0", Twice)
    return _FOUR | {"env": "Confidence-v0", "env.inner": "Twice-v0"}


def _conciser(model, folder):
    return _FOUR | {"steps": 1, "stages.shorten.steps": 1, "stages.reason.filters.dynamic.rounds": 1}


def _mrt(model, folder):
    agentgym.register("Twice-v0", Twice)
    return {"env": "Twice-v0", "sampler.samples": 2, "sampler.forced": 2, "sampler.beginning": "So"}


_PLAIN = ("grpo-vps", "outcome-exploration", "t-spmo", "dro", "spurious-rewards", "noisy-rewards", "reasoning-pattern")
SETUPS = dict.fromkeys(_PLAIN, lambda model, folder: _FOUR) | {"blockwise": _blockwise, "conciser": _conciser}
SETUPS["mrt"] = _mrt
