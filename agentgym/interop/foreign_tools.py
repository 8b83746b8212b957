"""Other servers' tools: their schemas in the form that chat formats read, and their results as text and pictures."""

import base64
import io
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from agentgym.base.errors import ConfigError, warn_once
from agentgym.core.images.content import Content
from agentgym.core.images.image import MAX_BYTES, Image, is_image
from agentgym.core.messages import Schema

_MAX_REFERENCE_DEPTH = 4
_DROPPED = {"title", "$schema", "$id", "$defs", "definitions"}
_HOLD_ONE = {"items", "not", "contains"}
_HOLD_A_LIST = {"anyOf", "oneOf", "allOf", "prefixItems"}
_CONVERTED = ("GIF", "WEBP", "BMP")


def tool_schemas(tools: Iterable[Mapping[str, Any]]) -> dict[str, Schema]:
    """The schemas by the server's name for each tool.

    The agent's name for a tool has `_` in place of whatever could not stand in a Python call.
    """
    schemas: dict[str, Schema] = {}
    taken: dict[str, str] = {}
    for tool in tools:
        own = str(tool["name"])
        name = re.sub(r"\W|^(?=\d)", "_", own, flags=re.ASCII)
        if taken.setdefault(name, own) != own:
            raise ConfigError(f'The tools "{taken[name]}" and "{own}" would both be called {name}. Leave one out.')
        parameters = tool.get("inputSchema") or tool.get("input_schema") or {}
        function = {
            "name": name,
            "description": str(tool.get("description") or "").strip(),
            "parameters": {"type": "object", "properties": {}} | plain_schema(parameters),
        }
        schemas[own] = {"type": "function", "function": function}
    return schemas


def plain_schema(root: Mapping[str, Any]) -> Schema:
    """The schema with references written out and titles dropped. The server checks calls against the original."""

    def plain(schema: object, depth: int) -> Schema:
        if not isinstance(schema, Mapping):
            return {}  # `true`, or an old draft's list of items
        result: Schema = {}
        for key, value in schema.items():
            if key == "$ref":
                if depth < _MAX_REFERENCE_DEPTH:
                    result = plain(_follow(root, value), depth + 1) | result
            elif key == "properties" and isinstance(value, Mapping):
                result[key] = {name: plain(part, depth) for name, part in value.items()}
            elif key in _HOLD_ONE or (key == "additionalProperties" and isinstance(value, Mapping)):
                result[key] = plain(value, depth)
            elif key in _HOLD_A_LIST and isinstance(value, list):
                result[key] = [plain(part, depth) for part in value]
            elif key not in _DROPPED:
                result[key] = value
        return result

    return plain(root, 0)


def _follow(root: object, reference: object) -> object:
    """What a reference points to within the schema. Nothing is fetched."""
    first, *path = str(reference).split("/")
    for key in path:
        root = root.get(key) if isinstance(root, Mapping) else None
    return root if first == "#" else None


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def content_text(result: object) -> str:
    """An MCP result's text, with a note in place of each picture, sound or file."""
    return "\n".join(map(_block_text, _blocks(result)))


def result_content(result: object) -> Content:
    """`content_text` with its pictures, each of which covers its note."""
    return joined([block_picture(block) or Content(_block_text(block)) for block in _blocks(result)], "\n")


def has_pictures(result: object) -> bool:
    return any(map(_picture_in, _blocks(result)))


def _blocks(result: object) -> list[object]:
    if not (isinstance(result, Mapping) and isinstance(result.get("content"), list)):
        return [] if result is None else [as_text(result)]
    structured = result.get("structuredContent", result.get("structured_content"))
    return list(result["content"]) or ([] if structured is None else [as_text(structured)])


def _inner(block: Mapping[str, Any]) -> Mapping[str, Any]:
    inner = block.get("resource")
    return inner if isinstance(inner, Mapping) else block


def _kind(block: Mapping[str, Any]) -> str:
    inner = _inner(block)
    return str(inner.get("mimeType") or inner.get("mime_type") or block.get("type"))


def _note(kind: str) -> str:
    return f"[{kind} content, not shown]"


def _block_text(block: object) -> str:
    if not isinstance(block, Mapping):
        return as_text(block)
    inner = _inner(block)
    if isinstance(inner.get("text"), str):
        return str(inner["text"])
    if block.get("type") == "resource_link":
        return f"[link: {inner.get('uri')}]"
    return _note(_kind(block))


def _picture_in(block: object) -> tuple[str, str] | None:
    """The media type and base64 of image content, or of an embedded image. A link or a path is never followed."""
    if not isinstance(block, Mapping):
        return None
    kind = _kind(block)
    match block:
        case {"type": "image", "data": str(data)} | {"type": "resource", "resource": {"blob": str(data)}}:
            return (kind, data) if kind.startswith("image/") else None
    return None


def block_picture(block: object) -> Content | None:
    """The picture of one of MCP's content blocks, as `behind_note` gives it. None for any other value."""
    found = _picture_in(block)
    return base64_picture(*found) if found else None


def base64_picture(kind: str, data: str) -> Content:
    return behind_note(kind, lambda: _decode(data))


def behind_note(kind: str, read: Callable[[], Image]) -> Content:
    """A server's picture, which covers the note that a model that cannot see reads instead.

    One that cannot be used leaves the note alone, since a text-only model must still be able to play.
    """
    note = _note(kind)
    try:
        return Content(note, (read(),), ((0, len(note)),))
    except ConfigError as error:
        warn_once(f"A server sent {kind:.40} content that no model is shown, and a note takes its place. {error}")
        return Content(note)


def _decode(text: str) -> Image:
    """The bytes decide the format, since servers often label every picture as PNG."""
    import PIL.Image

    try:
        data = base64.b64decode(text)
    except ValueError:
        raise ConfigError("Its base64 is damaged. Have the server encode it again.") from None
    if is_image(data) or len(data) > MAX_BYTES:
        return Image(data)
    try:
        picture = PIL.Image.open(io.BytesIO(data), formats=_CONVERTED)
        image = Image(picture)
        is_animated = getattr(picture, "is_animated", False)
    except ConfigError:
        raise
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise ConfigError("It has far too many pixels. Have the server send 4096 x 4096 at most.") from None
    except Exception:  # what Pillow raises depends on the format and on the damage
        raise ConfigError("It is damaged, or is not PNG, JPEG, GIF, WebP or BMP. Have the server send one.") from None
    if is_animated:
        warn_once("A server sent an animation, and only its first frame is shown. Have it send each frame that counts.")
    return image


def joined(contents: Sequence[Content], separator: str = "") -> Content:
    """One after another, with each picture at its place."""
    images: list[Image] = []
    spans = []
    offset = 0
    for content in contents:
        images += content.images
        for start, end in content.spans or [(0, 0)] * len(content.images):
            spans.append((offset + start, offset + end))
        offset += len(content.text) + len(separator)
    return Content(separator.join(content.text for content in contents), tuple(images), tuple(spans))
