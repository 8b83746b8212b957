from tests.support.judged_trees import by_parity


def _judged(**keys):
    return lambda model, folder: {"models.judge": by_parity, "sampler.samples": 4, **keys}


SETUPS = {name: _judged() for name in ("clip-delta", "ppr", "rlanything", "vppo", "faithrl", "sotopia-rl")}
SETUPS["prorag"] = _judged(**{"rewards.turn_judge.form": "rating"})
SETUPS["prof"] = _judged(**{"advantage.keep": 2})
