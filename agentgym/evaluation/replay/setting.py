"""What the episodes of a stored run were played with."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentgym.base.errors import ConfigError
from agentgym.core.run_folder import read_config
from agentgym.evaluation.env_options import with_tables
from agentgym.gym.factory import EnvFactory
from agentgym.gym.registry import EnvSource, env_factory


@dataclass(frozen=True)
class Setting:
    """How the episodes of one environment were played."""

    env: str
    options: Mapping[str, Any]
    rollout: Mapping[str, Any]
    models: Mapping[str, Any]

    def factory(self, env: EnvSource | None, changes: Mapping[str, Any]) -> EnvFactory:
        """Makes the stored environment, or `env` in its place, with these changes to its options."""
        source = env or self.env
        try:
            return env_factory(source, with_tables(source, {**self.options, **changes}))
        except ConfigError as error:
            if env is not None or "There is no environment" not in str(error):
                raise
            raise ConfigError(f"{error} If the run's environment came from a file, name that with --env.") from None


def read_setting(run: Path, name: str) -> Setting:
    config = read_config(run)
    if evaluation := config.get("evaluation"):
        own = evaluation.get("envs", {}).get(name, evaluation)
        return Setting(own["env"], own["env_options"], own["rollout"], evaluation.get("models", {}))
    recipe = config["recipe"]
    played = [stage for stage in (recipe, *recipe.get("stages", {}).values()) if stage.get("env", {}).get("id")]
    if not played:
        raise ConfigError(f"{run} was trained on stored episodes, and names no environment to replay them in.")
    options = dict(played[-1]["env"])
    rollout = recipe["rollout"] | played[-1].get("rollout", {})
    return Setting(options.pop("id"), options, rollout, recipe.get("models", {}))
