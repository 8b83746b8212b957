"""The sampler's draws are unbiased, and independent of each other.

Each sampled token is turned back into the number that drew it, by plain transformers' probabilities. If the sampler is
right, those numbers are uniform and uncorrelated, whatever the model and the prompt.
"""

import numpy as np
import pytest

import agentgym
from agentgym.core.tasks import Tasks

pytestmark = pytest.mark.slow

TASKS = 150
SIBLINGS = 8
TURNS = 2
TEMPERATURE = 0.3  # at which a random model's tokens are far from equally likely
KOLMOGOROV_LIMIT = 1.95  # a true uniform sample exceeds these two once in a thousand times
NORMAL_LIMIT = 3.29


class SamePrompt(agentgym.Env):
    """Every task and turn reads alike, so only the seeds can tell the draws apart."""

    blocking = False
    tasks = Tasks(agentgym.Task(number) for number in range(TASKS))

    def reset(self, *, seed=None, options=None):
        _, info = super().reset(seed=seed, options=options)
        self.turns_left = TURNS
        return "Say something.", info

    def step(self, action):
        self.turns_left -= 1
        return "Again.", 0.0, not self.turns_left, False, {}


@pytest.fixture(scope="module")
def draws(tiny_model):
    """The draw of each reply's first token, by task, sibling and turn."""
    import torch
    import transformers

    sampler = {"name": "chain", "samples": SIBLINGS}
    trees = agentgym.collect(SamePrompt, tiny_model, sampler=sampler, temperature=TEMPERATURE, max_turn_tokens=1)
    actions = [turn.action for tree in trees for episode in tree.episodes for turn in episode.turns]
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    rng = np.random.default_rng(0)
    found = []
    with torch.no_grad():
        for action in actions:
            logits = model(torch.tensor([action.parent.context()])).logits[0, -1]
            chances = torch.softmax(logits.double() / TEMPERATURE, -1).numpy()
            token = action.tokens[0]
            found.append(chances[:token].sum() + rng.random() * chances[token])
    return np.reshape(found, (TASKS, SIBLINGS, TURNS))


def test_tokens_are_drawn_with_the_models_probabilities(draws):
    ordered = np.sort(draws.ravel())
    farthest = np.abs(ordered - np.linspace(0, 1, ordered.size)).max()
    assert farthest * np.sqrt(ordered.size) < KOLMOGOROV_LIMIT


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["tasks", "siblings", "turns"])
def test_neighbouring_draws_are_uncorrelated(draws, axis):
    along = np.moveaxis(draws, axis, 0)
    first, second = along[:-1].ravel(), along[1:].ravel()
    assert abs(np.corrcoef(first, second)[0, 1]) * np.sqrt(first.size) < NORMAL_LIMIT


def test_a_group_varies_as_much_as_independent_draws_do(draws):
    """This would also show a correlation between siblings that are not neighbours."""
    means = draws.mean(axis=1).ravel()
    variance_of_uniform = 1 / 12
    ratio = means.var() / (variance_of_uniform / SIBLINGS)
    assert abs(ratio - 1) < NORMAL_LIMIT * np.sqrt(2 / means.size)
