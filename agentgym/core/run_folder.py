"""The folder that a run writes: its config, metrics, trees and model."""

import errno
import importlib.metadata
import json
import logging
import os
import platform
import re
import shlex
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from agentgym.base.errors import ConfigError, InfrastructureError, describe
from agentgym.base.files import append_lines, cut_unfinished_line, is_out_of_room, replace_folder, replace_text
from agentgym.core.digests import Digests, differing
from agentgym.core.tree import Tree
from agentgym.core.tree_files import append_trees

FORMAT = 1
_PACKAGES = ("agentgym", "gymnasium", "numpy", "torch", "transformers", "peft")
_BEFORE_CONFIG = {"lock", "config.partial"}  # all that a run has written if it was killed at its very start
_UNSET = "not set"
_held: set[Path] = set()  # a POSIX lock does not keep out its own process
_log = logging.getLogger("agentgym")


@dataclass(frozen=True)
class ResumeRules:
    """How the settings of a resumed run are compared with the stored ones. Keys are written with dots."""

    may_change: Collection[str] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What a key counts as in a run that was stored before the key existed."""


def new_folder(name: str) -> Path:
    """A path under `runs/` that is not taken."""
    path = first = Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    number = 1
    while os.path.lexists(path):
        number += 1
        path = first.with_name(f"{first.name}-{number}")
    return path


def holds_run(path: Path) -> bool:
    try:
        return (path / "config.json").is_file()
    except OSError as error:
        raise _cannot_be_made(path, error) from error


def check_unused(path: Path) -> None:
    """Refuse a path that holds anything or cannot be written, so that a run can stop before any work."""
    try:
        taken = path.exists() and (not path.is_dir() or {entry.name for entry in path.iterdir()} - _BEFORE_CONFIG)
    except OSError as error:
        raise _cannot_be_made(path, error) from error
    if taken:
        hint = "add --resume to go on with it" if holds_run(path) else "remove it"
        raise ConfigError(f"{path} already exists, and a run never overwrites. Choose another --out, or {hint}.")
    nearest = next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ConfigError(f"{path} cannot be made: {nearest} is not a writable folder. Choose another --out.")


def _cannot_be_made(path: Path, error: OSError) -> ConfigError:
    return ConfigError(f"{path} cannot be made or written ({error.strerror}). Mend that, or choose another --out.")


def write_failed(run: Path, error: Exception, remedy: str = "make room") -> InfrastructureError:
    return InfrastructureError(
        f"Writing to {run} failed ({describe(error)}). "
        f"What was saved before is whole: {remedy}, and add --resume --out {shlex.quote(str(run))} to go on."
    )


def read_config(path: Path) -> dict[str, Any]:
    file = path / "config.json"
    for command in ("blame", "regrade"):
        if any(path.glob(f"{command}.json")) and not file.exists():
            raise ConfigError(f"{path} holds only the trees that {command} wrote. Name the run that it was given.")
    try:
        config: dict[str, Any] = json.loads(file.read_text(encoding="utf-8-sig"))
        found = config["format"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ConfigError(f"{file} cannot be read ({describe(error)}). Name the folder of a run.") from error
    if found != FORMAT:
        raise ConfigError(f"{file} has format {found!r}, but this release reads {FORMAT}. Upgrade agentgym.")
    return config


def check_folder(path: Path, config: Mapping[str, Any], resume: bool, rules: ResumeRules) -> bool:
    """Whether there is a run to go on with. Refuses a folder that this run cannot have, and writes nothing.

    `config` has one table, such as "recipe".
    """
    if not (resume and holds_run(path)):
        check_unused(path)
        return False
    stored = read_config(path)
    rules = ResumeRules(rules.may_change, json.loads(_dumps(rules.defaults)))
    for kind, table in json.loads(_dumps(config)).items():
        if kind not in stored:
            raise ConfigError(f"{path} holds another kind of run, with no {kind}. Choose another --out.")
        if changes := list(_changes(stored[kind], table, "", rules)):
            more = f"; and {len(changes) - 5} more" if len(changes) > 5 else ""
            raise ConfigError(
                f"{path} cannot be resumed with other settings: {'; '.join(changes[:5])}{more}. "
                "Give the settings that it began with, or choose another --out."
            )
    return True


def check_tasks(path: Path, digests: Mapping[str, Digests]) -> None:
    """Refuse to resume a run on other tasks than it began with. One that stored no digests is not checked."""
    for env, stored in read_config(path).get("digests", {}).items():
        now = digests.get(env, stored)
        if stored["task_digest"] == now["task_digest"]:
            continue
        names = differing(stored["tasks"], now["tasks"]) + differing(stored["data"], now["data"])
        how = "Tasks were added, removed or moved" if "id" in names else f"They differ in: {', '.join(names[:10])}"
        raise ConfigError(
            f"{path} cannot be resumed, since the tasks of {env} have changed: task_digest was "
            f"{stored['task_digest']} and is now {now['task_digest']}. {how}. Restore them, or choose another --out."
        )


def _warn_of_changed_code(path: Path, stored: Mapping[str, Digests], digests: Mapping[str, Digests]) -> None:
    for env in stored.keys() & digests.keys():
        if files := differing(stored[env]["code"], digests[env]["code"]):
            _log.warning(
                "The code of %s has changed since %s began (%s). If its rules or rewards have, the results from "
                "before and after resuming do not belong together.",
                env,
                path,
                ", ".join(files),
            )


def _changes(old: Any, new: Any, key: str, rules: ResumeRules) -> Iterator[str]:
    if key in rules.may_change:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            inner = f"{key}.{name}" if key else name
            stored = old.get(name, rules.defaults.get(inner, _UNSET))
            yield from _changes(stored, new.get(name, _UNSET), inner, rules)
    elif old != new:
        was, now = (value if value is _UNSET else json.dumps(value)[:80] for value in (old, new))
        yield f"{key} was {was} and is now {now}"


def _dumps(config: Mapping[str, Any]) -> str:
    """What JSON cannot hold is described, without the address that would differ in the next process."""
    return json.dumps(config, indent=2, default=lambda value: re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))) + "\n"


class RunFolder:
    """Claims a folder until it is closed or the process ends, and writes to it. Results are written as they come.

    With `resume`, a folder that holds the same run is opened, and lines that were left half-written are cut.
    `digests` has those of each environment by its name. A resumed run keeps the ones that it began with.
    """

    def __init__(
        self,
        path: Path,
        config: Mapping[str, Any],
        resume: bool = False,
        rules: ResumeRules | None = None,
        digests: Mapping[str, Digests] | None = None,
    ) -> None:
        self.path = path
        self._resolved = path.resolve()
        self._existed = path.exists()
        rules = rules or ResumeRules()
        check_folder(path, config, resume, rules)
        self._lock: int | None = _claim(path)
        try:
            self.resumed = check_folder(path, config, resume, rules)  # another may have come and gone meanwhile
            digests = digests or {}
            if self.resumed:
                check_tasks(path, digests)
                stored = read_config(path).get("digests", {})
                _warn_of_changed_code(path, stored, digests)
                digests = stored or digests
            versions = {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES}
            record = {"format": FORMAT, **config, "digests": digests, "versions": versions}
            replace_text(path / "config.json", _dumps(record))
            (path / "trees").mkdir(exist_ok=True)
            for file in (*path.glob("*.jsonl"), *path.glob("trees/*.jsonl")):
                cut_unfinished_line(file)
        except BaseException as error:
            self.close()
            self._explain_failed_write(error)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        self.close()
        self._explain_failed_write(error)

    def _explain_failed_write(self, error: BaseException | None) -> None:
        """If the error is a full disk, or the system's refusal of a file in this folder, say how to go on."""
        if not isinstance(error, OSError):
            return
        if is_out_of_room(error):
            raise write_failed(self.path, error) from error
        if isinstance(error.filename, str) and Path(error.filename).resolve().is_relative_to(self._resolved):
            raise write_failed(self.path, error, "make the folder writable") from error

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None
            _held.discard(self._resolved)

    def give_up(self) -> None:
        """Undo the claim if no result has been written, so that the mended command can have the same folder."""
        config, lock, trees = (self.path / name for name in ("config.json", "lock", "trees"))
        if not self.resumed and set(self.path.rglob("*")) == {config, lock, trees}:
            self.close()
            config.unlink()
            lock.unlink()
            trees.rmdir()
            if not self._existed:
                self.path.rmdir()

    def write_metrics(self, metrics: Mapping[str, float], name: str = "metrics") -> dict[str, float]:
        """Append a line, and return it as written."""
        line = {"format": FORMAT, **metrics}
        append_lines(self.path / f"{name}.jsonl", [json.dumps(line) + "\n"])
        return line

    def write_trees(self, step: int, kind: Literal["warm", "train", "eval"], trees: Iterable[Tree]) -> None:
        append_trees(self.path / "trees" / f"{step:06d}-{kind}.jsonl", trees)

    def write_summary(self, results: Sequence[Mapping[str, Any]], averages: Mapping[str, Any] | None = None) -> None:
        summary = {"format": FORMAT, "results": results} | ({"averages": averages} if averages else {})
        replace_text(self.path / "summary.json", json.dumps(summary, indent=2) + "\n")

    def write_model(self, save: Callable[[Path], None]) -> None:
        """`model/` appears whole or not at all."""
        replace_folder(self.path / "model", save)


def _claim(path: Path) -> int:
    """A POSIX lock ends with its process, even a killed one, and no child inherits it."""
    busy = ConfigError(f"Another run is writing to {path}. Wait for it to end, stop it, or choose another --out.")
    if path.resolve() in _held:
        raise busy
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = os.open(path / "lock", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise _cannot_be_made(path, error) from error
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(lock, msvcrt.LK_NBLCK, 1)
        else:
            os.lockf(lock, os.F_TLOCK, 0)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):  # any other means a file system without locks
            os.close(lock)
            raise busy from None
    _held.add(path.resolve())
    return lock


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
