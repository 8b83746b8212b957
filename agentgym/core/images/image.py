"""Pictures as messages hold them: the bytes of a PNG or JPEG file, checked once and known by their hash."""

import base64
import binascii
import hashlib
import io
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from agentgym.base.errors import ConfigError, describe

if TYPE_CHECKING:
    import PIL.Image

MAX_PIXELS = 4096 * 4096
MAX_BYTES = 20 * 2**20
BASE64_STARTS = ("iVBORw0KGg", "/9j/")
"""How a PNG and a JPEG file begin in base64."""

_SIGNATURES = {"png": b"\x89PNG\r\n\x1a\n", "jpeg": b"\xff\xd8\xff"}
_MODES_OF_PNG = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


class Image(bytes):
    """A picture. It is the bytes of a PNG or JPEG file, so it never changes, and equal pictures compare equal.

    Args:
        source: A PIL image, or the bytes of a PNG or JPEG file. It may have 4096 x 4096 pixels and 20 MiB at most.

    Raises:
        ConfigError: It is something else, is damaged, or is too large.
    """

    digest: str
    """The SHA-256 of its bytes, in hexadecimal."""
    size: tuple[int, int]
    """Its width and height in pixels."""
    format: str
    """Either "png" or "jpeg"."""

    def __new__(cls, source: "bytes | bytearray | memoryview | PIL.Image.Image") -> Self:
        if isinstance(source, cls):
            return source
        data = _as_png(source) if _is_pil(source) else source
        if not isinstance(data, bytes | bytearray | memoryview):
            raise ConfigError(f"A picture is a PIL image, or PNG or JPEG bytes, and this is {source!r:.60}.")
        if len(data) > MAX_BYTES:
            raise ConfigError(f"A picture has {len(data) / 2**20:.1f} MiB, and the limit is 20. Make it smaller.")
        image = super().__new__(cls, data)
        image.format = _format_of(image)
        if not image.format:
            raise ConfigError(f"A picture must be PNG or JPEG, and this one begins {bytes(data[:12])!r}. Convert it.")
        image.digest = hashlib.sha256(image).hexdigest()
        image.size = _decoded(image).size
        return image

    def open(self) -> "PIL.Image.Image":
        """A new PIL image in RGB, as a model sees it: upright, and white where it was transparent."""
        import PIL.Image

        picture = _decoded(self)
        if picture.mode == "I;16":
            picture = picture.point(lambda value: value / 256).convert("L")
        if not picture.has_transparency_data:
            return picture.convert("RGB")
        white = PIL.Image.new("RGBA", picture.size, "white")
        return PIL.Image.alpha_composite(white, picture.convert("RGBA")).convert("RGB")

    @property
    def url(self) -> str:
        """The picture as a `data:` URL."""
        return f"data:image/{self.format};base64,{base64.b64encode(self).decode()}"

    def __repr__(self) -> str:
        return f"<image {self.size[0]}x{self.size[1]} {self.digest[:12]}>"

    __str__ = __repr__

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """It has been checked, so another process need not decode it again."""
        return _unpickled, (self[:], vars(self))


def _unpickled(data: bytes, attributes: Mapping[str, Any]) -> Image:
    image = bytes.__new__(Image, data)
    vars(image).update(attributes)
    return image


def is_image(value: object) -> bool:
    """Whether a value is meant as a picture. It may still be damaged."""
    return _is_pil(value) or (isinstance(value, bytes | bytearray | memoryview) and bool(_format_of(value)))


def from_url(url: str) -> Image:
    """The picture in a `data:` URL. Nothing is ever fetched."""
    header, comma, payload = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64") and comma):
        raise ConfigError(f"A picture is not fetched from {url!r:.60}. Give its bytes, as in a base64 data: URL.")
    return from_base64(payload)


def from_base64(text: str) -> Image:
    try:
        return Image(base64.b64decode(text))
    except binascii.Error as error:
        raise ConfigError(f"A picture's base64 is damaged ({error}). Encode it again.") from None


def load_image(source: object, folder: Path = Path()) -> Image:
    """A picture in any form that a user's own data gives it, which may name a file from `folder`."""
    if isinstance(source, Mapping):  # how the datasets package and its Parquet files hold one
        source = source.get("bytes") or source.get("path") or source.get("url")
    if isinstance(source, str) and (source.startswith("data:") or "://" in source):
        return from_url(source)
    if isinstance(source, str) and source.startswith(BASE64_STARTS):
        return from_base64(source)
    if not isinstance(source, str | Path):
        return Image(source)  # type: ignore[arg-type]
    file = folder / Path(source).expanduser()
    try:
        with file.open("rb") as stream:
            return Image(stream.read(MAX_BYTES + 1))
    except OSError as error:
        raise ConfigError(f"The picture {file!s:.200} cannot be read ({error.strerror}). Check its path.") from None
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None


def _is_pil(value: object) -> bool:
    """If PIL is not loaded, nothing is one of its images."""
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _format_of(data: bytes | bytearray | memoryview) -> str:
    return next((name for name, start in _SIGNATURES.items() if bytes(data[: len(start)]) == start), "")


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise ConfigError(
            f"A picture has {width} x {height} pixels. It needs at least one, and the limit is {MAX_PIXELS:,} "
            "(4096 x 4096). Resize it."
        )


def _damaged(error: Exception) -> ConfigError:
    return ConfigError(f"A picture is damaged ({describe(error)}). Make or copy it again.")


def _decoded(data: bytes) -> "PIL.Image.Image":
    """The size is checked from the header, before any pixel is unpacked."""
    import PIL.Image
    import PIL.ImageOps

    try:
        with warnings.catch_warnings(action="ignore", category=PIL.Image.DecompressionBombWarning):
            picture = PIL.Image.open(io.BytesIO(data), formats=("PNG", "JPEG"))
        _check_size(*picture.size)
        return PIL.ImageOps.exif_transpose(picture)
    except ConfigError:
        raise
    except PIL.Image.DecompressionBombError:
        raise ConfigError(f"A picture has far more pixels than the limit of {MAX_PIXELS:,}. Resize it.") from None
    except PIL.UnidentifiedImageError:
        raise _damaged(ValueError("its header cannot be read")) from None
    except (OSError, ValueError, SyntaxError) as error:
        raise _damaged(error) from None


def _as_png(picture: Any) -> bytes:
    import PIL.ImageOps

    _check_size(*picture.size)
    if picture.mode in ("I", "F"):
        raise ConfigError(f'A picture of mode "{picture.mode}" has no fixed range of values. Convert it to "L".')
    file = io.BytesIO()
    try:
        upright = PIL.ImageOps.exif_transpose(picture)
        if upright.mode not in _MODES_OF_PNG:
            upright = upright.convert("RGBA" if upright.has_transparency_data else "RGB")
        upright.save(file, "PNG")
    except (OSError, ValueError, SyntaxError) as error:
        raise _damaged(error) from None
    return file.getvalue()
