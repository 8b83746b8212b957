"""Checks for a method whose parts stand at several seams, and work only together."""

from collections.abc import Mapping
from typing import TypeVar

from agentgym.seams import ConfigError, RecipeInfo

T = TypeVar("T")


def partner(recipe: RecipeInfo, kind: type[T], if_missing: str) -> T:
    """The recipe's plug-in of that class. A recipe that has none is refused with the given message."""
    for plugins in recipe.plugins.values():
        for plugin in plugins:
            if isinstance(plugin.call, kind):
                return plugin.call
    raise ConfigError(if_missing)


def check_alike(values: Mapping[str, object]) -> None:
    """Refuse a recipe in which these keys, which stand for one setting, differ."""
    if len(set(values.values())) > 1:
        found = " and ".join(f"{key}={value}" for key, value in values.items())
        raise ConfigError(f"{found} stand for the same thing. Give them the same value.")
