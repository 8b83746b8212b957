"""Tasks, and their split into those to train on and those held out."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias, cast, overload

from pydantic import Field

from agentgym.base.errors import ConfigError, suggest
from agentgym.base.readings import read_once
from agentgym.base.seeds import derive_fraction
from agentgym.base.validation import Share, validate
from agentgym.core.images.image import Image
from agentgym.core.messages import Message, with_text
from agentgym.core.task_files.pictures import with_pictures
from agentgym.core.task_files.prompts import check_no_video, ground_truth, is_chat, split_chat
from agentgym.core.task_files.records import Record, no_prompt_message
from agentgym.core.task_files.sources import AsGiven, Source, folder_of, is_sequence, source_of
from agentgym.core.task_files.sources import Data as Data

Split: TypeAlias = Literal["train", "heldout"]
_HeldoutShare: TypeAlias = Annotated[Share, Field(description="a share from 0 to 1, or a second task file")]

DEFAULT_HELDOUT = 0.1
_KNOWN_FIELDS = {"id", "prompt", "question", "answer", "split"}
_HELDOUT_NAMES = {"heldout", "held-out", "held_out", "held out", "test", "dev", "val", "valid", "validation", "eval"}


class Task(Mapping[str, Any]):
    """One problem for the agent to solve.

    A task is also a read-only mapping of its fields, which are the columns of its row: `task["answer"]`. A key
    matches in upper or lower case, and dots lead into a nested field: `task["extra_info.index"]`.

    Args:
        prompt: Text, or a list of chat messages that ends with the user's.
    """

    __slots__ = ("_fields", "_image_spans", "history", "id", "images", "prompt", "split")

    id: str
    """The task's name, which no other task of its environment has."""
    prompt: str
    """The text that the agent is given, unless the environment makes its own. Of a chat, it is the last message."""
    history: tuple[Message, ...]
    """The earlier messages of a prompt that is a chat. The agent is shown each in its role, before `prompt`."""
    images: tuple[Image, ...]
    """The pictures that the agent is shown with `prompt`."""
    split: Split
    """Whether the task is trained on ("train") or kept for evaluation ("heldout")."""

    def __init__(
        self,
        id: str | int,
        prompt: str | Sequence[Message | Mapping[str, Any]] = "",
        fields: Mapping[str, Any] | None = None,
        split: Split = "train",
    ) -> None:
        self.id = str(id)
        self.history, last = split_chat(prompt) if is_chat(prompt) else ((), Message("user", cast(str, prompt)))
        self.prompt = last.content
        self.images = tuple(last.images)
        self._image_spans = last.image_spans
        self.split = split
        self._fields = dict(fields or {})

    def _take_surroundings(self, other: "Task") -> None:
        """Have the history and the pictures of the task that this one was made from."""
        self.history = other.history
        self.images = other.images
        self._image_spans = with_text(question_of(other), self.prompt).image_spans if other.images else ()

    def __getitem__(self, key: str) -> Any:
        if key in self._fields:
            return self._fields[key]
        for name, value in self._fields.items():
            if name.casefold() == str(key).casefold():
                return value
        outer, dot, inner = str(key).rpartition(".")
        if dot:
            with contextlib.suppress(LookupError, TypeError, ValueError):
                nested = self[outer]
                return nested[int(inner) if isinstance(nested, list) else inner]
        raise KeyError(f"{key} (task {self.id} has: {', '.join(self._fields) or 'no fields'})")

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Task):
            same_prompt = (self.history, self.prompt, self.images) == (other.history, other.prompt, other.images)
            return self.id == other.id and same_prompt and self._fields == other._fields
        return self._fields == other

    def __hash__(self) -> int:
        return hash(self.id)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"Task({self.id!r}, {self.prompt!r}, {self._fields!r}, split={self.split!r})"


def question_of(task: Task) -> Message:
    """The prompt with its pictures."""
    return Message("user", task.prompt, images=task.images, image_spans=task._image_spans)


def task_images(task: Task) -> list[Image]:
    return [*(image for message in task.history for image in message.images), *task.images]


def prompt_as_text(task: Task) -> str:
    """The whole prompt, for a reader that takes no messages. Each message of a chat follows the name of its role."""
    if not task.history:
        return task.prompt
    messages = [*task.history, Message("user", task.prompt)]
    return "\n\n".join(f"{message.role}: {message.text}" for message in messages)


