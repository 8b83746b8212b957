"""Numbers from the methods' own code, each run through the plug-ins that a recipe selects.

Every case of every file in `vectors/` is run. A file whose method has no runner here fails.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from trees import scored, tree, with_turns

from agentgym.envs.swe import similarity
from agentgym.trainers.batch import Batch, Totals
from agentgym.trainers.methods import load_methods
from agentgym.trainers.recipe_files import load_recipe
from agentgym.trainers.rows import Kind, Row

FILES = [json.loads(path.read_text()) for path in sorted((Path(__file__).parent / "vectors").glob("*.json"))]


def methods(**tables):
    return load_methods(load_recipe({"model": "unused", "env": "unused", **tables}))


def advantages(episodes, groups, **advantage):
    """Each episode's advantages by turn, in the order given."""
    members = {group: [i for i, own in enumerate(groups) if own == group] for group in groups}
    trees = methods(advantage=advantage).credit([tree(episodes[i] for i in ids) for ids in members.values()])
    found = {
        i: e.advantages
        for ids, t in zip(members.values(), trees, strict=True)
        for i, e in zip(ids, t.episodes, strict=True)
    }
    return [found[index] for index in range(len(episodes))]


def grpo(params, inputs):
    episodes = [scored(reward) for reward in inputs["rewards"]]
    return {
        "advantages": [a for (a,) in advantages(episodes, inputs["group_ids"], name="grpo", single="reward", **params)]
    }


def tree_grpo(params, inputs):
    subtrees = [inputs["tree_ids"].index(name) for name in inputs["tree_ids"]]
    episodes = list(map(scored, inputs["rewards"], subtrees))
    terms = {"intra": {"inter": 0}, "inter": {"intra": 0}, "advantages": {}}
    return {
        term: [
            a for (a,) in advantages(episodes, inputs["group_ids"], name="tree_grpo", single="reward", **params, **only)
        ]
        for term, only in terms.items()
    }


def mt_grpo(params, inputs):
    columns = (inputs[key] for key in ("turn_rewards", "outcome_rewards", "num_turns", "first_result_after_turn"))
    episodes = [
        with_turns(outcome, [(reward if n == (result or turns) else None, n == result) for n in range(1, turns + 1)])
        for reward, outcome, turns, result in zip(*columns, strict=True)
    ]
    groups = [index // params["group_size"] for index in range(len(episodes))]
    return {
        "advantages": advantages(episodes, groups, name="turn_grpo", turn_coef=params["turn_coef"], eps=params["eps"])
    }


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def batch(logp, kinds, **fields):
    logp, kinds = tensor(logp).requires_grad_(), torch.tensor(kinds)
    zeros = dict.fromkeys(["old_logp", "advantages", "turns", "entropy"], torch.zeros_like(logp))
    masks = {"mask": kinds == Kind.ACTION, "body_mask": kinds == Kind.BODY, "warning_mask": kinds == Kind.WARNING}
    return Batch(logp=logp, totals=Totals.of([Row(kinds=row) for row in kinds.tolist()]), **masks, **zeros | fields)


def with_gradient(loss, rows):
    return {"loss": loss.item(), "grad_logp": torch.autograd.grad(loss, rows.logp)[0].tolist()}


def ppo_clip(params, inputs):
    options = {key: params[key] for key in ("eps_low", "eps_high", "dual_clip")}
    given = {"old_logp": tensor(inputs["old_logp"]), "advantages": tensor(inputs["advantages"])}
    rows = batch(inputs["logp"], inputs["mask"], aggregation=params["agg"], horizon=params["horizon"], **given)
    token_loss = methods(policy_loss={"name": "clip", **options}).policy_loss(rows)
    return with_gradient(rows.aggregate(token_loss * tensor(inputs.get("weights", 1.0))), rows)


def echo(params, inputs):
    # Observation tokens that are not targets are warnings. They go in extra columns at the end.
    width, extra = len(inputs["logp"][0]), max(inputs["full_observation_counts"])
    kinds = [
        [Kind.BODY * target for target in targets] + [Kind.WARNING * (n < count - sum(targets)) for n in range(extra)]
        for targets, count in zip(inputs["target_mask"], inputs["full_observation_counts"], strict=True)
    ]
    rows = batch([row + [-1.0] * extra for row in inputs["logp"]], kinds)
    options = {"aggregation" if key == "agg" else key: value for key, value in params.items()}
    result = with_gradient(methods(auxiliary={"echo": options}).auxiliary["echo"](rows), rows)
    assert not np.array(result["grad_logp"])[:, width:].any()
    return result | {"grad_logp": [row[:width] for row in result["grad_logp"]]}


def kl_estimators(params, inputs):
    """k3 is the estimator that the `kl` loss uses."""
    loss = methods(auxiliary={"kl": {"weight": 1.0}}).auxiliary["kl"]
    tokens = [
        batch([[p]], [[1]], ref_logp=tensor([[q]])) for p, q in zip(inputs["logp"], inputs["ref_logp"], strict=True)
    ]
    results = [with_gradient(loss(token), token) for token in tokens]
    return {"k3": {"value": [r["loss"] for r in results], "grad": [r["grad_logp"][0][0] for r in results]}}


def loss_aggregation(params, inputs):
    modes = ["token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
    batches = {mode: batch(inputs["token_loss"], inputs["mask"], aggregation=mode, **params) for mode in modes}
    return {mode: rows.aggregate(rows.logp).item() for mode, rows in batches.items()}


def swe_rl(params, inputs):
    edits = map(similarity.parse_edits, inputs["outputs"])
    return {"rewards": [similarity.reward_for_edits(edit, inputs["files"], inputs["oracle_files"]) for edit in edits]}


RUNNERS = {
    run.__name__: run for run in (grpo, tree_grpo, mt_grpo, ppo_clip, echo, kl_estimators, loss_aggregation, swe_rl)
}
NOT_IMPLEMENTED = {"kl_estimators": {"k1", "k2", "k3+"}}


def assert_close(got, expected, tolerance):
    if isinstance(expected, dict):
        assert got.keys() == expected.keys()
        for key in expected:
            assert_close(got[key], expected[key], tolerance)
    elif isinstance(expected, list):
        for pair in zip(got, expected, strict=True):
            assert_close(*pair, tolerance)
    else:
        assert abs(got - expected) <= tolerance["abs"] + tolerance["rel"] * abs(expected)


@pytest.mark.parametrize(
    ("file", "case"), [pytest.param(f, case, id=f"{f['method']}: {case['name']}") for f in FILES for case in f["cases"]]
)
def test_matches_the_reference(file, case):
    left_out = NOT_IMPLEMENTED.get(file["method"], ())
    expected = {key: value for key, value in case["expected"].items() if key not in left_out}
    assert_close(RUNNERS[file["method"]](case["params"], case["inputs"]), expected, file["tolerance"])


def test_every_runner_has_a_file():
    assert {file["method"] for file in FILES} >= RUNNERS.keys()
