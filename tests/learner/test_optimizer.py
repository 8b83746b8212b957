"""The choice of optimiser, and the schedule of its learning rate."""

import pytest
import torch
import transformers

from agentgym.learner.optimizer import schedule_factor
from agentgym.learner.settings import UpdateSettings
from agentgym.models.local.language_model import LanguageModel
from tests.support import models, runs
from tests.support.trees import make_learner, methods, one_turn, tree


@pytest.mark.parametrize(
    ("keys", "name", "options"),
    [
        ({"schedule": "constant"}, "constant_with_warmup", {}),
        ({"schedule": "linear"}, "linear", {}),
        ({"schedule": "cosine"}, "cosine", {}),
        ({"schedule": "cosine", "decay_to": 0.1}, "cosine_with_min_lr", {"min_lr_rate": 0.1}),
    ],
)
def test_the_schedule_is_that_of_transformers_without_its_first_step_at_zero(keys, name, options):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    [theirs] = transformers.get_scheduler(name, optimizer, 4, 11, options).lr_lambdas
    settings = UpdateSettings(warmup_steps=3, **keys)
    assert [schedule_factor(settings, step, 10) for step in range(1, 11)] == pytest.approx([*map(theirs, range(1, 11))])


def test_a_step_of_sgd_is_the_gradient_times_the_scheduled_rate():
    update = UpdateSettings(optimizer="sgd", learning_rate=0.4, warmup_steps=3, max_grad_norm=1e9)
    module = models.tiny("llama", dtype=torch.float64)
    learner = make_learner(LanguageModel(module), update, methods(preset="sft").objective, 1.0)
    (-models.plain_logprobs(module, [9, 8], [5, 6]).mean()).backward()
    expected = module.lm_head.weight.detach() - 0.1 * module.lm_head.weight.grad
    module.zero_grad()
    assert learner.update([tree([one_turn([5, 6], 1.0)])])["learning_rate"] == pytest.approx(0.1)
    assert torch.allclose(module.lm_head.weight, expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize(
    ("optimizer", "parts"),
    [
        ("sgd", {"momentum_buffer"}),
        ("adafactor", {"row_var", "col_var", "variance"}),
        ("muon", {"momentum_buffer", "exp_avg", "exp_avg_sq"}),
    ],
)
def test_each_optimiser_resumes_to_the_same_weights(train, optimizer, parts):
    keys = ["deterministic=true", "eval.tasks=0", f"update.optimizer={optimizer}", "update.warmup_steps=2"]
    whole = train(*keys, "steps=3", out="whole")
    train(*keys, "steps=1")
    resumed = train(*keys, "steps=3", resume=True)
    runs.assert_same_run(resumed.path, whole.path)
    assert {file.stem for file in whole.path.glob("checkpoints/*/*.safetensors")} == {"step", *parts}