class Tasks(Sequence[Task]):
    """A read-only sequence of tasks with distinct ids, shared by all episodes and forks."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._tasks = tuple(tasks)
        self._by_id = {task.id: task for task in self._tasks}
        self._splits: dict[str, Tasks] = {}
        if len(self._by_id) < len(self._tasks):
            [(repeated, _)] = collections.Counter(task.id for task in self._tasks).most_common(1)
            raise ConfigError(f'Two tasks have the id "{repeated}". Give each its own.')

    @overload
    def __getitem__(self, index: int) -> Task: ...
    @overload
    def __getitem__(self, index: slice) -> "Tasks": ...
    def __getitem__(self, index: int | slice) -> "Task | Tasks":
        return Tasks(self._tasks[index]) if isinstance(index, slice) else self._tasks[index]

    def __len__(self) -> int:
        return len(self._tasks)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<{len(self)} tasks, {len(self.split('heldout'))} held out>"

    def has(self, id: str | int) -> bool:
        """Whether one of them has this id."""
        return str(id) in self._by_id

    def by_id(self, id: str | int) -> Task:
        """The task with this id. Raises `ConfigError` if there is none."""
        if str(id) not in self._by_id:
            raise ConfigError(f'No task has the id "{id}". {suggest(str(id), self._by_id)}')
        return self._by_id[str(id)]

    def split(self, name: str) -> "Tasks":
        """The tasks of "train" or "heldout", in their order."""
        if name not in ("train", "heldout"):
            raise ConfigError(f'There is no split "{name}". {suggest(name, ["train", "heldout"])}')
        if name not in self._splits:
            self._splits[name] = Tasks(task for task in self._tasks if task.split == name)
        return self._splits[name]


def load_tasks(data: Data, *, heldout: float | Data | None = None, prompt_field: str | None = None) -> Tasks:
    """Read tasks from a file, from `hf:NAME[:CONFIG]:SPLIT`, or from rows in memory.

    Args:
        data: The source. Each row needs `prompt` or `question`, and its `id` defaults to its number from 0.
        heldout: The share to hold out, or a second source to hold out whole. By default a `split`
            column decides, and without one a tenth is held out.
        prompt_field: The column that holds the prompt, if it has another name. Dots lead into a nested field.
    """
    if isinstance(data, Tasks) and heldout is None:
        return data
    layout = Layout(prompt_fields=(prompt_field,)) if prompt_field else Layout()
    return load_laid_out(data, heldout, layout)


@dataclass(frozen=True)
class Layout:
    """How a benchmark's rows become tasks."""

    prompt_fields: tuple[str, ...] = ("prompt", "question")
    """The columns that may hold the prompt, in order of preference."""
    convert: Callable[[Task], Task] | None = None
    """Given a row as a task, returns the task to use. It raises ValueError or KeyError for a bad row."""


def load_laid_out(data: Data, heldout: float | Data | None, layout: Layout) -> Tasks:
    """`load_tasks` for a benchmark whose rows have a layout of their own."""
    if isinstance(heldout, int | float):
        heldout = validate("heldout", float(heldout), _HeldoutShare)

    def load() -> Tasks:
        return _load(source_of(data), heldout if isinstance(heldout, float | None) else source_of(heldout), layout)

    return read_once((AsGiven(data), AsGiven(heldout), layout), load)


@functools.lru_cache(maxsize=32)
def _load(source: Source, heldout: float | Source | None, layout: Layout) -> Tasks:
    records = _records(source, layout)
    tasks = _tasks(records, layout, folder_of(source))
    if isinstance(heldout, float):
        return _hold_out(tasks, heldout)
    if heldout is not None:
        return _join_splits(tasks, _tasks(_records(heldout, layout), layout, folder_of(heldout)))
    if is_sequence(source) and all(isinstance(record.value, Task) for record in records):
        return Tasks(tasks)
    if any("split" in task for task in tasks):
        splits = [_named_split(record.where, task) for record, task in zip(records, tasks, strict=True)]
        return Tasks(map(_in_split, tasks, splits))
    return _hold_out(tasks, DEFAULT_HELDOUT)


def _join_splits(train: list[Task], heldout: list[Task]) -> Tasks:
    ids_clash = {task.id for task in train} & {task.id for task in heldout}
    prefix = "heldout-" if ids_clash else ""
    joined = [_in_split(task, "train") for task in train]
    joined += [_in_split(task, "heldout", prefix) for task in heldout]
    return Tasks(joined)


def _in_split(task: Task, split: Split, prefix: str = "") -> Task:
    placed = Task(prefix + task.id, task.prompt, task._fields, split)
    placed._take_surroundings(task)
    return placed


