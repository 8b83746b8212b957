"""A message's content as text and pictures in their order, and the forms in which other libraries write it."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from agentgym.base.errors import ConfigError
from agentgym.core.images.image import Image, from_base64, is_image, load_image

Part: TypeAlias = str | Image
Span: TypeAlias = tuple[int, int]


class Content(NamedTuple):
    """The three fields of a `Message` that hold what it shows."""

    text: str
    images: tuple[Image, ...] = ()
    spans: tuple[Span, ...] = ()


def join_parts(parts: Iterable[Part]) -> Content:
    """Two texts in a row get a line break between them.

    So do two that a picture parts, if they would run together. The picture then takes the place of that line break.
    """
    text = ""
    images = []
    spans: list[Span] = []
    follows_text = False
    for part in parts:
        if not isinstance(part, str):
            images.append(part)
            spans.append((len(text), len(text)))
        elif follows_text:
            text += f"\n{part}"
        elif text[-1:].strip() and part[:1].strip():
            spans[-1] = (len(text), len(text) + 1)
            text += f"\n{part}"
        else:
            text += part
        follows_text = isinstance(part, str)
    return Content(text, tuple(images), tuple(spans) if any(end for _, end in spans) else ())


def split_parts(content: Content) -> list[Part]:
    """Texts and pictures in the order in which a model that sees reads them. No text is empty."""
    parts: list[Part] = []
    done = 0
    for image, (start, end) in zip(content.images, content.spans or [(0, 0)] * len(content.images), strict=True):
        parts += [content.text[done:start], image]
        done = max(done, end)
    return [part for part in (*parts, content.text[done:]) if part]


def read_content(role: str, content: object, folder: Path = Path(), spare: Iterator[Image] | None = None) -> Content:
    """Content in OpenAI's or transformers' form, which is text or a list of parts. A tool's result may be any JSON.

    Args:
        folder: Where the paths of pictures start.
        spare: The pictures for parts that only mark a place.
    """
    if not (isinstance(content, Mapping | list | tuple) or is_image(content)):
        return Content("" if content is None else str(content))
    parts: list[Part] = []
    given: Sequence[Any] = content if isinstance(content, list | tuple) else [content]
    for part in given:
        match part:
            case {"type": "text" | "input_text" | "output_text", "text": str(text)}:
                parts.append(text)
            case {"type": "image" | "image_url" | "input_image"} if role != "tool" or _holds_its_picture(part):
                parts.append(_read_image(part, folder, spare))
            case _ if is_image(part):
                parts.append(Image(part))
            case str(text) if any(map(is_image, given)):
                parts.append(text)
            case _ if role == "tool":
                return Content(json.dumps(content, ensure_ascii=False, default=str))
            case _:
                raise ConfigError(
                    f"A message can hold only text and pictures, and this one holds {part!r:.60}. Remove that part."
                )
    return join_parts(parts)


def _source(part: Mapping[str, Any]) -> Any:
    keys = ("image_url", "image", "url", "path", "base64", "source")
    return next((part[key] for key in keys if part.get(key) is not None), None)


def _holds_its_picture(part: Mapping[str, Any]) -> bool:
    """A tool's JSON may have the type "image" and be only about one."""
    source = _source(part)
    return part["type"] != "image" or is_image(source) or str(source).startswith("data:") or "base64" in part


def _read_image(part: Mapping[str, Any], folder: Path, spare: Iterator[Image] | None) -> Image:
    match source := _source(part):
        case None:
            if image := next(spare or iter(()), None):
                return image
            raise ConfigError('An image part holds no picture. Give one under "image", or in the row\'s "images".')
        case {"type": "base64", "data": str(data)}:  # Anthropic's form
            return from_base64(data)
        case {"url": str(url)}:
            return load_image(url, folder)
        case str(data) if source is part.get("base64") and not data.startswith("data:"):
            return from_base64(data)
    return load_image(source, folder)


def openai_parts(parts: Sequence[Part]) -> list[dict[str, Any]]:
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": part.url}}
        for part in parts
    ]
