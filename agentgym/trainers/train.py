"""`agentgym.train`, which reads the recipe before it imports anything slow."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentgym.base.errors import ConfigError
from agentgym.base.options import parse_assignments
from agentgym.core.run_folder import new_folder
from agentgym.trainers.progress import Progress
from agentgym.trainers.recipes.files import RecipeSource
from agentgym.trainers.recipes.versions import load_for_run


@dataclass(frozen=True)
class Run:
    """A training run that has ended."""

    path: Path
    """Its folder."""
    metrics: list[dict[str, float]]
    """The lines of `metrics.jsonl`. Under torchrun, only the first rank has them."""


def train(
    recipe: RecipeSource,
    overrides: Iterable[str] | Mapping[str, Any] = (),
    /,
    *,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = True,
    **keys: Any,
) -> Run:
    """Train a model on an environment, or on stored episodes.

    Args:
        recipe: A built-in name such as "quickstart", a TOML file, or a dict of the same shape.
        overrides: `"key=value"` strings, or a dict whose keys may have dots.
        out: A folder that is new or empty. By default a new one is made under `runs/`.
        resume: Whether to go on from the last checkpoint in `out`. If it has none, the run starts there.
        progress: Whether to print anything.
        **keys: More overrides, such as `steps=2` or `env="Cities-v0"`.
    """
    changes = overrides if isinstance(overrides, Mapping) else parse_assignments(overrides)
    if resume and out is None:
        raise ConfigError("--resume needs the folder of the run. Add --out DIR.")
    name = "run" if isinstance(recipe, Mapping) else Path(recipe).stem
    path = new_folder(name) if out is None else Path(out).expanduser()
    stages = load_for_run(recipe, [changes, keys], path if resume else None)
    from agentgym.learner.ranks import joined
    from agentgym.trainers.launch import follow, lead

    with joined(stages.recipe.model.device) as ranks, stages.surroundings.roles.in_use():
        if ranks.rank == 0:
            return Run(path, lead(stages, ranks, path, resume, Progress(shown=progress)))
        return Run(follow(stages, ranks) or path, [])
