"""Which model to load, and how. Needs no torch, so that mistakes are caught before anything loads."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from agentgym.core.settings import Settings


class ModelSettings(Settings):
    name: Annotated[str, Field(min_length=1)]
    """A Hugging Face name, or a folder with a model or a LoRA adapter."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    """"auto" takes CUDA, then MPS, then the CPU."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """"auto" is bfloat16 on a CUDA device that has it. Weights that are trained stay in float32."""
    attention: Literal["auto", "sdpa", "eager"] = "auto"
    tool_format: Literal["auto", "hermes", "llama", "compact"] = "auto"
    chat_template: str | None = None
    """A Jinja file to use in place of the model's own template."""
    template_options: dict[str, Any] = Field(default_factory=dict)
    """Variables for the template, such as `enable_thinking`."""
    lora_rank: Annotated[int, Field(ge=0)] = 0
    """0 trains every weight."""
    lora_alpha: PositiveFloat | None = None
    """By default twice the rank."""
    lora_targets: Literal["all-linear"] | list[str] = "all-linear"
    max_batch: PositiveInt = 32
    cache_tokens: PositiveInt = 32_768
