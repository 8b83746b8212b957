"""What the agent reads when a tool returns a value: text and pictures as they are, and data as JSON."""

import contextlib
import dataclasses
import datetime
import enum
import inspect
import io
import json
import math
import re
import sys
import types
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Mapping, Set
from typing import Any

import numpy as np
import pydantic
import pydantic_core

from agentgym.base.errors import ConfigError, InfrastructureError
from agentgym.core.images.image import Image, is_image
from agentgym.core.messages import Message, as_shown

_CONTROL_BYTE = re.compile(rb"[\x00-\x06\x0e-\x1a\x1c-\x1f]")
_NOT_TEXT = "bytes that are not UTF-8 text, nor a PNG or JPEG picture"
_TEXT_FIELDS = [field.name for field in dataclasses.fields(Message) if not field.kw_only]
_CUT = "[further items cut]"
# How the tables of polars and Arrow, torch's tensors and the like give themselves up as plain data.
_TO_PLAIN = ("to_dicts", "to_pylist", "tolist", "model_dump")


class _Unwritable(Exception):
    """Names a value that has no form as text."""


def call_for_text(
    name: str, limit: int, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any], *owner: object
) -> Any:
    """Call the tool `name`, on `owner` if it is a method, and return its result, or a coroutine for that.

    The result is text, or a `Message` if it has pictures.
    A generator does its work only as it is read, so reading is part of the call, and under its time limit.
    """
    result = function(*owner, *args, **kwargs)
    if not (inspect.isawaitable(result) or isinstance(result, AsyncIterator)):
        return _text(name, result, limit)

    async def later() -> str | Message:
        value = await result if inspect.isawaitable(result) else result
        if isinstance(value, AsyncIterator):
            value = await _first_items(value, limit + 1)
        return _text(name, value, limit)

    return later()


async def _first_items(items: AsyncIterator[Any], count: int) -> Iterator[Any]:
    first = []
    async for item in items:
        first.append(item)
        if len(first) == count:
            break
    return iter(first)


def _text(name: str, value: object, limit: int) -> str | Message:
    if value is None:
        return ""
    if type(value) in (str, float) or isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return str(value)
    try:
        if (shown := as_shown(value)) and shown.images:
            return shown
        converter = _Converter(limit)
        plain = converter.plain(value)
        text = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
        at_the_end = ((len(text), len(text)),) * len(converter.images)
        return Message("tool", text, images=converter.images, image_spans=at_the_end) if converter.images else text
    except ConfigError as error:
        raise InfrastructureError(f"The tool {name} returned a picture that cannot be used: {error}") from None
    except (_Unwritable, pydantic_core.PydanticSerializationError) as error:
        problem = str(error)
    except UnicodeDecodeError:  # from a model's field
        problem = _NOT_TEXT
    except RecursionError:
        problem = "data that holds itself, or is nested too deeply"
    raise InfrastructureError(
        f"The tool {name} returned what an agent cannot read: {problem}. Return text, data or a picture."
    )


