"""A randomly initialised Llama of about a million parameters, with a tokenizer fitted to one environment."""

from pathlib import Path

import tokenizers
import torch
import transformers

import agentgym

TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role == 'assistant' %}<|agent|>{{ m.content }}<|end|>{% else %}{{ m.content }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|agent|>{% endif %}"
)


def save_small_model(folder: Path, env: str, options: dict) -> int:
    """Returns the number of parameters. The tokenizer sees training tasks only, and makes a word one token."""
    trees = [
        tree
        for agent in ("oracle", "random")
        for tree in agentgym.collect(env, agent, tasks="train", limit=300, env_options=options)
    ]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    words = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\s?\w+|\s?[^\s\w]|\s"), "isolated")
    as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<|end|>", "<|agent|>"], initial_alphabet=as_bytes.alphabet(), show_progress=False
    )
    backend.train_from_iterator((node.text for tree in trees for node in tree.nodes()), trainer)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=backend.get_vocab_size(),
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        tie_word_embeddings=True,
        initializer_range=0.06,
        eos_token_id=0,
        bos_token_id=None,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder)
    return model.num_parameters()
