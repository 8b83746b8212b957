"""What the rewards share that stand in for the true one, as a control or for want of labels."""

from agentgym.seams import ConfigError, RecipeInfo

# The built-in plug-ins whose updates follow `success`, whatever the rewards are.
_LEARN_FROM_SUCCESS = {
    "sampler": ("lope",),
    "rewards": ("conciser", "kimi_length"),
    "advantage": ("clipo", "faithrl", "oreal", "prof", "rlanything", "rorecomp", "vppo"),
    "auxiliary": ("agent_rlvr", "hint_sd", "pacs", "prime_model"),
}


def check_success_is_unread(name: str, recipe: RecipeInfo) -> None:
    """Refuse a plug-in that would let the true result back in, by its nature or by its option `by`."""
    for seam, plugins in recipe.plugins.items():
        for other in plugins:
            problem = f"rewards.{name} hides the true reward, and {other.name} reads success."
            if other.name in _LEARN_FROM_SUCCESS.get(seam, ()):
                raise ConfigError(f"{problem} Remove one of them.")
            if seam in ("filters", "advantage") and other.options.get("by") == "success":
                raise ConfigError(f'{problem} Set its option by to "reward".')
