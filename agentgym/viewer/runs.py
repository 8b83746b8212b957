"""Finds run folders, and answers the page's questions about each."""

import contextlib
import hashlib
import json
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from agentgym.base.errors import ConfigError, describe
from agentgym.core.images.files import IMAGE_NAME, images_folder, stored_image
from agentgym.core.images.image import Image
from agentgym.core.run_folder import FORMAT
from agentgym.core.tree import Tree
from agentgym.core.tree_files import phase_of, read_line, skim_line, tree_files
from agentgym.evaluation.folders import check_exists
from agentgym.viewer.feed import Entry, Feed
from agentgym.viewer.search import matching_episodes
from agentgym.viewer.tokens import TokenDecoder
from agentgym.viewer.tree_data import finite, tree_data

_SECONDS_A_REQUEST = 1.0
"""A run too large to list in this time is sent in parts, so that the page is of use meanwhile."""
_LISTED_ERROR_CHARS = 200
_MODEL_NAME = re.compile(r"(?!.*://)[\w.:@+~/\\ -]+")  # and not a URL, or the repr of a function


class FeedUpdate(TypedDict):
    """The part of a feed that the page does not have yet."""

    epoch: str
    start: int
    """The position in the feed of the first of `items`."""
    items: list[Any]
    whole: bool
    """Whether the files have been read to their ends."""
    problems: list[str]


