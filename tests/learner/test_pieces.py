"""A budget far below an episode's length bounds the memory of an update, and changes nothing else."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from agentgym import Message
from agentgym.chat.chat import Chat
from agentgym.learner.rows import episode_row
from agentgym.methods.losses.echo import Echo
from agentgym.models.local.language_model import LanguageModel
from agentgym.models.local.scoring.packing import Cutting, Pack
from agentgym.models.local.weights.lora import with_lora
from agentgym.models.settings import ModelSettings
from agentgym.trainers.recipes.files import presets
from tests.learner.test_learner import LargestTensor, learner, plain_loss, random_episodes, take_gradient
from tests.support import models
from tests.support.preset_setups import plain_presets
from tests.support.trees import make_learner, methods, one_turn, supply_models, tree

# Each kind of model with its tolerance, which is wider where the model's own code computes in float32.
KINDS = {"llama": 1e-6, "mixed": 1e-6, "experts": 1e-6, "delta": 1e-5, "recurrent": 1e-5}
MORE_KINDS = {"sinks": 1e-6, "latent": 1e-6, "hybrid": 1e-6, "delta experts": 1e-5, "nemotron": 1e-5, "mamba2": 1e-5}
MORE_KINDS |= {"multipliers": 1e-5, "shared keys": 1e-5}


def prefixes(rows):
    return {tuple(path[:end]) for row in rows for path in row.paths for end in range(1, len(path) + 1)}


@pytest.mark.parametrize("name", [*KINDS, *(pytest.param(name, marks=pytest.mark.slow) for name in MORE_KINDS)])
def test_pieces_give_the_gradient_of_plain_forward_passes(name):
    untouched, module = models.tiny(name, dtype=torch.float64), models.tiny(name, dtype=torch.float64)
    episodes = random_episodes(len(name))[:7]
    plain_loss(untouched, episodes, 0.7).backward()
    expected = take_gradient(untouched)
    for settings in ({"micro_batch_tokens": 6}, {"micro_batch_tokens": 25, "gradient_checkpointing": True}):
        metrics = learner(module, {"echo": Echo()}, temperature=0.7, **settings).backward([tree(episodes)])
        assert (take_gradient(module) - expected).norm() <= (KINDS | MORE_KINDS)[name] * expected.norm()
        assert metrics["tokens/saved"] > 0.1


def test_layers_that_share_keys_need_no_dense_mask():
    assert LanguageModel(models.tiny("shared keys")).kernel


@pytest.mark.slow
def test_an_adapter_on_llama_4_gets_the_gradient_of_plain_forward_passes():
    module = with_lora(models.tiny("chunked"), ModelSettings(name="unused", lora_rank=2), seed=0)
    episodes = random_episodes(0)[:2]
    plain_loss(module, episodes, 0.7).backward()
    expected = take_gradient(module)
    learner(module, {"echo": Echo()}, temperature=0.7).backward([tree(episodes)])
    assert (take_gradient(module) - expected).norm() <= 1e-4 * expected.norm()


def with_feedback(episode):
    """SDPO teaches only an episode that was told something."""
    last = episode.turns[-1]
    told = replace(last, observation=replace(last.observation, messages=(Message("tool", "No."),)))
    return replace(episode, turns=(*episode.turns[:-1], told))


def preset_gradient(name, preset, budget):
    """With no budget, the model is run on each whole path by itself, as transformers runs it."""
    chosen = methods(preset=preset)
    model = LanguageModel(models.tiny(name, dtype=torch.float64))
    model.branches = budget is not None
    settings = chosen.update.model_copy(update={"micro_batch_tokens": budget})
    chat = Chat(models.tokenizer("qwen2_5"))
    supply_models(chosen, model.snapshot(), chat)
    trainer = make_learner(model, settings, chosen.objective, 0.7, chat)
    for weight in model.trained_with_head.values():
        weight.data *= 1.05  # so that the reference and the teacher differ from the policy
    if model.head:
        model.head.weight.data += 0.1
    episodes = enumerate(map(with_feedback, random_episodes(1)[:6]))
    trainer.backward([tree(replace(episode, outcome_rewards={"outcome": n % 3}) for n, episode in episodes)])
    return take_gradient(model.module)


def one_preset_for_each_loss():
    keys = ("policy_loss", "auxiliary", "corrections", "update")
    distinct = {}
    for name in plain_presets():
        table = presets()[name]
        refines = methods(preset=name).objective.advantage.refine and name
        distinct.setdefault(repr([refines, *map(table.get, keys)]), name)
    return list(distinct.values())


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        pytest.param(name, preset, marks=() if name == "llama" and preset in ("gspo", "sdpo") else pytest.mark.slow)
        for name in KINDS
        for preset in one_preset_for_each_loss()
    ],
)
def test_every_preset_s_loss_has_the_same_gradient_in_pieces_as_row_by_row(name, preset):
    expected = preset_gradient(name, preset, None)
    assert expected.norm() > 0
    assert (preset_gradient(name, preset, 6) - expected).norm() <= KINDS[name] * expected.norm()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("budget", [1, 7, 40])
def test_each_distinct_prefix_is_in_one_piece_and_every_piece_fits(seed, budget):
    rows = [episode_row(episode, observations=True) for episode in random_episodes(seed)]
    sizes = [len(piece.layout.tokens) for piece in Pack(rows, Cutting(budget, share=True)).pieces]
    assert sum(sizes) == len(prefixes(rows))
    assert max(sizes) <= budget


@pytest.mark.parametrize("name", ["llama", "delta"])
def test_a_long_shared_prefix_is_run_twice_however_many_pieces_continue_it(name):
    module, passes = models.tiny(name), []
    trainer = learner(module, micro_batch_tokens=50)
    module.model.register_forward_hook(lambda _, args, output: passes.append(output.last_hidden_state.shape[1]))
    trainer.backward([tree([one_turn([10 + number] * 41, 1.0, root=[9] * 200) for number in range(8)])])
    assert sum(passes) == 2 * 200 + 8 * 40
    assert max(passes) <= 50


def test_only_the_keys_grow_with_an_episode():
    def largest(length):
        trainer = learner(models.tiny("llama"), micro_batch_tokens=256, logit_chunk=16)
        with LargestTensor() as seen:
            trainer.backward([tree([one_turn([5] * 100, 1.0, root=[9] * (length - 99))])])
        return seen.elements

    width_of_keys = 4 * 8  # the backward pass has them for each of the heads
    assert largest(2048) <= 2048 * width_of_keys


def test_episodes_that_share_nothing_do_not_keep_each_other_s_keys():
    rows = [episode_row(one_turn([5] * 6, 1.0, root=[first] * 100), observations=False) for first in range(10, 16)]
    pieces = Pack(rows, Cutting(30, share=True)).pieces
    for number in range(len(pieces)):
        held = [piece for piece in pieces[: number + 1] if piece.needed_until >= number]
        assert sum(len(piece.layout.tokens) for piece in held) <= 105 + 30


class HostReads(TorchDispatchMode):
    """Notes each operation that makes a GPU's host wait: one that reads a value, or whose shape depends on values."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        by_mask = name == "index" and any(getattr(index, "dtype", None) == torch.bool for index in args[1])
        if by_mask or name in ("_local_scalar_dense", "nonzero", "masked_select"):
            self.seen.append(name)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("preset", ["grpo", "gspo", "dapo"])
def test_the_host_reads_nothing_until_the_last_piece_is_done(preset):
    chosen = methods(preset=preset, auxiliary={"echo": True, "kl": True}, update={"micro_batch_tokens": 30})
    module, reads = models.tiny("llama"), HostReads()
    trainer = make_learner(LanguageModel(module), chosen.update, chosen.objective, 0.7)
    module.model.embed_tokens.weight.register_hook(lambda _: reads.seen.append("a piece is done"))
    with reads:
        trainer.backward([tree(random_episodes(0))])
    pieces = reads.seen.count("a piece is done")
    assert pieces > 3
    assert set(reads.seen[:pieces]) == {"a piece is done"}
