"""Rewritten replies are imitated beside the policy loss, and change nothing else."""

from dataclasses import replace

import pytest
import torch

from agentgym import Episode
from agentgym.core.tree import Turn
from agentgym.core.tree_records import read_record, tree_record
from agentgym.models.local.language_model import LanguageModel
from tests.support import models
from tests.support.trees import action, credit, make_learner, methods, prompt, tree

ROOT = prompt((9, 8))
REWRITES = [(5, 6, 7), (), (4, 4)]


def group(*, rewritten):
    episodes = []
    for number, tokens in enumerate(REWRITES):
        played = Episode(ROOT, (Turn(action(ROOT, (number + 1, 3), logprobs=())),), {"outcome": number})
        rewrites = (action(ROOT, tokens, logprobs=()),) if tokens and rewritten else ()
        episodes.append(replace(played, rewrites=rewrites))
    return tree(episodes)


def tiny():
    return models.tiny("llama", dtype=torch.float64, num_hidden_layers=1)


def gradient_of(module):
    return torch.cat([weight.grad.flatten() for weight in module.parameters()])


def gradient(auxiliary, *, rewritten, **settings):
    module = tiny()
    chosen = methods(auxiliary=auxiliary)
    learner = make_learner(LanguageModel(module), chosen.update.model_copy(update=settings), chosen.objective, 0.7)
    learner.backward(credit(chosen, [group(rewritten=rewritten)]))
    return gradient_of(module)


@pytest.mark.parametrize("settings", [{}, {"packing": False, "micro_batch_tokens": 4}])
def test_the_gradient_is_the_policys_plus_cross_entropy_however_the_step_is_cut(settings):
    module = tiny()
    for tokens in filter(None, REWRITES):
        logits = module(torch.tensor([[*ROOT.tokens, *tokens]])).logits[0, 1:-1]
        (0.5 / 5 * torch.nn.functional.cross_entropy(logits, torch.tensor(tokens), reduction="sum")).backward()
    expected = gradient({}, rewritten=False) + gradient_of(module)
    found = gradient({"imitate_rewrites": {"weight": 0.5}}, rewritten=True, **settings)
    assert (found - expected).norm() <= 1e-5 * expected.norm()


def test_rewrites_and_their_loss_do_nothing_without_each_other():
    plain = gradient({}, rewritten=False)
    assert torch.allclose(gradient({}, rewritten=True), plain)
    assert torch.allclose(gradient({"imitate_rewrites": {}}, rewritten=False), plain)


def test_rewrites_are_stored_and_only_they_raise_the_format():
    record = tree_record(group(rewritten=True))
    first, second, _ = read_record(record).episodes
    assert (first.rewrites[0].context(), second.rewrites) == ([9, 8, 5, 6, 7], ())
    assert (record["format"], tree_record(group(rewritten=False))["format"]) == (3, 1)
