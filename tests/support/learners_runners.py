"""For each file of vectors on heads, hidden states, second models and updaters, a function of its name."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch

from agentgym.learner.batches import Batches, refine_advantages, refine_step
from tests.support.trees import batch, methods, rows, scored, tensor, tree


def _ready_for_second_stage(lines):
    """Give rows what the pass before the update would have."""
    for row in lines:
        zeros = [0.0] * len(row.kinds)
        row.own_logprobs = np.array(zeros)
        row.old_logprobs = row.old_entropy = zeros
    return lines


def _in_groups(lines, size):
    groups = [[] for _ in lines]
    for index, row in enumerate(lines):
        row.group = groups[index // size]
        row.group.append(row.episode)


def _with_head(chosen, lines, logp, values):
    return Batches(lines, chosen.update, 1, 100).of(lines, logp, torch.zeros_like(logp), values[..., None])


def _slope(loss, by):
    return torch.autograd.grad(loss, by, retain_graph=True)[0].tolist()


def prime_advantage(params, inputs):
    chosen = methods(preset="prime", advantage={"scaling": "none"}, filters={"prime_filter": False})
    size = params["group_size"]
    outcomes = inputs["outcomes"]
    trees = [tree(map(scored, outcomes[start : start + size])) for start in range(0, len(outcomes), size)]
    episodes = [episode for each in chosen.assign_credit(trees) for episode in each.episodes]
    lines = _ready_for_second_stage(rows([1] * len(rewards) for rewards in inputs["process_rewards"]))
    _in_groups(lines, size)
    for row, episode, rewards in zip(lines, episodes, inputs["process_rewards"], strict=True):
        row.advantages = list(episode.advantages) * len(rewards)
        row.second_log_ratio = np.array(rewards)
    refine_step(lines, chosen.objective.advantage.refine_step)
    return {"returns": [row.returns.tolist() for row in lines], "advantages": [row.advantages for row in lines]}


def distilled_rl(params, inputs):
    chosen = methods(preset="distilled-rl", advantage=params)
    lines = rows(inputs["mask"], old_logprobs=inputs["old_logp"])
    for row, teacher, advantage in zip(lines, inputs["teacher_logp"], inputs["episode_advantages"], strict=True):
        row.teacher_logprobs = np.array(teacher)
        row.advantages = [advantage] * len(teacher)
    given = refine_advantages(batch(chosen, lines, inputs["old_logp"]), lines, chosen.objective.advantage.refine)
    return {"advantages": (given.advantages * given.mask).tolist()}


def flowrl(params, inputs):
    chosen = methods(preset="flowrl", policy_loss=params | {"clip": False})
    logp = tensor(inputs["logp"]).requires_grad_()
    advantages = tensor(inputs["advantages"])[:, None].expand_as(logp).tolist()
    lines = rows(inputs["mask"], old_logprobs=inputs["old_logp"], advantages=advantages)
    log_z = tensor(inputs["log_z"]).requires_grad_()
    given = _with_head(chosen, lines, logp, log_z[:, None].expand_as(logp))
    loss = chosen.objective.terms(replace(given, ref_logp=tensor(inputs["ref_logp"])))["policy"]
    return {"loss": loss.item(), "grad_logp": _slope(loss, logp), "grad_log_z": _slope(loss, log_z)}


def oreo(params, inputs):
    auxiliary = {"oreo_value": {"level": params["level"]}, "gkd": False}
    chosen = methods(preset="oreo", policy_loss=params, advantage={"beta": params["beta"]}, auxiliary=auxiliary)
    turns = (np.cumsum(inputs["states"], axis=1) - 1).clip(min=0)
    lines = _ready_for_second_stage(rows(inputs["mask"], turns=turns, advantages=np.zeros_like(turns)))
    for index, row in enumerate(lines):
        row.episode = scored(inputs["rewards"][index])
        row.own_logprobs = np.array(inputs["logp"][index])
        row.reference_logprobs = np.array(inputs["ref_logp"][index])
        row.old_values = np.array(inputs["values"][index])[:, None]
    refine_step(lines, chosen.objective.advantage.refine_step)
    logp = tensor(inputs["logp"]).requires_grad_()
    values = tensor(inputs["values"]).requires_grad_()
    given = replace(_with_head(chosen, lines, logp, values), ref_logp=tensor(inputs["ref_logp"]))
    [of_critic] = chosen.objective.second.values()
    value_loss = of_critic.terms(given)["oreo_value"]
    policy_loss = chosen.objective.terms(given)["policy"]
    return {
        "value_loss": value_loss.item(),
        "grad_values": _slope(value_loss, values),
        "policy_loss": policy_loss.item(),
        "grad_logp": _slope(policy_loss, logp),
    }


def pacs(params, inputs):
    chosen = methods(preset="pacs", auxiliary={"pacs": {"beta": params["beta"], "balance": params["balance"]}})
    lines = rows(inputs["mask"], old_logprobs=inputs["old_logp"])
    for row, label in zip(lines, inputs["labels"], strict=True):
        row.episode = replace(row.episode, success=bool(label))
    _in_groups(lines, params["group_size"])
    given = batch(chosen, lines, inputs["logp"])
    loss = chosen.objective.terms(given)["pacs"]
    return {"loss": loss.item(), "grad_logp": _slope(loss, given.logp)}


def resrl(params, inputs):
    """With every advantage at 1, the final advantages are the weights."""
    chosen = methods(preset="resrl", advantage=params | {"positive_weight": 1.0})
    mask = np.array(inputs["mask"], dtype=bool)
    lines = _ready_for_second_stage(rows(inputs["mask"], advantages=np.ones(mask.shape)))
    states = {}
    for row, positive, hidden, sampled in zip(lines, inputs["positive"], inputs["hidden"], mask, strict=True):
        row.episode = replace(row.episode, success=bool(positive))
        states[row] = np.array(hidden)[sampled]
    refine_step(lines, chosen.objective.advantage.refine_step, lambda row, layer: states[row])
    return {"weights": np.where(mask, [row.advantages for row in lines], 1).tolist()}


def es_update(params, inputs):
    """The members get the case's noise, in the order in which they are tried."""
    chosen = methods(preset="es", updater=params | {"members": len(inputs["rewards"])})
    updater = chosen.plugins["updater"]["updater"].call
    weights = tensor(inputs["weights"])
    members = {}
    updater.noise = lambda seed, name, weight: tensor(inputs["noise"][members.setdefault(seed, len(members))])

    def play(change):
        change("weight", weights)
        return [tree([scored(inputs["rewards"][len(members) - 1])])]

    change = updater(SimpleNamespace(seed=0, play=play))
    return {"weights": (weights + change("weight", weights) if change else weights).tolist()}
