"""Loads a recipe for a run, on the earlier quickstart if the run or the recipe was made for that."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agentgym.base.errors import ConfigError
from agentgym.core.run_folder import holds_run
from agentgym.trainers.recipes.files import RecipeSource, has_root, load_recipes, unchecked_table
from agentgym.trainers.recipes.resuming import began_with, keys_to_keep
from agentgym.trainers.recipes.stages import Stages, load_stages

QUICKSTART = "quickstart"
EARLIER_QUICKSTART = "quickstart-v0"

_log = logging.getLogger("agentgym")


def load_for_run(source: RecipeSource, overrides: Sequence[Mapping[str, Any]], resumed: Path | None = None) -> Stages:
    """The checked stages of a recipe.

    Args:
        resumed: The folder of the run that is to go on, if there is one.
    """
    if not has_root(source, QUICKSTART):
        return _load(source, overrides, resumed)
    if resumed and holds_run(resumed) and _began_on_earlier_quickstart(source, overrides, resumed):
        return _load(source, overrides, resumed, root=EARLIER_QUICKSTART)
    try:
        return _load(source, overrides, resumed)
    except ConfigError as refusal:
        try:
            stages = _load(source, overrides, resumed, root=EARLIER_QUICKSTART)
        except ConfigError:
            raise refusal from refusal.__cause__
        _log.warning(
            "These settings fit only the earlier quickstart, so this run starts from that. It has Tree-GRPO, ECHO, "
            "momentum and no warm-up. Name %s to keep it, or add preset=tree-grpo for trees on the present one, "
            "which refuses these settings: %s",
            EARLIER_QUICKSTART,
            refusal,
        )
        return stages


def _began_on_earlier_quickstart(source: RecipeSource, overrides: Sequence[Mapping[str, Any]], run: Path) -> bool:
    earlier = unchecked_table(source, *overrides, root=EARLIER_QUICKSTART)
    return began_with(run, earlier, rival=unchecked_table(source, *overrides))


def _load(
    source: RecipeSource, overrides: Sequence[Mapping[str, Any]], resumed: Path | None, root: str | None = None
) -> Stages:
    recipe, by_stage = load_recipes(source, *overrides, root=root)
    if resumed and (kept := keys_to_keep(recipe, resumed)):
        recipe, by_stage = load_recipes(source, *overrides, kept, root=root)
    return load_stages(recipe, by_stage)
