"""Which model to load, and how. Needs no torch, so that mistakes are caught before anything loads."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from agentgym.base.settings import Settings
from agentgym.chat.formats import check_format_name


class ModelSettings(Settings):
    """The model to train or run in this process."""

    name: Annotated[str, Field(min_length=1)]
    """The Hugging Face name or the folder of a model or a LoRA adapter. The short form is `model = "..."`."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    """Where the model runs: "cpu", "mps", "cuda" or one GPU such as "cuda:1". "auto" takes CUDA, then MPS, then the
    CPU."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type of the arithmetic. "auto" is bfloat16 on a CUDA device that has it, and float32 elsewhere. Weights
    that are trained always stay in float32."""
    attention: Literal["auto", "sdpa", "eager"] = "auto"
    """Which of transformers' attention implementations to load the model with."""
    tool_format: Annotated[str, AfterValidator(check_format_name)] = "auto"
    """How the model writes tool calls. "auto" takes the format that a saved model was trained in, or else the chat
    template's own. "compact" forces calls of the form `name(arguments)`. It may also be a family's name, such as
    "hermes", or a format of your own as `module:name` or `file.py:name`."""
    chat_template: str | None = None
    """A Jinja file to use in place of the model's own chat template."""
    template_options: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""
    vision: Literal["auto", "frozen", "trained"] = "auto"
    """What becomes of the side of a model that reads pictures. "auto" is "frozen", except that a new adapter for
    Qwen3.5 leaves that side out unless the environment is known to show pictures."""
    image_options: dict[str, Any] = Field(default_factory=dict)
    """Changes to the settings of the model's image processor, such as `do_image_splitting = false`."""
    lora_rank: NonNegativeInt = 0
    """The rank of a LoRA adapter. With 0, every weight is trained."""
    lora_alpha: PositiveFloat | None = None
    """LoRA's scale. By default it is twice the rank."""
    lora_targets: Literal["all-linear"] | list[str] = "all-linear"
    """What gets an adapter: all linear layers and routed experts, or a list of the names of layers. In a list,
    "experts" stands for the routed experts."""
    max_batch: PositiveInt = 32
    """The most requests in one forward pass while sampling."""
    cache_tokens: PositiveInt = 32_768
    """The budget of the KV cache. Requests wait for room, but one always runs."""


class EngineSettings(Settings):
    """What samples during training."""

    name: Literal["local", "vllm"] = "local"
    """The trainer's own process, or vLLM servers. The short form is `engine = "..."`."""
    urls: list[str] = Field(default_factory=list)
    """The base URLs of the vLLM servers."""
    timeout: PositiveFloat = 600.0
    """Seconds to wait for one request."""
    retries: NonNegativeInt = 15
    """How often a request is tried again. The default's waits come to about three minutes, in which a server can
    restart."""
    max_gap: PositiveFloat = 0.1
    """A server is refused at the start if its log-probs differ from the trainer's by more than this on average."""