def _named_split(where: str, task: Task) -> Split:
    name = str(task.get("split") or "").strip().lower()
    if name in ("train", "training"):
        return "train"
    if name in _HELDOUT_NAMES:
        return "heldout"
    raise ConfigError(
        f'{where}: split is "{name}". Write "train" or "heldout", or pass heldout=0.1 to ignore the column.'
    )


def _hold_out(tasks: list[Task], share: float) -> Tasks:
    """Split by a hash of the prompt: reordering or adding rows moves none, and repeats stay together."""
    keys = [_question(task) + "".join(image.digest for image in task_images(task)) for task in tasks]
    if len(set(keys)) == 1:
        keys = [task.id for task in tasks]
    draws = [derive_fraction("heldout", key) for key in keys]
    if 0 < share < 1:  # a small file still gets a task on each side, training first
        share = min(max(share, min(draws) + 2**-53), max(draws))
    splits: list[Split] = ["heldout" if draw < share else "train" for draw in draws]
    return Tasks(map(_in_split, tasks, splits))


def _question(task: Task) -> str:
    """What a task asks. The same question under another system prompt or in other instructions is a repeat."""
    fields = task._fields
    if is_chat(fields.get("prompt")) and isinstance(fields.get("question"), str):
        return cast(str, fields["question"]) or task.prompt
    earlier = [message.text for message in task.history if message.role != "system"]
    return "\n".join([*earlier, task.prompt])


def _records(source: Source, layout: Layout) -> list[Record]:
    records = source.read(layout.prompt_fields)
    if not records:
        raise ConfigError(f"{source.name}: holds no tasks. Add a row with a prompt or a question.")
    return records


def _tasks(records: list[Record], layout: Layout, folder: Path) -> list[Task]:
    tasks = []
    first_seen: dict[str, str] = {}
    for number, (where, row) in enumerate(records):
        task = row if isinstance(row, Task) else _task_from_row(where, row, number, layout.prompt_fields, folder)
        try:
            if layout.convert:
                original = task
                task = layout.convert(original)
                task._take_surroundings(original)
        except KeyError as error:
            raise ConfigError(f"{where}: a field is missing: {error.args[0]}. Add it.") from None
        except (ValueError, TypeError, SyntaxError) as error:
            raise ConfigError(f"{where}: {error}. Mend or remove the row.") from None
        if task.id in first_seen:
            raise ConfigError(f'{where}: the id "{task.id}" is also at {first_seen[task.id]}. Give each its own.')
        first_seen[task.id] = where
        tasks.append(task)
    return tasks


def _task_from_row(where: str, row: object, number: int, prompt_fields: Sequence[str], folder: Path) -> Task:
    if not isinstance(row, Mapping):
        raise ConfigError(f'{where}: a task is an object such as {{"prompt": "..."}}, not {row!r:.40}.')
    fields = {}
    for key, value in row.items():
        name = str(key).strip()
        if name.lower() in _KNOWN_FIELDS:
            name = name.lower()
        if name in fields:
            raise ConfigError(f'{where}: two fields are named "{name}". Rename one.')
        fields[name] = value
    if fields.get("answer") is None and (answer := ground_truth(fields)) is not None:
        fields["answer"] = answer
    prompt = _find_prompt(where, Task(number, fields=fields), prompt_fields)
    given_id = fields.get("id")
    task_id = number if given_id in (None, "") else str(given_id).strip()
    try:
        task = Task(task_id, with_pictures(prompt, Task(number, fields=fields), folder) or prompt, fields)
        if is_chat(prompt):
            check_no_video(fields, prompt_as_text(task))
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}") from None
    return task


def _find_prompt(where: str, row: Task, prompt_fields: Sequence[str]) -> Any:
    """The first of the fields that holds text or chat messages."""
    values = [row[name] for name in prompt_fields if name in row]
    if not values:
        raise ConfigError(no_prompt_message(where, prompt_fields, _field_names(row)))
    for value in values:
        if (isinstance(value, str) and value.strip()) or is_chat(value):
            return value
    raise ConfigError(
        f"{where}: the prompt must be text or a list of chat messages, and is {values[0]!r:.40}. "
        "Fill or remove the row."
    )


def _field_names(row: Task) -> list[str]:
    """The row's own names, and then the dotted names of the texts one level down."""
    tables = {name: value for name, value in row.items() if isinstance(value, Mapping)}
    nested = [f"{name}.{key}" for name, table in tables.items() for key in table if isinstance(table[key], str)]
    return [*row, *nested]


@functools.cache
def numbered_tasks() -> Tasks:
    """Tasks with no content, for an environment that draws each episode from its seed."""
    return Tasks(Task(number, split="train" if number < 10_000 else "heldout") for number in range(11_000))
