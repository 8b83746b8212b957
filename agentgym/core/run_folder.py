"""The folder that a run writes: its config, metrics, trees and model."""

import importlib.metadata
import json
import os
import platform
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from agentgym.core.errors import ConfigError
from agentgym.core.tree import Tree
from agentgym.core.tree_files import tree_line

FORMAT = 1
_PACKAGES = ("agentgym", "gymnasium", "numpy", "torch", "transformers", "peft")


def new_folder(name: str) -> Path:
    """A path under `runs/` that is not taken."""
    path = first = Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    number = 1
    while path.exists():
        number += 1
        path = first.with_name(f"{first.name}-{number}")
    return path


def check_unused(path: Path) -> None:
    """Refuse a path that holds anything or cannot be written, so that a run can stop before any work."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ConfigError(f"{path} already exists, and a run never overwrites. Choose another --out, or remove it.")
    nearest = next(folder for folder in (path.absolute(), *path.absolute().parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ConfigError(f"{path} cannot be made: {nearest} is not a writable folder. Choose another --out.")


class RunFolder:
    """Claims a new folder and writes to it. Results are written as they come."""

    def __init__(self, path: Path, config: Mapping[str, Any]) -> None:
        check_unused(path)
        self.path = path
        versions = {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES}
        text = json.dumps({"format": FORMAT, **config, "versions": versions}, indent=2, default=repr)
        try:
            (path / "trees").mkdir(parents=True)  # of two runs that race for the folder, one fails here
        except OSError as error:
            raise ConfigError(f"{path} cannot be made ({error.strerror}). Choose another --out.") from error
        (path / "config.json").write_text(text + "\n", encoding="utf-8")

    def write_metrics(self, metrics: Mapping[str, float], name: str = "metrics") -> dict[str, float]:
        """Append a line, and return it as written."""
        line = {"format": FORMAT, **metrics}
        with (self.path / f"{name}.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        return line

    def write_trees(self, step: int, kind: Literal["warm", "train", "eval"], trees: Iterable[Tree]) -> None:
        with (self.path / "trees" / f"{step:06d}-{kind}.jsonl").open("a", encoding="utf-8") as file:
            file.writelines(map(tree_line, trees))

    def write_summary(self, results: Sequence[Mapping[str, Any]]) -> None:
        partial = self.path / "summary.partial"
        partial.write_text(json.dumps({"format": FORMAT, "results": results}, indent=2) + "\n", encoding="utf-8")
        partial.rename(self.path / "summary.json")

    def write_model(self, save: Callable[[Path], None]) -> None:
        """`model/` appears whole or not at all."""
        partial = self.path / "model.partial"
        save(partial)
        partial.rename(self.path / "model")


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
