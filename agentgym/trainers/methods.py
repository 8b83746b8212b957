"""Resolves the plug-in at each seam of a recipe. The loop sees only their interfaces."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from agentgym.core.errors import require_extra
from agentgym.core.plugins import load_plugin
from agentgym.credit.advantages import ADVANTAGES
from agentgym.credit.assign import CreditAssignment
from agentgym.rollout.samplers import SAMPLERS, Sampler
from agentgym.rollout.task_samplers import TASK_SAMPLERS, TaskSampler
from agentgym.trainers.recipe import Recipe


@dataclass(frozen=True)
class Methods:
    task_sampler: TaskSampler
    sampler: Sampler
    credit: CreditAssignment
    policy_loss: Any
    auxiliary: dict[str, Any]
    config: dict[str, Any]
    """The whole recipe, with every plug-in's defaults written out."""


def load_methods(recipe: Recipe) -> Methods:
    config = recipe.model_dump()

    def one(seam: str, built_in: Mapping[str, Callable[..., Any]]) -> Any:
        plugin = load_plugin(seam, config[seam], built_in)
        config[seam] = plugin.config
        return plugin.call

    def each(seam: str, built_in: Mapping[str, Callable[..., Any]]) -> dict[str, Any]:
        plugins = {label: load_plugin(f"{seam}.{label}", choice, built_in) for label, choice in config[seam].items()}
        config[seam] = {label: plugin.config for label, plugin in plugins.items()}
        return {label: plugin.call for label, plugin in plugins.items()}

    task_sampler, sampler = one("task_sampler", TASK_SAMPLERS), one("sampler", SAMPLERS)
    rewards, filters = list(each("rewards", {}).values()), list(each("filters", {}).values())
    credit = CreditAssignment(one("advantage", ADVANTAGES), rewards, filters)

    require_extra("train", "Training", "torch", "transformers", "peft")
    from agentgym.trainers.losses import AUXILIARY_LOSSES, POLICY_LOSSES

    policy_loss, auxiliary = one("policy_loss", POLICY_LOSSES), each("auxiliary", AUXILIARY_LOSSES)
    return Methods(task_sampler, sampler, credit, policy_loss, auxiliary, config)
