"""For each file of vectors on choosing tasks and on retries, a function of its name that computes a case."""

from dataclasses import replace

import numpy as np
import torch

import agentgym
from agentgym.methods.tasks.dots import predicted_rates
from tests.support.trees import batch, credit, methods, rows, scored, tree


def _task_sampler(name, **options):
    call = methods(task_sampler={"name": name, **options}).task_sampler.call
    return getattr(call, "func", call)


def dps(params, inputs):
    sampler = _task_sampler("dps", **params)
    predicted = []
    for rates in inputs["steps"]:
        groups = {id: [replace(scored(0), success=n < rate * 1000) for n in (0, 999)] for id, rate in rates.items()}
        sampler.observe([replace(tree(group), task=id) for id, group in groups.items()])
        predicted.append(sampler.predictions(inputs["tasks"]).tolist())
    return {"predicted": predicted, "counts": sampler._chains(inputs["tasks"])[0].tolist()}


def e2h(params, inputs):
    options = {name: params[name] for name in params.keys() & {"schedule", "mu_exp", "sigma"}}
    if params.get("min_prob", True) is not True:
        options["floor"] = float(params["min_prob"])
    sampler = _task_sampler("e2h", **options)
    chances = [sampler.probabilities(params["levels"], step, params["total"]) for step in inputs["steps"]]
    return {"probabilities": [each.tolist() for each in chances]}


def dots(params, inputs):
    predicted = predicted_rates(*(np.array(inputs[name]) for name in ("tasks", "reference", "measured")))
    logits = torch.tensor(_task_sampler("dots", **params).logits(predicted))
    return {"predicted": predicted.tolist(), "probabilities": logits.softmax(0).tolist()}


def lope(params, inputs):
    options = dict(params)
    chosen = methods(preset="lope", update={"aggregation": options.pop("agg")}, policy_loss=options)
    others = list(inputs["all_rewards"])
    for reward in inputs["rewards"]:
        others.remove(reward)
    pairs = zip(inputs["rewards"], inputs["perturbed"], strict=True)
    trained = [replace(scored(reward), notes={"perturbation": "lorem"} if flag else {}) for reward, flag in pairs]
    [group] = credit(chosen, [tree([*trained, *(replace(scored(each), set_aside="baseline") for each in others)])])
    advantages = [episode.advantages[0] for episode in group.episodes if episode.advantages]
    by_token = [[advantage] * len(inputs["mask"][0]) for advantage in advantages]
    lines = rows(inputs["mask"], old_logprobs=inputs["old_logp"], advantages=by_token)
    for line, episode in zip(lines, trained, strict=True):
        line.episode = episode
    given = batch(chosen, lines, inputs["logp"])
    loss = sum(chosen.objective.terms(given).values())
    [gradient] = torch.autograd.grad(loss, given.logp)
    return {"advantages": advantages, "loss": loss.item(), "grad_logp": gradient.tolist()}


def coderl_plus_reward(params, inputs):
    row = {"code": "pass", "output": inputs["output"], "variables": inputs["variables"]}
    env = agentgym.make("PredictExecution-v0", data=[row], heldout=0)
    rewards = []
    for reply in inputs["replies"]:
        env.reset(seed=0)
        rewards.append(env.step(reply)[1])
    return {"rewards": rewards}
