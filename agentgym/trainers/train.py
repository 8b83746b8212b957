"""`agentgym.train`: checks everything that can be checked cheaply, then loads the model and runs the loop."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentgym.agents.process import reusing_memory
from agentgym.core.errors import ConfigError
from agentgym.core.options import parse_assignments
from agentgym.core.registry import env_factory
from agentgym.core.run_folder import RunFolder, check_unused, new_folder
from agentgym.rollout.survey import survey
from agentgym.trainers.methods import load_methods
from agentgym.trainers.progress import Progress
from agentgym.trainers.recipe_files import RecipeSource, load_recipe


@dataclass(frozen=True)
class Run:
    path: Path
    metrics: list[dict[str, float]]
    """The lines of `metrics.jsonl`."""


def train(
    recipe: RecipeSource,
    overrides: Iterable[str] | Mapping[str, Any] = (),
    /,
    *,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    **keys: Any,
) -> Run:
    """Train a model on an environment.

    Args:
        recipe: A built-in name such as "quickstart", a TOML file, or a dict of the same shape.
        overrides: `"key=value"` strings, or a dict whose keys may have dots.
        out: A folder that is new or empty. By default a new one under `runs/`.
        progress: Whether to print anything.
        keys: More overrides, such as `steps=2` or `env="Cities-v0"`.
    """
    changes = overrides if isinstance(overrides, Mapping) else parse_assignments(overrides)
    settings = load_recipe(recipe, changes, keys)
    name = "run" if isinstance(recipe, Mapping) else Path(recipe).stem
    path = new_folder(name) if out is None else Path(out).expanduser()
    check_unused(path)
    make_env = env_factory(settings.env.id, settings.env.model_extra)
    methods = load_methods(settings)
    env = survey(make_env, methods.sampler)
    counts = len(env.tasks.split("train")), len(env.tasks.split("heldout"))
    if not counts[0]:
        raise ConfigError(f"Every task of {env.name} is held out. Set env.heldout to a share, such as 0.1.")

    if check := getattr(methods.task_sampler, "check", None):
        check(env.tasks.split("train"))

    from agentgym.trainers.warm_start import Demonstrations

    demonstrations = Demonstrations(settings, make_env, env) if settings.warm_start.steps else None
    display = Progress(shown=progress)
    with display.doing(f"Loading {settings.model.name}"):
        from agentgym.agents.loading import load_local_model
        from agentgym.trainers.loop import Loop

        local = load_local_model(settings.model, seed=settings.seed, training=True)
    display.say(f"Training {settings.model.name} on {env.name} ({counts[0]} tasks, {counts[1]} held out)", "bold")
    display.say(f"Device: {local.model.device}. Tool calls: {local.chat.tool_format}. Folder: {path}")
    if not local.model.branches:
        display.say("A mask cannot keep branches apart in this model, so it runs row by row.", "yellow")
    loop = Loop(settings, methods, make_env, env, local, RunFolder(path, {"recipe": methods.config}), display)
    with reusing_memory():
        loop.run(demonstrations)
    return Run(path, loop.metrics)
