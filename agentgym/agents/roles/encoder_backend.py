"""Local models that write no text: embedding models, and reward models in transformers' classifier form."""

import json
import threading
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from agentgym.agents.roles.backend import Answer, Backend
from agentgym.base.concurrency import in_thread
from agentgym.base.errors import ConfigError, InfrastructureError
from agentgym.chat.template import Template
from agentgym.core.batch import FloatArray
from agentgym.core.entries import native_entry
from agentgym.core.messages import Message, Schema
from agentgym.core.tree import Usage
from agentgym.models.local.loading import choose_device
from agentgym.models.local.weights.adapter import is_adapter
from agentgym.models.local.weights.pretrained import Pretrained, explaining_failures
from agentgym.models.settings import ModelSettings

_POOLING_FILE = "1_Pooling/config.json"  # where sentence-transformers says how tokens become one vector


def load_encoder(settings: ModelSettings) -> "EncoderBackend | None":
    """None if the model is one that writes text."""
    files = Pretrained(settings.name)
    with explaining_failures(settings.name):
        if is_adapter(settings.name):
            return None
        architecture = (files.config().architectures or [""])[0]
        if architecture.endswith("ForSequenceClassification"):
            return Classifier(settings, transformers.AutoModelForSequenceClassification)
        if pooling := files.file(_POOLING_FILE):
            _check_modules(files, settings.name)
            return Embedder(settings, json.loads(pooling.read_bytes()))
    return None


def _check_modules(files: Pretrained, name: str) -> None:
    """Without its further layers a sentence-transformers model would still give vectors, and the wrong ones."""
    listing = files.file("modules.json")
    for module in json.loads(listing.read_bytes()) if listing else ():
        kind = module["type"].rpartition(".")[2]
        if kind not in ("Transformer", "Pooling", "Normalize"):
            raise ConfigError(f"{name} has a {kind} layer, which cannot be run here. Serve it, and name its URL.")


class EncoderBackend(Backend):
    def __init__(self, settings: ModelSettings, kind: Any) -> None:
        self._tokenizer = Pretrained(settings.name).tokenizer()
        dtype = torch.bfloat16 if settings.precision == "bfloat16" else torch.float32
        self._module = kind.from_pretrained(settings.name, dtype=dtype).to(choose_device(settings.device)).eval()
        self._max_batch = settings.max_batch
        self._one_at_a_time = threading.Lock()

    def _forward(self, **inputs: Tensor) -> Any:
        length = inputs["input_ids"].shape[1]
        limit = getattr(self._module.config, "max_position_embeddings", length)
        if length > limit:
            raise InfrastructureError(f"The model reads at most {limit} tokens, and this is {length}.")
        with self._one_at_a_time, torch.inference_mode():
            return self._module(**{name: values.to(self._module.device) for name, values in inputs.items()})


class Classifier(EncoderBackend):
    kind = "a classifier"

    def __init__(self, settings: ModelSettings, kind: Any) -> None:
        super().__init__(settings, kind)
        if self._module.config.num_labels != 1:
            raise ConfigError(f"{settings.name} has {self._module.config.num_labels} labels. A reward model has one.")
        self._template = Template(self._tokenizer, settings.template_options)

    async def scalar(self, messages: Sequence[Message], tools: Sequence[Schema]) -> Answer[float]:
        while messages[-1].role != "assistant":
            messages = messages[:-1]
        entries = [self._template.escape(native_entry(message)) for message in messages]
        text = self._tokenizer.apply_chat_template(entries, tools=list(tools) or None, tokenize=False)
        tokens, _, _ = self._template.encode(text)
        output = await in_thread(self._forward, input_ids=torch.tensor([tokens]))
        return Answer(float(output.logits[0, 0]), Usage(len(tokens), 0))


class Embedder(EncoderBackend):
    kind = "an embedding model"

    def __init__(self, settings: ModelSettings, pooling: dict[str, Any]) -> None:
        super().__init__(settings, transformers.AutoModel)
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        modes = [key.removeprefix("pooling_mode_") for key, is_on in pooling.items() if is_on is True]
        self._mode = pooling.get("pooling_mode") or " and ".join(mode for mode in modes if mode != "include_prompt")
        if self._mode not in ("mean", "mean_tokens", "cls", "cls_token", "lasttoken"):
            raise ConfigError(f'{settings.name} pools by "{self._mode}". Choose one that takes a mean or one token.')

    async def embed(self, texts: Sequence[str]) -> Answer[FloatArray]:
        vectors = []
        count = 0
        for first in range(0, len(texts), self._max_batch):
            batch = list(texts[first : first + self._max_batch])
            inputs = self._tokenizer(batch, padding=True, padding_side="right", return_tensors="pt")
            hidden = (await in_thread(self._forward, **inputs)).last_hidden_state.cpu().double()
            lengths = inputs["attention_mask"].sum(1).tolist()
            vectors += [self._pool(states[:length]) for states, length in zip(hidden, lengths, strict=True)]
            count += sum(lengths)
        return Answer(torch.stack(vectors).numpy(), Usage(count, 0))

    def _pool(self, states: Tensor) -> Tensor:
        if self._mode.startswith("mean"):
            return states.mean(0)
        return states[0] if self._mode.startswith("cls") else states[-1]
