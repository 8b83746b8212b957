from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, Literal, TypeAlias

from pydantic import PositiveInt

from agentgym.methods.baselines import centre
from agentgym.methods.steps import taken_turns
from agentgym.seams import ConfigError, Episode, Needs, RecipeInfo, Tree, Turn, with_needs

_Item: TypeAlias = tuple[int, str]  # the number of a user's message, and an item of its checklist


def _check_recipe(recipe: RecipeInfo) -> None:
    [advantage] = recipe.plugins["advantage"]
    if advantage.options.get("level") != "step" or recipe.group_size is None:
        return
    least = advantage.options["min_episodes"]
    if recipe.group_size < least:
        raise ConfigError(
            f"CM2 counts an item only if it was open in {least} episodes, and a group has {recipe.group_size}, so "
            "every advantage would be 0. Raise sampler.samples, or lower advantage.min_episodes."
        )


@with_needs(Needs(groups=True, by_turn=True, check_recipe=_check_recipe))
def cm2(
    trees: Sequence[Tree], *, level: Literal["episode", "step"] = "episode", min_episodes: PositiveInt = 5
) -> list[Any]:
    """CM2 rewards a dialogue by checklists of yes-or-no questions, one for each message of the user's.

        R = the sum of the weights of the items that were met / the number of the user's messages in the task
        A = R - mean(R)                                      for the episode
        A = the sum over open items of w * (x - mean(x))     for a step

    `Checklist-v0` has a judge answer the questions, and pays R. An item is open at a step if the items that it depends
    on were met earlier and it was not. w is its weight, and x is 1 if it is met then or later, and otherwise 0. The
    mean of x is over the episodes in which the item was ever open. A summary shares the advantage of the next step.

    Source: arXiv 2602.12268, and the repository namezhenzhang/CM2-RLCR-Tool-Agent.

    Provenance: the authors' code, which the paper calls community code.

    Checked against: cases worked out from a description of that code.

    Where we differ: the wording of the prompts and the layout of a task are ours. A judge that fails is an error.

    Args:
        level: Whether a whole episode gets one advantage, or each step its own.
        min_episodes: For steps, an item counts only if it was open in at least this many episodes.
    """
    by_step = [_step_advantages(tree.episodes, min_episodes) for tree in trees]  # it refuses other environments
    if level == "step":
        return by_step
    return [centre([episode.reward for episode in tree.episodes]) for tree in trees]


def _step_advantages(episodes: Sequence[Episode], min_episodes: int) -> list[list[float]]:
    results = [_results(episode) for episode in episodes]
    by_item: dict[_Item, list[bool]] = defaultdict(list)
    for own in results:
        for item, is_met in own.items():
            by_item[item].append(is_met)
    means = {item: fmean(met) for item, met in by_item.items() if len(met) >= min_episodes}
    advantages = []
    for episode, own in zip(episodes, results, strict=True):
        backwards = []
        value = 0.0
        for turn in reversed(episode.turns):
            if not turn.summary:
                weights = _open_items(turn)
                value = sum(weights[item] * (own[item] - means[item]) for item in weights if item in means)
            backwards.append(float(value))
        advantages.append(backwards[::-1])
    return advantages


def _results(episode: Episode) -> dict[_Item, bool]:
    """For each item that was ever open, whether it was met."""
    steps = taken_turns(episode)
    met = {(record["message"], name) for record in map(_record, steps) if record for name in record["met"]}
    return {item: item in met for turn in steps for item in _open_items(turn)}


def _open_items(turn: Turn) -> dict[_Item, float]:
    record = _record(turn)
    return {(record["message"], name): weight for name, weight in record["open"].items()} if record else {}


def _record(turn: Turn) -> Mapping[str, Any] | None:
    """A step that ran out of time has neither a record nor a reply."""
    record: Mapping[str, Any] | None = turn.notes.get("checklist")
    if record is None and turn.observation is not None:
        raise ConfigError("CM2 needs checklists, and this environment keeps none. Set env=Checklist-v0.")
    return record
