"""Where rows come from. A source is also a cache key, which changes when its data does."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from agentgym.base.errors import ConfigError, nearest
from agentgym.base.paths import Version, find_data, version_of
from agentgym.core.task_files.records import Record, number_rows
from agentgym.core.task_files.rows import read_hub_rows, read_rows

Data: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class _HubSet:
    name: str

    def read(self, prompt_fields: Sequence[str]) -> list[Record]:
        return read_hub_rows(self.name)


@dataclass(frozen=True)
class _File:
    name: str
    absolute_path: Path
    version: Version

    def read(self, prompt_fields: Sequence[str]) -> list[Record]:
        return read_rows(Path(self.name), prompt_fields)


class _InMemory:
    """The same source is the same object, which holds the same values if it is a list."""

    name = "data"

    def __init__(self, rows: Iterable[Mapping[str, Any]]) -> None:
        self.rows = rows
        self._values = None
        if isinstance(rows, list):
            self._values = [dict(row) if type(row) is dict else row for row in rows]

    def __hash__(self) -> int:
        return id(self.rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _InMemory) and self.rows is other.rows and _equal(self._values, other._values)

    def read(self, prompt_fields: Sequence[str]) -> list[Record]:
        return number_rows(self.name, self.rows)


Source: TypeAlias = _HubSet | _File | _InMemory


def source_of(data: Data) -> Source:
    if isinstance(data, str) and data.startswith("hf:"):
        return _HubSet(data)
    if isinstance(data, str | os.PathLike):
        path = _locate(Path(data).expanduser())
        return _File(str(path), path.absolute(), version_of(path))
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise ConfigError(f"data must be a path, hf:NAME or a list of rows, not {type(data).__name__}.")
    if hasattr(data, "iloc"):  # iterating would give the names of its columns
        raise ConfigError('data is a pandas table. Give its rows, as data=table.to_dict("records").')
    return _InMemory(data)


def folder_of(source: Source) -> Path:
    """Where the paths in its rows start."""
    return source.absolute_path.parent if isinstance(source, _File) else Path()


def is_sequence(source: Source) -> bool:
    return isinstance(source, _InMemory) and isinstance(source.rows, Sequence)


def _locate(path: Path) -> Path:
    if found := find_data(path):
        return found
    if path.is_dir():
        raise ConfigError(f"{path} is a folder. Name the task file inside it.")
    near = nearest(path.name, (file.name for file in path.parent.glob("*")))
    hint = f'Did you mean "{near}"?' if near else "Give its path as data, or set AGENTGYM_DATA to its base folder."
    raise ConfigError(f"{path}: no such task file. {hint}")


class AsGiven:
    """A `data` option as a key within one run, which stays the same whatever happens to the file or the rows.

    Each episode may slice or build a list anew. Comparing it costs about as much as that did, and far less than
    making tasks of it.
    """

    def __init__(self, data: object) -> None:
        self._data = os.fspath(data) if isinstance(data, os.PathLike) else data

    def __hash__(self) -> int:
        return hash(self._data) if isinstance(self._data, str) else 0

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, AsGiven):
            return False
        comparable = isinstance(self._data, str | float | list | tuple)
        return self._data is other._data or (comparable and _equal(self._data, other._data))


def _equal(first: object, second: object) -> bool:
    try:
        return bool(first == second)
    except (ValueError, RuntimeError):  # a field is an array or a tensor, which has no truth value
        return False
