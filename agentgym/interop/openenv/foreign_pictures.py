"""Finds the pictures in the JSON observations of an OpenEnv server that is not ours."""

import re
import secrets
from collections.abc import Mapping

import numpy as np

from agentgym.core.images.content import Content
from agentgym.core.images.image import Image
from agentgym.interop.foreign_tools import as_text, base64_picture, behind_note, block_picture, joined

_DATA_URL = re.compile(r"data:(image/[\w.+-]+)(?:;[\w=.-]+)*?;base64,(?=[\w+/=\s]*\Z)", re.ASCII)
_BASE64 = re.compile(r"[A-Za-z0-9+/=\r\n]{64,}")
_BASE64_STARTS = {"iVBORw0KGg": "image/png", "/9j/": "image/jpeg"}
_NAME_OF_PIXELS = re.compile("screen|image|frame|pixel|rgb", re.IGNORECASE)
_MIN_SIDE = 32  # a smaller array is more likely a grid of codes, as MiniGrid's "image" is


def json_content(value: object) -> Content:
    """`as_text`, with a note for each picture in the value, which the picture covers."""
    mark = secrets.token_hex(16)  # which no text of the server's holds
    pictures: list[Content] = []

    def marked(name: str, value: object) -> object:
        if picture := _picture(name, value):
            pictures.append(picture)
            return mark
        if isinstance(value, Mapping):
            return {key: marked(key, item) for key, item in value.items()}
        return [marked(name, item) for item in value] if isinstance(value, list) else value

    first, *others = as_text(marked("", value)).split(mark)
    contents = [Content(first)]
    for picture, text in zip(pictures, others, strict=True):
        contents += [picture, Content(text)]
    return joined(contents)


def _picture(name: str, value: object) -> Content | None:
    match value:
        case str():
            return _encoded_picture(value)
        case [[[int(), int(), int(), *_], *_], *_] if _NAME_OF_PIXELS.search(name):
            return _pixels(value)
        case dict():
            return block_picture(value)
    return None


def _encoded_picture(text: str) -> Content | None:
    if header := _DATA_URL.match(text):
        return base64_picture(header[1], text[header.end() :])
    for start, kind in _BASE64_STARTS.items():
        if text.startswith(start) and _BASE64.fullmatch(text):
            return base64_picture(kind, text)
    return None


def _pixels(rows: object) -> Content | None:
    """Rows of RGB or RGBA values, which is how OpenEnv's BrowserGym sends a screenshot."""
    import PIL.Image

    try:
        array = np.array(rows)
    except ValueError:  # its rows differ in length
        return None
    if array.ndim != 3 or array.dtype.kind != "i" or array.shape[2] > 4 or min(array.shape[:2]) < _MIN_SIDE:
        return None
    if array.min() < 0 or array.max() > 255:
        return None
    return behind_note("image/png", lambda: Image(PIL.Image.fromarray(array.astype(np.uint8))))
