from pydantic import NonNegativeFloat, PositiveInt

from agentgym.methods.turn_scores import sampled_tokens
from agentgym.seams import ConfigError, Episode, Needs, RecipeInfo, RunContext, Tree, with_needs


def _check_recipe(recipe: RecipeInfo) -> None:
    for other in recipe.plugins["filters"]:
        if other.needs.drops_equal_groups and other.options.get("by") == "success":
            raise ConfigError(
                f"rewards.conciser pays only in groups that are all right, which filters.{other.name} removes. "
                'Set its option by to "reward", or remove it.'
            )


@with_needs(Needs(check_recipe=_check_recipe))
def conciser(tree: Tree, run: RunContext, *, weight: NonNegativeFloat = 1.0, max_tokens: PositiveInt = 1024) -> Tree:
    """ConciseR rewards brevity only in groups whose episodes are all right.

        r = weight * max(0, 1 - n / max_tokens) if every episode succeeded, and otherwise 0

    n is the episode's number of sampled tokens. The preset has two stages: "reason" is GRPO with a higher upper clip
    and dynamic sampling, and "shorten" adds this reward. The second uses `dr_grpo`, since dividing by the group's
    deviation would undo the weight.

    Source: arXiv 2505.21178.

    Provenance: the abstract, with constants of ours.

    Checked against: cases worked out from the formula.

    Where we differ: the function of the length, its defaults, the stages' lengths and the use of `dr_grpo` are ours.

    Args:
        weight: The reward of an episode without tokens.
        max_tokens: The length from which an episode earns nothing.
    """
    all_right = all(episode.success for episode in tree.episodes)
    brevities = [max(0.0, 1 - _length(episode) / max_tokens) if all_right else 0.0 for episode in tree.episodes]
    return tree.with_rewards("conciser", brevities, weight)


def _length(episode: Episode) -> int:
    return sum(map(sampled_tokens, episode.turns))
