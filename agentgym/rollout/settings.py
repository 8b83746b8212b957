"""How episodes are sampled, and their limits."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from agentgym.core.settings import Settings


class RolloutSettings(Settings):
    temperature: NonNegativeFloat = 1.0
    stop: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """Strings that end a reply, beside the model's end of turn."""
    max_turns: PositiveInt = 50
    """A ceiling over the environment's own limit. A branch counts the turns above it."""
    max_turn_tokens: PositiveInt = 512
    max_context_tokens: PositiveInt = 8192
    """Prompt, replies and observations together. The model's own limit applies if it is lower."""
    episode_timeout: PositiveFloat = 1800.0
    """Seconds for an episode's turns. A reset has as long again."""
    concurrency: PositiveInt = 64
    """Episodes in play at once."""
    retries: NonNegativeInt = 1
    """Further tries after a fault of the infrastructure."""
