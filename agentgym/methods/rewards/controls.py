"""What the rewards share that stand in for the true one, as a control."""

from agentgym.seams import ConfigError, RecipeInfo


def check_success_is_unread(name: str, recipe: RecipeInfo) -> None:
    """Refuse a filter or an advantage that would let the true result back in by its option `by`."""
    for other in [*recipe.plugins["filters"], *recipe.plugins["advantage"]]:
        if other.options.get("by") == "success":
            raise ConfigError(
                f'rewards.{name} hides the true reward, and {other.name} reads success. Set its option by to "reward".'
            )
