"""How each family of vision-language models writes a picture into its text."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from agentgym.base.errors import ConfigError

Spell = Callable[[int], str]
"""Gives the text of a token."""


@dataclass(frozen=True)
class Family:
    mark: Callable[[Any, Spell], str]
    """Given the model's config, the token that its chat template writes for a picture."""
    written: Callable[[Any, Spell, Mapping[str, Any]], str]
    """What takes the mark's place, given also what the image processor made of the picture."""
    around: Callable[[Any, Spell], tuple[str, str]] = lambda config, spell: ("", "")
    """What the chat template writes before and after the mark."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """For each call of the image processor."""


def _image_token(config: Any, spell: Spell) -> str:
    return spell(config.image_token_id)


def tokens_in_a_tile(config: Any, side: int) -> int:
    """For SmolVLM, whose tiles are squares with this many pixels on a side."""
    pixels: int = config.vision_config.patch_size * config.scale_factor
    if side % pixels:
        raise ConfigError(f"model.image_options: the longest edge of max_image_size must be a multiple of {pixels}.")
    return (side // pixels) ** 2


def _smolvlm(config: Any, spell: Spell, made: Mapping[str, Any]) -> str:
    """A large picture is a grid of tiles, which are followed by all of it in one more."""
    edge = "<fake_token_around_image>"
    tile = _image_token(config, spell) * tokens_in_a_tile(config, made["pixel_values"].shape[-1])
    [[rows]] = made["rows"]
    [[columns]] = made["cols"]
    grid = ""
    for row in range(1, int(rows) + 1):
        grid += "".join(f"{edge}<row_{row}_col_{column}>{tile}" for column in range(1, int(columns) + 1)) + "\n"
    whole = f"{edge}<global-img>{tile}{edge}"
    return f"{grid}\n{whole}" if grid else whole


def _qwen(config: Any, spell: Spell, made: Mapping[str, Any]) -> str:
    count: int = int(made["image_grid_thw"].prod()) // config.vision_config.spatial_merge_size**2
    return _image_token(config, spell) * count


def _gemma3(config: Any, spell: Spell, made: Mapping[str, Any]) -> str:
    if len(made["pixel_values"]) > 1:
        raise ConfigError("Gemma's pan and scan is not supported. Set model.image_options.do_pan_and_scan=false.")
    places = _image_token(config, spell) * config.mm_tokens_per_image
    return f"\n\n{spell(config.boi_token_id)}{places}{spell(config.eoi_token_id)}\n\n"


def _gemma4(config: Any, spell: Spell, made: Mapping[str, Any]) -> str:
    places = _image_token(config, spell) * int(made["num_soft_tokens_per_image"][0])
    return f"{spell(config.boi_token_id)}{places}{spell(config.eoi_token_id)}"


SMOLVLM = Family(_image_token, _smolvlm, options={"return_row_col_info": True})
_QWEN = Family(
    _image_token,
    _qwen,
    around=lambda config, spell: (spell(config.vision_start_token_id), spell(config.vision_end_token_id)),
)

FAMILIES = {
    "idefics3": SMOLVLM,
    "smolvlm": SMOLVLM,
    "qwen2_vl": _QWEN,
    "qwen2_5_vl": _QWEN,
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _QWEN,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "gemma3": Family(lambda config, spell: spell(config.boi_token_id), _gemma3),
    "gemma4": Family(_image_token, _gemma4),
}
"""By the `model_type` of a model's config."""
