"""The package's pages, and their instances as tasks."""

import functools
import importlib
import json
from collections.abc import Sequence
from pathlib import Path

import gymnasium

from agentgym.base.errors import ConfigError, suggest
from agentgym.core.tasks import Task, Tasks

EXACT_PAGES_FILE = Path(__file__).with_name("exact_pages.json")
_TRAINING_SEEDS = 1000
_HELDOUT_SEEDS = 100


@functools.cache
def page_files() -> dict[str, Path]:
    """The file of each page that the package registers. Its flight sites need a web server, and are left out."""
    package = importlib.import_module("miniwob")
    folder = Path(package.__path__[0], "html", "miniwob")
    names = sorted(spec.name for spec in gymnasium.registry.values() if spec.namespace == "miniwob")
    return {name: folder / f"{name}.html" for name in names if not name.startswith("flight.")}


def read_pages(pages: str | Sequence[str]) -> tuple[str, ...]:
    """The names in a list, or in a text with commas. "all" stands for every page."""
    if pages == "all":
        return tuple(page_files())
    given = pages.split(",") if isinstance(pages, str) else pages
    if not isinstance(given, Sequence) or not given:
        raise ConfigError(f'pages is {pages!r}. Give names such as "click-button,enter-text", or "all".')
    names = tuple(dict.fromkeys(str(name).strip() for name in given))
    for name in names:
        if name.startswith("flight."):
            raise ConfigError(f'"{name}" is a flight site, and MiniWoB-v0 does not play those. Leave it out of pages.')
        if name not in page_files():
            raise ConfigError(f'MiniWoB has no page "{name}". {suggest(name, page_files())}')
    return names


@functools.lru_cache(maxsize=8)
def tasks_for(pages: tuple[str, ...]) -> Tasks:
    """The pages take turns, so that the first few tasks of a split cover them all."""
    return Tasks(
        Task(f"{page}/{seed}", "", {"page": page, "seed": seed}, "train" if seed < _TRAINING_SEEDS else "heldout")
        for seed in range(_TRAINING_SEEDS + _HELDOUT_SEEDS)
        for page in pages
    )


def inexact_pages(pages: Sequence[str], observation: str) -> list[str]:
    """Those that are not known to repeat byte for byte, as `benchmarks/miniwob_replay.py` measures it."""
    exact = json.loads(EXACT_PAGES_FILE.read_text(encoding="utf-8"))
    kinds = ["text", "image"] if observation == "both" else [observation]
    return [page for page in pages if not all(page in exact[kind] for kind in kinds)]
