"""Tasks with the texts `chosen` and `rejected`: from a file of pairs, from a run's episodes, or generated."""

import functools
import os
import random
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from agentgym.base.errors import ConfigError
from agentgym.base.readings import read_once
from agentgym.core.messages import Message
from agentgym.core.task_files.sources import AsGiven, source_of
from agentgym.core.tasks import Data, Tasks, load_tasks
from agentgym.core.tree import Episode, Tree
from agentgym.core.tree_files import phase_of, read_trees, tree_files

_SIDES = ("chosen", "rejected")


def load_pairs(data: Data | None, heldout: float | Data | None) -> Tasks:
    def load() -> Tasks:
        apart = heldout if isinstance(heldout, int | float | None) else _rows(heldout)
        return load_tasks(_sums() if data is None else _rows(data), heldout=apart)

    return read_once((load_pairs, AsGiven(data), AsGiven(heldout)), load)


@functools.cache
def _sums() -> list[dict[str, Any]]:
    """The wrong side is as often too high as too low, so only doing the sum tells them apart."""
    generator = random.Random(0)
    rows = []
    for number in generator.sample(range(90 * 90), 2000):
        first = 10 + number // 90
        second = 10 + number % 90
        total = first + second
        wrong = total + generator.choice([-10, -2, -1, 1, 2, 10])
        rows.append({"prompt": f"What is {first} + {second}?", "chosen": f"{total}", "rejected": f"{wrong}"})
    return rows


def _rows(data: Data) -> list[dict[str, Any]]:
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        if path.is_dir() or phase_of(path):
            return _of_run(path)
    rows = []
    for where, row in source_of(data).read(["prompt", "question", *_SIDES]):
        try:
            rows.append(_of_row(row))
        except ConfigError as error:
            raise ConfigError(f"{where}: {error}") from None
    return rows


def _of_row(row: Any) -> dict[str, Any]:
    if not isinstance(row, Mapping) or not all(row.get(side) for side in _SIDES):
        raise ConfigError('a pair needs "chosen" and "rejected". Give both sides, or remove the row.')
    prompt = _messages(row.get("prompt") or row.get("question") or [], "user")
    chosen, rejected = (_messages(row[side], "assistant") for side in _SIDES)
    if chosen == rejected:
        raise ConfigError("the two sides are the same, so neither is better. Remove the row.")
    common = 0
    while common < min(len(chosen), len(rejected)) - 1 and chosen[common] == rejected[common]:
        common += 1
    if chosen[: len(prompt)] == prompt:  # the sides repeat it
        prompt = []
    prompt += chosen[:common]
    if not prompt:
        raise ConfigError('the pair answers no question. Add "prompt", or begin both sides with the user\'s message.')
    kept = {key: row[key] for key in ("id", "split") if key in row}
    return kept | {"prompt": _text(prompt), "chosen": _text(chosen[common:]), "rejected": _text(rejected[common:])}


def _messages(value: Any, role: str) -> list[Message]:
    if isinstance(value, str):
        return [Message.from_dict({"role": role, "content": value})]
    if not isinstance(value, list | tuple):
        raise ConfigError(f"{value!r:.40} is neither text nor a list of messages. Mend or remove the row.")
    return [Message.from_dict(message) for message in value]


def _of_run(path: Path) -> list[dict[str, Any]]:
    """The evaluations of a training run are of its held-out tasks, and are left out."""
    files = tree_files(path)
    played = [file for file in files if phase_of(file) == "train"] or files
    pairs = dict.fromkeys(pair for file in played for tree in read_trees(file) for pair in _of_tree(tree))
    if not pairs:
        raise ConfigError(f"No task in {path} has both a success and a failure. Play more samples of each task.")
    return [{"prompt": prompt, "chosen": chosen, "rejected": rejected} for prompt, chosen, rejected in pairs]


def _of_tree(tree: Tree) -> Iterator[tuple[str, str, str]]:
    """Each distinct episode is in at most one pair."""
    for group in tree.by_seat():
        episodes = [each for each in group.scored if each.turns and not each.guided and not each.replayed]
        won = dict.fromkeys(_without_grade(each) for each in episodes if each.success)
        lost = dict.fromkeys(_without_grade(each) for each in episodes if not each.success)
        only_won = [text for text in won if text not in lost]
        only_lost = [text for text in lost if text not in won]
        for chosen, rejected in zip(only_won, only_lost, strict=False):
            assert episodes[0].prompt is not None
            yield _text(list(episodes[0].prompt.messages)), chosen, rejected


def _without_grade(episode: Episode) -> str:
    """What follows the last action would give the result away."""
    assert episode.prompt is not None
    messages = episode.messages()[len(episode.prompt.messages) :]
    while messages and messages[-1].role != "assistant":
        messages.pop()
    return _text(messages)


def _text(messages: list[Message]) -> str:
    if any(message.images for message in messages):
        raise ConfigError("JudgePairs-v0 shows only text, and a pair has a picture. Use pairs without pictures.")
    if len(messages) == 1:
        return messages[0].text
    return "\n".join(f"{message.role}: {message.text}" for message in messages)