class Run:
    """A training run, an evaluation, or one file of trees."""

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name
        self.episodes = Feed(_tree_summary)
        self.metrics = Feed(_metrics_line)
        self._images = images_folder(path) if path.is_file() else path / "images"
        self._lock = threading.Lock()
        self._decoder = TokenDecoder(self._tokenizer_sources)

    def _json(self, name: str) -> dict[str, Any]:
        """The page does without a file that is missing or half-written."""
        try:
            return _table(json.loads((self.path / name).read_bytes()))
        except (OSError, ValueError):
            return {}

    def _settings(self) -> tuple[str, dict[str, Any], str]:
        """The kind of run, its settings, and its model or agent."""
        config = self._json("config.json")
        if "recipe" in config:
            kind = "training"
        elif "evaluation" in config:
            kind = "evaluation"
        else:
            kind = "trees"
        settings = _table(config.get("recipe") or config.get("evaluation"))
        agent = settings.get("model") or settings.get("agent")
        return kind, settings, _named(_table(agent).get("model")) or _named(agent)  # an endpoint's name is its URL

    def _tokenizer_sources(self) -> list[str]:
        _, _, model = self._settings()
        return [str(self.path / "model"), model]

    def about(self) -> dict[str, Any]:
        """No setting but these is shown, since a saved page is shared and settings hold paths and addresses."""
        kind, settings, model = self._settings()
        methods = [_named(settings.get("advantage")), _named(settings.get("sampler"))]
        results = self._json("summary.json").get("results")
        return {
            "name": self.name,
            "kind": kind,
            "model": Path(model).name if _MODEL_NAME.fullmatch(model) else "",
            "methods": [name for name in methods if name],
            "results": finite(results) if isinstance(results, list) else [],
            "experiment": _without_seed(settings) if kind == "training" else None,
            "progress": self._progress(),
        }

    def _progress(self) -> list[int] | None:
        """The episodes that an unfinished evaluation has played, and the number that it will."""
        total = self._json("progress.json").get("total")
        try:
            return [(self.path / "episodes.jsonl").read_bytes().count(b"\n"), total] if isinstance(total, int) else None
        except OSError:
            return None

    def findings(self) -> dict[str, Any]:
        """An error's own words would name the run's path, which a saved page must not hold."""
        from agentgym.evaluation.explain import examine

        try:
            explanation = examine(self.path)
        except (ConfigError, LookupError, TypeError):
            return {
                "findings": [],
                "causes": {},
                "problem": "This run cannot be explained. `agentgym explain` says why.",
            }
        return {"findings": explanation.findings, "causes": dict(explanation.causes.most_common())}

    def search(self, epoch: str, start: int, phrase: str) -> list[list[int]]:
        """The matching episodes of each tree from `start` on, for as many trees as one request has time for."""
        deadline = time.monotonic() + _SECONDS_A_REQUEST
        found: list[list[int]] = []
        while (entry := self.entry(epoch, start + len(found))) and (not found or time.monotonic() < deadline):
            try:
                line = entry.read()
                found.append(matching_episodes(self._read(line, entry), phrase) if line else [])
            except (ConfigError, TypeError, AttributeError):  # opening the tree says what is wrong with it
                found.append([])
        return found

    def metrics_since(self, epoch: str = "", have: int = 0) -> FeedUpdate:
        files = [self.path / "warm_start.jsonl", self.path / "metrics.jsonl"] if self.path.is_dir() else []
        return self._since(self.metrics, lambda: files, epoch, have)

    def episodes_since(self, epoch: str = "", have: int = 0) -> FeedUpdate:
        return self._since(self.episodes, self._tree_files, epoch, have)

    def _tree_files(self) -> list[Path]:
        try:
            return tree_files(self.path)[::-1]  # the latest step is the one that people look at first
        except ConfigError:  # removed, or not begun
            return []

    def _since(self, feed: Feed, files: Callable[[], Iterable[Path]], epoch: str, have: int) -> FeedUpdate:
        with self._lock:
            whole = feed.refresh(files(), _SECONDS_A_REQUEST)
            start = have if epoch == feed.epoch and 0 <= have <= len(feed.entries) else 0
            items = [entry.summary for entry in feed.entries[start:]]
            return {"epoch": feed.epoch, "start": start, "items": items, "whole": whole, "problems": feed.problems}

    def read_ahead(self) -> None:
        """Do what the page will ask for first, while the browser is still starting."""
        self.episodes_since()
        self._decoder.load()

    def entry(self, epoch: str, index: int) -> Entry | None:
        with self._lock:
            entries = self.episodes.entries
            return entries[index] if epoch == self.episodes.epoch and 0 <= index < len(entries) else None

    def tree(self, entry: Entry) -> dict[str, Any] | None:
        """None if the run has rewritten the line since it was listed."""
        line = entry.read()
        if line is None:
            return None
        tree = self._read(line, entry)
        try:
            return tree_data(tree, self._decoder) | {"blame": self._blame(entry)}
        except (TypeError, AttributeError) as error:
            raise ConfigError(f"{entry.where}: not a tree ({describe(error)}). Restore or remove the line.") from error

    def _read(self, line: bytes, entry: Entry) -> Tree:
        with _without_path(self._images):
            return read_line(line, entry.where, self._images)

    def image(self, name: str) -> Image | None:
        """A picture of this run's images folder, whose name must be the hash of its bytes."""
        if not (IMAGE_NAME.fullmatch(name) and (self._images / name).is_file()):
            return None
        with _without_path(self._images):
            return stored_image(self._images, name)

    def image_sizes(self, entry: Entry) -> dict[str, int]:
        """The bytes of each picture that a line names, without reading the tree or decoding any."""
        if not self._images.is_dir():
            return {}
        names = {found[0] for found in IMAGE_NAME.finditer((entry.read() or b"").decode(errors="replace"))}
        return {name: (self._images / name).stat().st_size for name in names if (self._images / name).is_file()}

    def _blame(self, entry: Entry) -> Any:
        """`agentgym.blame` writes its results in the order of its trees."""
        failures = self._json("blame.json").get("failures", [])
        return failures[entry.number - 1] if entry.number <= len(failures) else None


