"""Trees built by hand, for the tests of credit and losses."""

from dataclasses import replace

import torch

from agentgym import Episode, Message, Tree
from agentgym.agents.roles.local_backend import LocalBackend
from agentgym.core.tree import Node, Turn
from agentgym.learner.batches import Batches
from agentgym.learner.learner import Learner, Plan
from agentgym.learner.objective import Objective
from agentgym.learner.rows import Row
from agentgym.models.local.loading import LocalModel
from agentgym.models.local.policy import LocalPolicy
from agentgym.plugins.needs import read_needs
from agentgym.seams import Plugin
from agentgym.trainers.recipes.files import load_recipe
from agentgym.trainers.recipes.methods import load_methods
from tests.support.judges import longer_is_better

LOSSES_THAT_TRAIN_AT_ZERO_ADVANTAGE = ("flowrl", "oreo", "kimi")


def prompt(tokens=(1,)):
    return Node(None, "prompt", (Message("user", "task"),), "task", tuple(tokens))


def action(parent, tokens=(2,), logprobs=None, stop_reason="stop"):
    logprobs = (-1.0,) * len(tokens) if logprobs is None else tuple(logprobs)
    return Node(parent, "action", (Message("assistant"),), "", tuple(tokens), logprobs, 0, stop_reason)


def observation(parent, tokens=(3,), body=None, warning=()):
    body = ((0, len(tokens)),) if body is None else body
    return Node(parent, "observation", (Message("tool"),), "", tuple(tokens), body=body, warning=warning)


def scored(outcome, subtree=0):
    """A one-turn episode. An outcome of None is a failure of the infrastructure."""
    root = prompt()
    if outcome is None:
        return Episode(root, (Turn(action(root)),), ending="error", error="grader timed out", subtree=subtree)
    return Episode(root, (Turn(action(root)),), {"outcome": outcome}, subtree=subtree)


def with_turns(outcome, turns):
    """`turns` has a (turn reward or None, whether the environment replied) for each turn."""
    context = root = prompt()
    built = []
    for reward, replied in turns:
        said = action(context)
        reply = observation(said) if replied else None
        built.append(Turn(said, reply, {} if reward is None else {"turn": reward}))
        context = reply or said
    return Episode(root, tuple(built), {"outcome": outcome})


def steps(rewards, seen=None, said=None, invalid=None):
    """An episode with these turn rewards, the last being its outcome. `seen` is what comes before each action."""
    count = len(rewards)
    seen, said, invalid = [*(seen or [""] * count), ""], said or [""] * count, invalid or [False] * count
    context = root = replace(prompt(), messages=(Message("user", seen[0]),))
    turns = []
    for n, reward in enumerate([*rewards[:-1], 0]):
        acted = replace(action(context), messages=(Message("assistant", said[n]),))
        reply = Message("user", seen[n + 1], error="malformed" if invalid[n] else None)
        context = replace(observation(acted), messages=(reply,))
        turns.append(Turn(acted, context, {"turn": reward}))
    return Episode(root, tuple(turns), {"outcome": rewards[-1]}, success=rewards[-1] >= 1)


def tree(episodes):
    return Tree("Test-v0", "0", tuple(episodes))


def one_turn(tokens, gain, root=(9, 8), **fields):
    root = prompt(root)
    return Episode(root, (Turn(action(root, tokens, **fields)),), advantages=(gain,))


def methods(**tables):
    """The plug-ins that a recipe with these tables selects."""
    roles = {"teacher": "not/loaded", "critic": "not/loaded", "judge": longer_is_better}
    return load_methods(load_recipe({"model": "unused", "env": "unused", "models": roles, **tables}))


def supply_models(chosen, model, chat):
    """Make `model` the teacher and every second model that the chosen losses name."""
    teacher = chosen.objective.teacher
    roles = [*chosen.objective.second, *([teacher.model._find_role()] if teacher and teacher.model else [])]
    for role in roles:
        role.provide(LocalBackend(LocalModel(model, chat, LocalPolicy(model, chat.template.decode))))


def credit(chosen, trees):
    """The trees after the scoring and the credit of the chosen methods."""
    return chosen.assign_credit(chosen.score(trees))


def plugin(seam, call):
    """A function or an instance as the trainer holds it."""
    return Plugin("own", call, read_needs(seam, call, seam))


def objective(policy_loss, auxiliary=None):
    auxiliary = {label: plugin("auxiliary", loss) for label, loss in (auxiliary or {}).items()}
    return Objective(plugin("policy_loss", policy_loss), auxiliary)


def make_learner(model, settings, objective, temperature, chat=None, ranks=None, *, streams=False):
    """A learner for a run of one stage."""
    return Learner(model, [Plan(settings, objective, temperature, streams)], chat, ranks)


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def rows(kinds, **columns):
    """The learner's rows, from a table of token kinds (a 0/1 mask will do) and tables for other fields."""
    return [
        Row(scored(0), kinds=list(own), **{name: list(table[index]) for name, table in columns.items()})
        for index, own in enumerate(kinds)
    ]


def batch(chosen, lines, logp, entropy=None, step=1, vocabulary=100):
    logp = tensor(logp).requires_grad_()
    entropy = torch.zeros_like(logp) if entropy is None else tensor(entropy).requires_grad_()
    return Batches(lines, chosen.update, step, vocabulary).of(lines, logp, entropy)
