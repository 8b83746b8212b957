"""Trees as JSON Lines: one tree on each line."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from agentgym.base.errors import ConfigError, describe
from agentgym.base.files import append_lines
from agentgym.core.images.files import images_folder, store_images
from agentgym.core.tree import Tree
from agentgym.core.tree_records import NEWEST_FORMAT, read_record, tree_record

PHASES = ("warm", "train", "eval")
_READABLE_FORMATS = range(1, NEWEST_FORMAT + 1)


def tree_line(tree: Tree) -> str:
    return json.dumps(tree_record(tree), separators=(",", ":")) + "\n"


def append_trees(file: Path, trees: Iterable[Tree]) -> None:
    """The pictures are written first, so that no line names one that is missing."""
    trees = list(trees)
    store_images(trees, images_folder(file))
    append_lines(file, map(tree_line, trees))


def read_trees(path: str | os.PathLike[str]) -> Iterator[Tree]:
    """Read the trees of one file, or of a whole run folder in the order of their steps.

    A last line that was cut short, as a live or killed run leaves it, is passed over.
    """
    return (tree for file in tree_files(Path(path)) for tree in _read_file(file))


def tree_files(path: Path) -> list[Path]:
    """The files that `read_trees` reads."""
    folder = path / "trees" if (path / "trees").is_dir() else path
    if not path.exists() or (path.is_dir() and folder.name != "trees"):
        raise ConfigError(f"{path} is neither a file of trees nor a run folder.")
    return sorted(folder.glob("*.jsonl"), key=_file_order) if path.is_dir() else [path]


def phase_of(file: Path) -> str:
    """The part of a run that wrote a file of trees: one of `PHASES`, or "" if its name does not say."""
    step, _, phase = file.stem.partition("-")
    return phase if step.isdigit() and phase in PHASES else ""


def _file_order(file: Path) -> tuple[str, int]:
    step, _, kind = file.stem.partition("-")
    return step.zfill(20), {"warm": 0, "train": 1}.get(kind, 2)


def _read_file(path: Path) -> Iterator[Tree]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.strip() and not is_cut_short(line):
                yield read_line(line, f"{path}, line {number}", images_folder(path))


def is_cut_short(line: bytes) -> bool:
    """Whether this is the start of a line of JSON whose end has not been written."""
    if line.endswith((b"\n", b"\r")) or not line.startswith(b"{"):
        return False
    try:
        json.loads(line)
    except ValueError:
        return True
    return False


def read_line(line: bytes, where: str, images: Path = Path("images")) -> Tree:
    try:
        record = json.loads(line.decode("utf-8-sig"))
        if record["format"] in _READABLE_FORMATS:
            return read_record(record, images)
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ConfigError(f"{where}: not a tree ({describe(error)}). Restore or remove the line.") from error
    raise ConfigError(
        f"{where}: format {record['format']!r}, but this release reads up to {NEWEST_FORMAT}. Upgrade agentgym."
    )


def skim_line(line: bytes, where: str, images: Path = Path("images")) -> dict[str, Any]:
    """A line's record without its nodes, which are nearly all of its bytes and are not parsed.

    A quote inside a string is escaped, so neither marker can be part of a text. A call's arguments may look like
    either, but they come after the first and before the last.
    """
    first = line.find(b',"nodes":[')
    last = line.rfind(b'],"turns":[')
    if 0 < first < last:
        with contextlib.suppress(ValueError):
            record: dict[str, Any] = from_json(line[:first] + line[last + 1 :])  # thrice the speed of json
            if record.get("format") in _READABLE_FORMATS and record.keys() >= {"env", "task", "step", "episodes"}:
                return record
    # Another program has spaced or ordered it differently, it holds half a surrogate pair, or it is damaged.
    whole = json.loads(tree_line(read_line(line, where, images)))
    return {key: value for key, value in whole.items() if key != "nodes"}
