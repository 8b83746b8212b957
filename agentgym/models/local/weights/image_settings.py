"""Loads the image processor that came with a model, with the user's changes to it."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.models.auto.image_processing_auto import AutoImageProcessor

from agentgym.base.errors import ConfigError, describe, suggest
from agentgym.base.options import nest
from agentgym.chat.images.families import FAMILIES, SMOLVLM, tokens_in_a_tile
from agentgym.chat.images.processor import ImageProcessor, NoVision
from agentgym.models.local.weights.pretrained import parts_beside_text

_OWN_FILE = "preprocessor_config.json"
_SHARED_FILE = "processor_config.json"


def load_image_processor(module: Any, tokenizer: Any, options: Mapping[str, Any]) -> ImageProcessor | NoVision:
    """The changes also go into the files that the model is saved with, so that whoever loads it has them.

    A model whose processor does not load can still be used on text.
    """
    config = module.config
    if module.origin.text_only:
        return NoVision("its adapter is on its text side alone", 'Train a new adapter with model.vision="frozen"')
    if not parts_beside_text(module):
        if options:
            raise ConfigError("model.image_options has no effect, since the model reads only text. Remove it.")
        return NoVision()
    if config.model_type not in FAMILIES:
        return NoVision(f'pictures are not supported for "{config.model_type}"', "Choose SmolVLM, Qwen-VL or Gemma")
    files = module.origin.processor_files
    options = nest(dict(options))  # a command line gives the deeper keys with dots
    try:
        processor = _read(files, config)
        if options:
            _check_names(options, processor.to_dict())
            _change(files, options, processor.to_dict(), config)
            processor = _read(files, config)
        return ImageProcessor(processor, config, tokenizer)
    except ConfigError:
        raise
    except Exception as error:  # transformers has no base class for these
        reason = f"its image processor could not be loaded ({describe(error).splitlines()[0]})"
        return NoVision(reason, f"Check its {_OWN_FILE} and model.image_options")


def _read(files: Mapping[str, bytes], config: Any) -> Any:
    """From memory, since the folder of a checkpoint or of an adapter's base may not be where the tokenizer is."""
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        return AutoImageProcessor.from_pretrained(folder)


def _check_names(options: Mapping[str, Any], present: Mapping[str, Any]) -> None:
    for name in options.keys() - present.keys():
        raise ConfigError(f'model.image_options: the image processor has no "{name}". {suggest(name, present)}')


def _change(files: dict[str, bytes], options: Mapping[str, Any], present: Mapping[str, Any], config: Any) -> None:
    """Newer checkpoints keep the image processor's settings inside the file of the whole processor."""
    changes = {
        name: {**present[name], **value} if isinstance(value, Mapping) and present[name] else value
        for name, value in options.items()
    }
    shared = json.loads(files.get(_SHARED_FILE, b"{}"))
    own = shared.get("image_processor") or json.loads(files[_OWN_FILE])
    if "size" in changes:  # Qwen's older names for its two ends, which would take precedence
        own.pop("min_pixels", None)
        own.pop("max_pixels", None)
    own.update(changes)
    files[_OWN_FILE] = json.dumps(own, indent=2).encode()
    if FAMILIES[config.model_type] is SMOLVLM and "max_image_size" in changes:
        shared["image_seq_len"] = tokens_in_a_tile(config, changes["max_image_size"]["longest_edge"])
    if shared:
        files[_SHARED_FILE] = json.dumps(shared, indent=2).encode()
