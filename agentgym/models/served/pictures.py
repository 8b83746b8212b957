"""Finds out why a server refused a conversation that holds pictures."""

import re
from collections.abc import Mapping
from typing import Any

from agentgym.base.errors import ConfigError, InfrastructureError
from agentgym.core.images.content import openai_parts
from agentgym.core.images.image import Image
from agentgym.models.served.failures import Failure

FEWER_PICTURES = (
    'Show fewer pictures at once, with rollout.max_images or a rollout.context such as "window", or make them smaller. '
    "On vLLM, --limit-mm-per-prompt sets how many a request may hold."
)
_ABOUT_PICTURES = re.compile(r"image|pixel|media|too large", re.IGNORECASE)


class TakesNoPictures(ConfigError):
    """The server answers text, and refuses even one small picture."""


class PicturesRefused(InfrastructureError):
    """The server takes pictures, but refused a conversation that holds some."""


def probe_picture() -> Image:
    """A small picture that any model that sees can take. Its colours change in both directions."""
    import PIL.Image

    downwards = PIL.Image.linear_gradient("L")
    bands = [downwards, downwards.rotate(90), PIL.Image.radial_gradient("L")]
    return Image(PIL.Image.merge("RGB", bands).resize((224, 168)))


def greeting_with_picture() -> list[dict[str, Any]]:
    return [{"role": "user", "content": openai_parts([probe_picture(), "Hi"])}]


def holds_pictures(request: Mapping[str, Any]) -> bool:
    """We send content as a list only if it has a picture."""
    return any(isinstance(message["content"], list) for message in request.get("messages", ()))


def is_about_pictures(failure: Failure) -> bool:
    return failure.status == 413 or bool(_ABOUT_PICTURES.search(failure.text))
