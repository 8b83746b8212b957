"""What a resumed run's recipe may differ in, and how a run from an earlier release keeps its behaviour."""

from pathlib import Path
from typing import Any

from agentgym.base.errors import ConfigError
from agentgym.core.run_folder import ResumeRules, holds_run, read_config
from agentgym.plugins.loading import option_defaults
from agentgym.trainers.recipes.recipe import Recipe
from agentgym.trainers.recipes.stages import Stages

_LENGTH_KEYS = ("steps", "token_budget", "eval.patience", "eval.target")
_FREE_IN_A_ROLE = ("device", "max_batch", "cache_tokens", "timeout", "retries")
# These say how long and where a run goes on, and with how much memory, but not what it learns.
FREE_ON_RESUME = {
    *_LENGTH_KEYS,
    "checkpoint_every",
    "keep_checkpoints",
    "loggers",
    "workers",
    "rollout.concurrency",
    "engine.urls",
    "engine.timeout",
    "engine.retries",
    "engine.max_gap",
    "model.device",
    "model.max_batch",
    "model.cache_tokens",
    "update.micro_batch_tokens",
    "update.logit_chunk",
    "update.gradient_checkpointing",
}

EARLIER_DEFAULTS: dict[str, Any] = {}
"""Keys whose default does not give what an earlier release did, each with the value that does.

A key belongs here if its default has changed, or if it is new and its default changes how a run behaves.
"""

_ABSENT = object()


def keys_to_keep(recipe: Recipe, run: Path) -> dict[str, Any]:
    """Overrides under which a run goes on as it began, for the keys that its recipe leaves to a changed default."""
    if not holds_run(run):
        return {}
    stored = read_config(run).get("recipe", {})
    given = recipe.model_dump(exclude_unset=True)
    return {
        key: _find(stored, key, earlier)
        for key, earlier in EARLIER_DEFAULTS.items()
        if _find(given, key, _ABSENT) is _ABSENT
    }


def began_with(run: Path, candidate: dict[str, Any], rival: dict[str, Any]) -> bool:
    """Whether a stored run agrees with the candidate's table in every key that has another value in the rival's."""
    stored = read_config(run).get("recipe", {})
    defaults = Recipe.defaults() | EARLIER_DEFAULTS
    of_candidate = defaults | _dotted(candidate)
    of_rival = defaults | _dotted(rival)
    differing = [key for key, value in of_candidate.items() if of_rival.get(key, _ABSENT) != value]
    return all(_find(stored, key, defaults.get(key, _ABSENT)) == of_candidate[key] for key in differing)


def resume_rules(stages: Stages, finished: int = 0) -> ResumeRules:
    """The rules for a run that has finished this many stages, whose lengths can then no longer change."""
    free = set(FREE_ON_RESUME)
    defaults = Recipe.defaults() | EARLIER_DEFAULTS
    for number, stage in enumerate(stages.counted):
        own = Recipe.defaults()
        for seam, plugins in stage.methods.plugins.items():
            for key, plugin in plugins.items():
                own |= {f"{key}.{option}": value for option, value in option_defaults(seam, plugin.name).items()}
        prefix = f"stages.{stage.label}." if stage.label else ""
        defaults |= {prefix + key: value for key, value in (own | EARLIER_DEFAULTS).items()}
        free |= {prefix + key for key in FREE_ON_RESUME if number >= finished or key not in _LENGTH_KEYS}
    for role in stages.recipe.models:
        free |= {f"models.{role}.{key}" for key in _FREE_IN_A_ROLE}
    return ResumeRules(free, defaults)


def check_order_of_stages(stages: Stages, run: Path) -> None:
    stored = list(read_config(run)["recipe"].get("stages", {}))
    if stored != list(stages.recipe.stages):
        raise ConfigError(f"{run} began with its stages in the order {', '.join(stored)}. Restore that order.")


def _find(table: Any, dotted_key: str, default: Any) -> Any:
    for name in dotted_key.split("."):
        if not isinstance(table, dict) or name not in table:
            return default
        table = table[name]
    return table


def _dotted(table: dict[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in table.items():
        if isinstance(value, dict):
            values |= {f"{name}.{key}": inner for key, inner in _dotted(value).items()}
        else:
            values[name] = value
    return values
