"""Tiny vision-language models with their real chat templates, pictures to show them, and plain transformers' answer."""

import importlib.util
import inspect
import json
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import agentgym
from tests.support import checkpoints, models

_QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_QWEN_IDS = ["vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id"]
_GEMMA_IDS = ["boi_token_id", "eoi_token_id", "image_token_id"]
_TILES = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_SMOL_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILES]
_GEMMA4_TOKENS = ["<|image>", "<image|>", "<|image|>", "<|turn>", "<turn|>", "<|tool_call>", "<tool_call|>"]
_GEMMA4_TOKENS += ["<|tool_response>", "<tool_response|>", '<|"|>', "<|tool>", "<tool|>", "<|channel>", "<channel|>"]
_ENCODER = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_SMOL = ({"model_type": "llama"}, _ENCODER | {"image_size": 16, "patch_size": 4})
_SMOL_PROCESSOR = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}


def _qwen(kind, template, patch):
    text, vision = checkpoints.MULTIMODAL.get(kind) or checkpoints.MULTIMODAL["qwen2_5_vl"]
    if kind == "qwen2_vl":
        vision = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2}
    processor = {"patch_size": patch, "size": {"shortest_edge": 24 * patch**2, "longest_edge": 96 * patch**2}}
    return "qwen3", template, _QWEN_TOKENS, _QWEN_IDS, (text, vision), {}, "Qwen2VLImageProcessor", processor


def _gemma3(tokens):
    text, _ = checkpoints.MULTIMODAL["gemma3"]
    side = 2 * round(tokens**0.5)
    sides = text | {"sliding_window": 12}, _ENCODER | {"image_size": side, "patch_size": 2}
    special = ["<start_of_image>", "<end_of_image>", "<image_soft_token>"]
    processor = {"size": {"height": side, "width": side}}
    return (
        "gemma3",
        "gemma3",
        special,
        _GEMMA_IDS,
        sides,
        {"mm_tokens_per_image": tokens},
        "Gemma3ImageProcessor",
        processor,
    )


def _gemma4():
    text, vision = checkpoints.MULTIMODAL["gemma4"]
    sides = text | {"use_bidirectional_attention": "vision", "sliding_window": 100}, vision | {"patch_size": 2}
    processor = {"patch_size": 2, "max_soft_tokens": 70}
    return "gemma3", "gemma4", _GEMMA4_TOKENS, _GEMMA_IDS, sides, {}, "Gemma4ImageProcessor", processor


def _smol(template, processor):
    return "smollm2", template, _SMOL_TOKENS, ["image_token_id"], _SMOL, {"scale_factor": 2}, processor, _SMOL_PROCESSOR


# The tokenizer, template, added tokens, their names in the config, both sides, further config, and the processor.
KINDS = {
    "idefics3": _smol("idefics3", "Idefics3ImageProcessor"),
    "smolvlm": _smol("smolvlm", "SmolVLMImageProcessor"),
    "qwen2_vl": _qwen("qwen2_vl", "qwen2_5_vl", 14),
    "qwen2_5_vl": _qwen("qwen2_5_vl", "qwen2_5_vl", 14),
    "qwen3_vl": _qwen("qwen3_vl", "qwen3_vl", 16),
    "qwen3_5": _qwen("qwen3_5", "qwen3_5_nothink", 16),
    "gemma3": _gemma3(9),
    "gemma3 large": _gemma3(144),  # more tokens than a tile of the CPU's attention
    "gemma4": _gemma4(),
}


def write(folder, kind):
    """Save a random model with its tokenizer and image processor, and return the folder's name."""
    base, template, special, names, (text, vision), more, processor_type, processor = KINDS[kind]
    tokenizer = models.tokenizer(base)
    tokenizer.add_special_tokens({"additional_special_tokens": special})
    templates = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    tokenizer.chat_template = (templates / f"{template}.jinja").read_text()
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids(special), strict=False))
    if kind.startswith("gemma3"):
        ids = {name.replace("_id", "_index"): value for name, value in ids.items()}
    settings = {"text_config": checkpoints.TEXT | text, "vision_config": dict(vision), "pad_token_id": 2, **ids, **more}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind.split()[0], **settings)
        module = transformers.AutoModelForImageTextToText.from_config(config)
        for weight in module.parameters():  # some start as zeros, which would hide the pictures
            if weight.ndim > 1:
                torch.nn.init.normal_(weight, std=0.2)
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_processor_type": processor_type, **processor}))
    return str(folder)


def noise(seed, size=(48, 32)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    return PIL.Image.fromarray(pixels)


class Slides(agentgym.Env):
    """Three turns with a new picture before each. The later ones depend on the reply, so branches see their own."""

    shows_images = True

    def reset(self, *, seed=None, options=None):
        _, info = super().reset(seed=seed, options=options)
        self.turn = 0
        return "What is this?", info | {"images": [noise(int(self.task.id))]}

    def step(self, action):
        self.turn += 1
        seed = 100 * self.turn + len(str(action)) % 3
        ended = self.turn == 3
        shown = "Done." if ended else ["And this", noise(seed, (32, 48)), "one?"]
        return shown, float(ended and len(str(action)) % 2), ended, False, {}


def pixel_inputs(name, module, node):
    """All that the model's own forward pass takes for a context."""
    ids = torch.tensor([node.context()])
    pictures = [image.open() for each in node.path() for message in each.messages for image in message.images]
    is_nested = module.config.model_type in ("idefics3", "smolvlm")
    made = AutoImageProcessor.from_pretrained(name)([pictures] if is_nested else pictures, return_tensors="pt")
    is_picture = (ids == module.config.image_token_id).long()
    inputs = {**made, "token_type_ids": is_picture, "mm_token_type_ids": is_picture}
    taken = inspect.signature(type(getattr(module, "get_base_model", lambda: module)()).forward).parameters
    return {"input_ids": ids} | {key: value for key, value in inputs.items() if key in taken}


def plain_logprobs(name, module, action):
    """An action's log-probs by one ordinary pass of transformers."""
    logits = module(**pixel_inputs(name, module, action), use_cache=False).logits[0, -len(action.tokens) - 1 : -1]
    return logits.log_softmax(-1).gather(-1, torch.tensor(action.tokens)[:, None])[:, 0]
