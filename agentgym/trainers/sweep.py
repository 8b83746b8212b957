"""`agentgym.sweep`: a training run for each combination of settings."""

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from agentgym.base.errors import ConfigError
from agentgym.core.run_folder import check_unused, new_folder
from agentgym.trainers.progress import Progress
from agentgym.trainers.recipes.files import RecipeSource
from agentgym.trainers.recipes.versions import load_for_run
from agentgym.trainers.train import Run, train

_LONGEST_NAME = 255  # of a folder, on common file systems


def sweep(
    recipe: RecipeSource,
    grid: Mapping[str, Sequence[Any]],
    /,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = True,
) -> list[Run]:
    """Train once for each combination of values, one run after another.

    Every combination's recipe is checked before the first run starts.

    Args:
        recipe: What `train` takes.
        grid: A list of values for each dotted key, such as `{"seed": [0, 1], "steps": [20]}`.
        out: A folder that is new or empty, for the runs' folders. By default a new one is made under `runs/`.
        resume: Whether to go on with the runs in `out`, and start those that are missing.
        progress: Whether to print anything.
    """
    if resume and out is None:
        raise ConfigError("--resume needs the folder of the sweep. Add --out DIR.")
    by_name = _combinations(grid)
    for changes in by_name.values():
        load_for_run(recipe, [changes])
    path = new_folder("sweep") if out is None else Path(out).expanduser()
    if not resume:
        if any(path.glob("*/config.json")):
            raise ConfigError(f"{path} holds runs already. Choose another --out, or add --resume to go on with them.")
        check_unused(path)
    runs = []
    for number, (name, changes) in enumerate(by_name.items(), 1):
        Progress(shown=progress).say(f"Run {number} of {len(by_name)}: {name}", "bold")
        runs.append(train(recipe, changes, out=path / name, resume=resume, progress=progress))
    Progress(shown=progress).say(f"The runs are in {path}, and `agentgym report` makes one table of them.")
    return runs


def _combinations(grid: Mapping[str, Sequence[Any]]) -> dict[str, dict[str, Any]]:
    """The changes of each run by its folder's name, which has the keys that vary in alphabetical order."""
    for key, values in grid.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise ConfigError(f"The sweep needs a list of values for {key}, and has {values!r}. Give at least one.")
    varied = sorted(key for key, values in grid.items() if len(values) > 1)
    if not varied:
        raise ConfigError("The sweep varies nothing. Give one key several values, as in seed=0,1,2.")
    by_name: dict[str, dict[str, Any]] = {}
    for values in itertools.product(*grid.values()):
        changes = dict(zip(grid, values, strict=True))
        name = ",".join(quote(f"{key}={changes[key]}", safe="=") for key in varied)
        if name in by_name:
            raise ConfigError(f"The sweep has {name} twice. Give each value once.")
        if len(name) > _LONGEST_NAME:
            raise ConfigError(f"{name} is too long for a folder's name. Vary fewer keys, or use shorter paths.")
        by_name[name] = changes
    return by_name