class Runs:
    """The runs under some paths. One that appears later in a folder of runs is found too."""

    def __init__(self, paths: Sequence[str | os.PathLike[str]]) -> None:
        if not paths:
            raise ConfigError("Name a run folder, or a folder of runs such as runs/.")
        self._paths = [Path(os.path.normpath(Path(path).expanduser().absolute())) for path in paths]
        self._known: dict[Path, Run] = {}
        self._lock = threading.Lock()
        for given, path in zip(paths, self._paths, strict=True):
            check_exists(Path(given).expanduser())
            if not _runs_in(path):
                raise ConfigError(
                    f"{given} holds no run. Name a folder that `agentgym train` or `agentgym eval` wrote, the "
                    "folder above it, or a .jsonl file of trees."
                )

    def all(self) -> list[Run]:
        found = list(dict.fromkeys(run for path in self._paths for run in _runs_in(path)))
        with self._lock:
            for path in found:
                if path not in self._known:
                    self._known[path] = Run(path, _short_name(path, [*found, *self._known]))
            return [self._known[path] for path in found]

    def named(self, name: str) -> Run | None:
        with self._lock:
            known = next((run for run in self._known.values() if run.name == name), None)
        return known or next((run for run in self.all() if run.name == name), None)


@contextlib.contextmanager
def _without_path(images: Path) -> Iterator[None]:
    """An error may end up in a saved page, which must not hold the run's path."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(str(error).replace(str(images), images.name)) from None


def _runs_in(path: Path) -> list[Path]:
    def is_run(folder: Path) -> bool:
        try:
            return (folder / "trees").is_dir() or (folder / "metrics.jsonl").is_file()
        except OSError:  # someone else's, in a shared folder of runs
            return False

    if is_run(path) or (path.is_file() and path.suffix == ".jsonl"):
        return [path]
    if path.name == "trees" and is_run(path.parent):
        return [path.parent]
    return sorted(filter(is_run, path.glob("*")))


def _short_name(path: Path, others: Sequence[Path]) -> str:
    """As many of the path's last parts as tell it from the others."""
    for count in range(1, len(path.parts)):
        if not any(other != path and other.parts[-count:] == path.parts[-count:] for other in others):
            return "/".join(path.parts[-count:])
    return path.as_posix()


def _without_seed(recipe: Mapping[str, Any]) -> str:
    """A digest that is the same for runs that differ only in their seed."""
    return hashlib.sha256(json.dumps({**recipe, "seed": None}, sort_keys=True).encode()).hexdigest()[:16]


def _table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _named(setting: Any) -> str:
    name = setting.get("name") if isinstance(setting, dict) else setting
    return name if isinstance(name, str) else ""


def _metrics_line(line: bytes, file: Path, where: str) -> dict[str, float]:
    record = json.loads(line)
    version = record.pop("format", FORMAT)
    if version != FORMAT:
        raise ConfigError(f"{where}: format {version}, but this release reads {FORMAT}. Upgrade agentgym.")
    step = int(record.pop("step"))
    prefix = "warm_start/" if file.stem == "warm_start" else ""
    numbers = {name: value for name, value in record.items() if isinstance(value, int | float) and math.isfinite(value)}
    return {"step": step} | {prefix + name: float(value) for name, value in numbers.items()}


def _tree_summary(line: bytes, file: Path, where: str) -> dict[str, Any]:
    images = images_folder(file)
    with _without_path(images):
        record = skim_line(line, where, images)
    turn_rewards = [sum(turn["rewards"].values()) for turn in record["turns"]]

    def row(episode: Mapping[str, Any]) -> list[Any]:
        """The outcome, reward, number of turns, ending, error, and whether it was guided or replayed."""
        turns = episode["turns"]
        error = episode["error"]
        origin = [episode.get("guided", False), bool(episode.get("replayed"))]
        reward = sum(episode["outcome_rewards"].values()) + sum(turn_rewards[turn] for turn in turns)
        if error is not None:
            return ["error", None, len(turns), episode["ending"], error[:_LISTED_ERROR_CHARS], *origin]
        outcome = "success" if episode["success"] else "failure"
        return [outcome, finite(reward), len(turns), episode["ending"], None, *origin]

    return {
        "env": str(record["env"]),
        "task": str(record["task"]),
        "step": int(record["step"]),
        "phase": phase_of(file),
        "episodes": list(map(row, record["episodes"])),
    }
