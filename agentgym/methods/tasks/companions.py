"""For a method whose parts stand at several seams, and work only together."""

from agentgym.seams import ConfigError, RecipeInfo, Seam


def require(recipe: RecipeInfo, preset: str, seam: Seam, kind: type) -> None:
    """Refuse a recipe that has no plug-in of this class at the seam."""
    calls = [getattr(plugin.call, "func", plugin.call) for plugin in recipe.plugins[seam]]  # `func` if it takes `run`
    if not any(isinstance(call, kind) for call in calls):
        raise ConfigError(f'This recipe has a part of "{preset}", and lacks its {seam}. Use preset="{preset}".')
