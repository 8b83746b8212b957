"""Run by torchrun for `test_sharding.py`: writes the gradient of each case, as two ranks find it."""

import sys
from dataclasses import replace

import peft
import torch
from safetensors.torch import save_file

from agentgym.chat.chat import Chat
from agentgym.learner.ranks import joined
from agentgym.learner.sharding import ShardedModel
from agentgym.models.local.language_model import LanguageModel
from tests.learner.test_learner import random_episodes
from tests.support import models
from tests.support.trees import make_learner, methods, supply_models, tree

ECHO, SMALL = {"auxiliary.echo": True}, {"update.micro_batch_tokens": 30, "update.logit_chunk": 3}
CASES = {  # episodes, recipe keys, model
    "one round": (12, ECHO | {"staleness": 1}, {}),
    "many rounds": (11, ECHO | SMALL, {"tie_word_embeddings": True}),
    "odd number of packs": (3, ECHO | {"update.micro_batch_tokens": 1}, {}),
    "one rank has nothing": (1, ECHO, {}),
    "both have nothing": (0, ECHO, {}),
    "unpacked": (5, ECHO | {"update.packing": False}, {}),
    "unpacked, and one rank has nothing": (5, ECHO | {"update.packing": False, "update.micro_batch_tokens": 1}, {}),
    "fast kernels": (12, ECHO | SMALL, {"dtype": torch.float32, "intermediate_size": 2048}),
    "first look": (7, SMALL | {"corrections.tis": True, "auxiliary.epo": True, "auxiliary.kl.estimator": "k1"}, {}),
    "critic as a head": (9, SMALL | {"preset": "ppo"}, {}),
    "second model": (9, SMALL | {"preset": "ppo", "auxiliary.value.model": "critic"}, {}),
    "pairs": (12, SMALL | {"preset": "dpo"}, {}),
    "teacher": (7, SMALL | {"preset": "distill"}, {}),
    "whole distribution": (7, SMALL | {"preset": "gkd"}, {}),
    "hidden states": (12, {"preset": "resrl", "advantage.by": "reward", "advantage.rank": 2}, {}),
    "a second model's log-probs": (7, {"preset": "prime", "filters.prime_filter": False}, {}),
    "a head's own weight": (9, SMALL | {"preset": "odin"}, {}),
    "a pooled head": (5, SMALL | {"preset": "clipo", "auxiliary.clipo_head.outputs": 4}, {}),
    "hybrid": (12, ECHO | {"update.micro_batch_tokens": 6}, {"name": "delta"}),
    "lora": (12, ECHO | SMALL | {"update.gradient_checkpointing": True}, {}),
}


def gradient(case, ranks=None):
    count, keys, options = CASES[case]
    module = models.tiny(**{"name": "llama", "dtype": torch.float64} | options)
    if case == "lora":
        torch.manual_seed(0)
        module = peft.get_peft_model(module, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model = ShardedModel(LanguageModel(module), ranks) if ranks else LanguageModel(module)
    chosen = methods(**keys)
    other = LanguageModel(models.tiny("llama", dtype=torch.float64, num_hidden_layers=1))
    chat = Chat(models.tokenizer("smollm2"))
    supply_models(chosen, other, chat)
    learner = make_learner(model, chosen.update, chosen.objective, 0.7, chat, ranks)
    if head := model.head or other.head:
        head.weight.data += 0.1
    episodes = [replace(each, outcome_rewards={"outcome": n % 5}) for n, each in enumerate(random_episodes(0)[:count])]
    metrics = learner.backward([tree(episodes[first::3]) for first in range(3)])
    weights = [*model.trained_with_head.values(), *other.trained_with_head.values()]
    parts = [model.whole(weight.grad).flatten() for weight in weights if weight.grad is not None]
    held = sum((weight.to_local() if ranks else weight).numel() for weight in module.parameters())
    numbers = {name: torch.tensor(value) for name, value in (metrics | {"held": held}).items()}
    return {"gradient": torch.cat([torch.zeros(0), *parts]), **numbers}


if __name__ == "__main__":
    with joined("cpu") as ranks:
        for case in CASES:
            save_file(gradient(case, ranks), f"{sys.argv[1]}/{case}-{ranks.rank}")
        if ranks.rank:
            ranks.broadcast()