class _Converter:
    """Makes a value into what JSON has. Containers are opened here, and pydantic converts the rest.

    Args:
        budget: How many items to read from generators, arrays and tables, which may be huge or endless. Each item takes
            a character or more, so a budget of the observation's length cuts nothing that would have fitted.
    """

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self.images: list[Image] = []
        """The pictures that were inside the value, which now has their numbers in their places."""

    def plain(self, value: Any) -> Any:
        if value is None or type(value) in (str, int, bool):
            return value
        if isinstance(value, enum.Enum):
            return self.plain(value.value)
        if isinstance(value, np.generic | np.ndarray):
            return self._from_numpy(value)
        if isinstance(value, float):  # JSON has neither NaN nor infinity
            return value if math.isfinite(value) else None if math.isnan(value) else json.dumps(value)
        if isinstance(value, str | int):
            return value
        if is_image(value):
            self.images.append(Image(value))
            return f"[picture {len(self.images)}]"
        if isinstance(value, Message) and not value.images:
            return self._object((name, getattr(value, name)) for name in _TEXT_FIELDS)
        if isinstance(value, bytes | bytearray | memoryview):
            return _decoded(bytes(value))
        if isinstance(value, list | tuple):
            return list(map(self.plain, value))
        if isinstance(value, Mapping):
            return self._object(value.items())
        if isinstance(value, Set):  # sorted, since the order of a set differs between processes
            return sorted(map(self.plain, value), key=_sort_key)
        if isinstance(value, pydantic.BaseModel):
            return self.plain(value.model_dump(mode="json", fallback=self.plain))
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._object((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
        if type(value).__module__.startswith("pandas") or _is_a(value, "pandas", "DataFrame", "Series"):
            return self._from_pandas(value)
        return self._from_other(value)

    def _object(self, pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
        result = {}
        for key, value in pairs:
            plain_key = self.plain(key)
            name = plain_key if isinstance(plain_key, str) else json.dumps(plain_key, ensure_ascii=False)
            if name in result:
                raise _Unwritable(f'two keys or columns that are both written "{name:.60}"')
            result[name] = self.plain(value)
        return result

    def _array(self, items: Iterable[Any]) -> list[Any]:
        result: list[Any] = []
        for item in items:
            if self._budget <= 0:
                return [*result, _CUT]
            self._budget -= 1
            result.append(self.plain(item))
        return result

    def _from_numpy(self, value: Any) -> Any:
        if value is np.ma.masked:
            return None
        if isinstance(value, np.ndarray):
            rows = np.asarray(value) if isinstance(value, np.matrix) else value  # a matrix's rows are matrices
            return self._array(rows) if value.ndim else self.plain(value[()])
        if value.dtype.names:
            return self._object((name, value[name]) for name in value.dtype.names)
        if isinstance(value, np.datetime64 | np.timedelta64):  # item() may give a bare count of nanoseconds
            return None if np.isnat(value) else str(value)
        if isinstance(value, np.floating):  # item() would make 0.1 into 0.10000000149
            return self.plain(float(str(value)))
        return str(value) if isinstance(value, np.complexfloating) else self.plain(value.item())

    def _from_pandas(self, value: Any) -> Any:
        """A table is a list of rows, and a series is a list or is keyed by its labels. No label is lost."""
        pandas = sys.modules["pandas"]
        if value is pandas.NA or value is pandas.NaT:
            return None
        if not isinstance(value, pandas.DataFrame | pandas.Series):
            return self._array(value) if isinstance(value, Collection) else self._from_other(value)
        index = value.index
        numbered = index.names == [None] and index.equals(pandas.RangeIndex(len(index)))
        if isinstance(value, pandas.Series):
            if numbered:
                return self._array(value.array)
            if index.is_unique and len(index) <= self._budget:
                return self._object(zip(index, value.array, strict=True))
            value = value.to_frame("value" if value.name is None or value.name in index.names else value.name)
        columns = [(name, column.array) for name, column in value.items()]
        if not numbered:
            names = [name for name, _ in columns]
            for level, name in reversed(list(enumerate(index.names))):
                labels = index.get_level_values(level).array
                if name is None or name in names:
                    name = "index" if index.nlevels == 1 else f"index_{level}"
                columns.insert(0, (name, labels))
        return self._array(self._object((name, cells[row]) for name, cells in columns) for row in range(len(index)))

    def _from_other(self, value: Any) -> Any:
        kind = type(value).__name__
        if hasattr(value, "savefig"):
            raise _Unwritable(f"a plot ({kind}), which must first be saved as PNG bytes")
        if isinstance(value, io.BufferedIOBase | io.RawIOBase):
            raise _Unwritable(f"a file of bytes ({kind})")
        if isinstance(value, types.SimpleNamespace):
            return self._object(vars(value).items())
        if fields := getattr(type(value), "__attrs_attrs__", None):
            return self._object((field.name, getattr(value, field.name)) for field in fields)
        if _is_a(value, "sqlite3", "Row"):
            return self._object(zip(value.keys(), value, strict=True))
        if _is_a(value, "pydantic.v1", "BaseModel"):
            return self.plain(value.dict())
        for method in _TO_PLAIN:
            if hasattr(type(value), method):
                return self.plain(getattr(value, method)())
        if isinstance(value, Iterator) or (isinstance(value, Collection) and not _has_own_str(value)):
            return self._array(value)
        return pydantic_core.to_jsonable_python(value, fallback=_own_words)


def _is_a(value: object, module: str, *classes: str) -> bool:
    """`isinstance` without the import. If the module is not loaded, nothing is of its classes."""
    return any(isinstance(value, getattr(sys.modules.get(module), name, ())) for name in classes)


def _sort_key(plain: Any) -> tuple[bool, Any]:
    return (False, plain) if isinstance(plain, int | float) else (True, str(plain))


def _decoded(data: bytes) -> str:
    """Bytes pass only if they are text, as a program's output is."""
    if not _CONTROL_BYTE.search(data):
        with contextlib.suppress(UnicodeDecodeError):
            return data.decode()
    raise _Unwritable(f"{len(data)} {_NOT_TEXT}")


def _has_own_str(value: object) -> bool:
    return type(value).__str__ is not object.__str__


def _own_words(value: object) -> str:
    """The text that a class gives for itself, unless it is Python's `<...>`, which tells nothing of the value."""
    text = str(value)
    if text.startswith("<") and not _has_own_str(value):
        raise _Unwritable(f"an object of class {type(value).__name__}")
    return text
