"""What makes a step fast must leave its result alone. The reference is always a model that was never touched."""

from dataclasses import replace

import peft
import pytest
import torch
import transformers

from agentgym.learner.rows import episode_row
from agentgym.learner.settings import UpdateSettings
from agentgym.methods import BUILT_IN
from agentgym.methods.losses.clip import clip
from agentgym.methods.losses.echo import Echo
from agentgym.models.local.cpu import kernels, tiles
from agentgym.models.local.language_model import LanguageModel
from agentgym.models.local.policy import LocalPolicy
from agentgym.models.local.scoring.packing import Cutting, Pack
from agentgym.models.policy import Request
from agentgym.trainers.recipes.files import load_recipe
from agentgym.trainers.recipes.methods import load_methods
from tests.learner.test_learner import learner, plain_loss, random_episodes, take_gradient
from tests.models.test_local_policy import assert_exact, generate_all
from tests.support import models
from tests.support.trees import LOSSES_THAT_TRAIN_AT_ZERO_ADVANTAGE, make_learner, objective, one_turn, tree

WIDE = {"hidden_size": 256, "intermediate_size": 384, "initializer_range": 0.05}  # enough for oneDNN


def wide(name, lora=False, **changes):
    module = models.tiny(name, **WIDE, **changes)
    with torch.random.fork_rng():
        torch.manual_seed(1)
        if lora:
            config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
            module = peft.get_peft_model(module, config)
        for parameter in module.parameters():
            if parameter.dim() == 1:  # norms start at 1 and biases at 0, which would hide a fault
                parameter.data += 0.2 * torch.randn_like(parameter)
    return module


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"mlp_bias": True, "tie_word_embeddings": True}),
        ("llama", {"hidden_act": "gelu", "num_key_value_heads": 4}),
        ("qwen3", {"lora": True}),
        ("sliding", {}),
        ("mixed", {}),
        ("scaled", {}),
    ],
)
def test_kernels_blocks_and_checkpointing_keep_the_gradient(name, options, checkpointing, monkeypatch):
    untouched, module, episodes = wide(name, **options), wide(name, **options), random_episodes(3)
    plain_loss(untouched, episodes, 1.0).backward()
    expected, model = take_gradient(untouched), LanguageModel(module)
    assert model.kernel
    monkeypatch.setattr(tiles, "BLOCK", 3)
    monkeypatch.setattr(kernels, "_onednn_is_faster", lambda: checkpointing)  # each way, whatever this CPU prefers
    settings = UpdateSettings(gradient_checkpointing=checkpointing, micro_batch_tokens=40)
    make_learner(model, settings, objective(clip, {"echo": Echo()}), 1.0).backward([tree(episodes)])
    assert (take_gradient(module) - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("name", ["llama", "sliding", "mixed"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
async def test_sampling_by_block_is_exact_in_a_cache_that_evicts(name, attention, monkeypatch):
    untouched, model = wide(name), LanguageModel(wide(name, attention=attention))
    monkeypatch.setattr(tiles, "BLOCK", 5)
    policy = LocalPolicy(model, str, cache_tokens=150)
    requests = [Request([5, 6, *range(20 + seed % 7, 24 + seed)], 2 + seed % 5, seed) for seed in range(24)]
    for request, completion in zip(requests, await generate_all(policy, requests), strict=True):
        assert_exact(untouched, request, completion)


@pytest.mark.parametrize("room", [2 << 30, 1 << 20, 0], ids=["all-packed", "some-packed", "without oneDNN"])
@pytest.mark.parametrize("options", [{"mlp_bias": True}, {"lora": True}])
async def test_sampling_follows_the_weights_when_they_change(options, room, monkeypatch):
    monkeypatch.setattr(kernels, "_MOST_PACKED_BYTES", room)
    monkeypatch.setattr(kernels, "_onednn_is_faster", lambda: room > 0)
    untouched, model = wide("llama", **options), LanguageModel(wide("llama", **options))
    policy, requests = LocalPolicy(model, str), [Request([5, 6, 20 + seed], 4, seed) for seed in range(3)]
    for _ in range(2):
        for request, completion in zip(requests, await generate_all(policy, requests), strict=True):
            assert_exact(untouched, request, completion)
        for weight in (*untouched.parameters(), *model.module.parameters()):
            weight.data *= 1.1
        model.version += 1


def test_attention_grows_with_the_paths_and_not_with_the_square_of_the_pack():
    def pairs(branches):
        episodes = [one_turn([10 + number] * 100, 1.0, root=[1] * 100) for number in range(branches)]
        [piece] = Pack([episode_row(episode, observations=False) for episode in episodes], Cutting(10**6, True)).pieces
        return sum(tile.mask.numel() for tile in tiles.plan_tiles(piece.layout, None, torch.float32).masked)

    assert pairs(200) < 11 * pairs(20)


def test_a_sped_up_model_saves_as_the_plain_one(tmp_path):
    LanguageModel(module := wide("llama"))
    module.save_pretrained(tmp_path / "ours")
    wide("llama").save_pretrained(tmp_path / "plain")
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "ours" / name).read_bytes() == (tmp_path / "plain" / name).read_bytes()
    prompt = torch.tensor([[5, 6, 7], [0, 0, 7]])
    options = {"attention_mask": prompt > 0, "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert torch.equal(module.generate(prompt, **options), loaded.generate(prompt, **options))


@pytest.mark.parametrize(
    "loss", sorted(BUILT_IN["policy_loss"].keys() - {"none", *LOSSES_THAT_TRAIN_AT_ZERO_ADVANTAGE})
)
def test_episodes_without_an_advantage_are_not_computed_and_still_count_in_the_divisor(loss):
    episodes = random_episodes(0)
    episodes[4:] = [replace(episode, advantages=(0.0,) * len(episode.turns)) for episode in episodes[4:]]
    methods = load_methods(load_recipe({"model": "m", "env": "Lookup-v0", "policy_loss": loss}, {}, {}))
    module, results = models.tiny("llama", dtype=torch.float64), []
    declared = methods.objective.policy_loss
    undeclared = replace(declared, needs=replace(declared.needs, zero_at_zero_advantage=False))
    for policy_loss in (declared, undeclared):
        chosen = replace(methods.objective, policy_loss=policy_loss)
        metrics = make_learner(LanguageModel(module), methods.update, chosen, 1.0).backward([tree(episodes)])
        results.append((metrics, take_gradient(module)))
    (fewer, gradient), (every, expected) = results
    assert fewer["tokens/computed"] < every["tokens/computed"] / 2
    assert fewer["loss"] == pytest.approx(every["loss"])
    assert (gradient - expected).norm() <= 1e-6 * expected.norm()


def test_a_step_whose_advantages_are_all_0_still_moves_by_the_optimisers_momentum():
    module, episodes = models.tiny("llama", dtype=torch.float64), random_episodes(0)
    trainer = make_learner(
        LanguageModel(module), UpdateSettings(learning_rate=1e-3, weight_decay=0), objective(clip), 1.0
    )
    level = [replace(episode, advantages=(0.0,) * len(episode.turns)) for episode in episodes]
    weights = [module.lm_head.weight.detach().clone()]
    for batch in (episodes, level):
        trainer.update([tree(batch)])
        weights.append(module.lm_head.weight.detach().clone())
    first, second = torch.stack(weights).diff(dim=0).abs().amax(dim=(1, 2))
    # Adam's second step after gradients g and 0, with betas of 0.9 and 0.999.
    assert (second / first).item() == pytest.approx((0.9 / 1.9) / (0.999 / 1.999) ** 0.5, rel=1e-3)


def test_an_on_policy_step_takes_one_forward_pass():
    module, passes = models.tiny("llama"), []
    trainer = learner(module)
    module.model.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    trainer.update([tree(random_episodes(0))])
    assert passes == [True]


def test_the_largest_pass_is_set_by_the_token_budget_and_not_by_the_batch():
    module, sizes = models.tiny("llama"), []
    trainer = learner(module, micro_batch_tokens=100)
    module.model.register_forward_hook(lambda _, args, output: sizes.append(output.last_hidden_state.shape[1]))
    trainer.backward([tree(random_episodes(seed)) for seed in range(10)])
    assert max(sizes) <= 100 < sum(sizes) / 5
