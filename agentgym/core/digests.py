"""Digests that tell whether two runs were about the same tasks, and in what they differ.

Runs store these, so the same tasks must give the same digests in every process and release.
"""

import dataclasses
import datetime
import enum
import hashlib
import json
import numbers
import pprint
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from typing import Any, NotRequired, TypedDict

import numpy as np
from pydantic import BaseModel

from agentgym.base.readings import FixedPath
from agentgym.core.tasks import Task, task_images


class Digests(TypedDict):
    """What a run stores of one environment."""

    task_digest: str
    """One digest of `tasks` and `data` together."""
    tasks: dict[str, str]
    """By the name of a field. The tasks' own ids, prompts and splits count under those three names."""
    data: dict[str, str]
    """Of what the environment reads beside its tasks, such as "corpus"."""
    code: dict[str, str]
    """Of the user's code behind the environment, by the name of its file."""
    json_digest: NotRequired[str]
    """The `task_digest` that an evaluation had before it stored the others, to compare with such an evaluation."""


class AddedList(list[Any]):
    """The value of a field that a built-in environment's tasks did not have in an earlier release.

    `json_digest` passes over such a field, so that the evaluations of that release still resume.
    """


def digest_text(*texts: str) -> str:
    return hashlib.blake2b(json.dumps(texts).encode(), digest_size=8).hexdigest()


def make_digests(tasks: Mapping[str, str], data: Mapping[str, str], code: Mapping[str, str]) -> Digests:
    whole = digest_text(json.dumps([tasks, data], sort_keys=True))
    return Digests(task_digest=whole, tasks=dict(tasks), data=dict(data), code=dict(code))


def digest_fields(tasks: Iterable[Task], *, splits: bool = True) -> dict[str, str]:
    """A digest of each field over all the tasks, in their order. The order of a task's fields does not count."""
    digests: dict[str, Any] = defaultdict(lambda: hashlib.blake2b(digest_size=8))
    for number, task in enumerate(tasks):
        own: list[tuple[str, object]] = [("id", task.id), ("prompt", task.prompt)]
        own += [("prompt", [message.role, message.text]) for message in task.history]
        own += [("prompt", image.digest) for image in task_images(task)]
        own.append(("split", task.split))
        for name, value in (*own, *task.items()):
            if splits or name != "split":
                text = _as_text(value)
                digests[str(name)].update(f"{number} {len(text)} {text}".encode(errors="surrogatepass"))
    return {name: digest.hexdigest() for name, digest in digests.items()}


def json_digest(tasks: Iterable[Task]) -> str:
    """One digest of all that JSON can hold of the tasks."""
    digest = hashlib.blake2b(digest_size=8)
    for task in tasks:
        fields = {name: value for name, value in task.items() if not isinstance(value, AddedList)}
        digest.update(json.dumps([task.id, task.prompt, fields], skipkeys=True, default=lambda _: None).encode())
    return digest.hexdigest()


def differing(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    """The names whose digests differ, or that only one side has."""
    return [name for name in {**before, **after} if before.get(name) != after.get(name)]


def _as_text(value: object) -> str:
    if isinstance(value, FixedPath):
        return value.digest
    if isinstance(value, str):
        return f'"{value}'
    try:
        return _ENCODER.encode(value)
    except (TypeError, ValueError, RecursionError):  # keys that JSON cannot hold or sort, or a cycle
        return re.sub(r" at 0x[0-9a-fA-F]+| with id=\d+", "", pprint.pformat(value))


def _plain(value: Any) -> object:
    """What JSON can hold of a value. Any other object counts by its type alone, since its repr may vary by process."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping | BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value) if field.compare}
    if isinstance(value, Set):
        return sorted(map(_as_text, value))
    if isinstance(value, bytes):
        return hashlib.blake2b(value).hexdigest()
    if isinstance(value, numbers.Number | datetime.date | datetime.time | datetime.timedelta | enum.Enum | range):
        return str(value)
    return type(value).__name__


_ENCODER = json.JSONEncoder(sort_keys=True, default=_plain)
