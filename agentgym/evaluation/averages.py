"""The averages that a suite takes over its environments."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from pydantic import Field

from agentgym.base.settings import Settings


class AverageSettings(Settings):
    of: Annotated[list[str], Field(min_length=1)]
    """The names of environments, or of averages that come earlier."""
    weights: Literal["equal", "tasks"] = "equal"


class Average(TypedDict):
    success_rate: float
    ci95: list[float]
    tasks: int
    settings: NotRequired[dict[str, Any]]
    """What it was taken over, so that it can be taken again."""


def take_averages(settings: Mapping[str, AverageSettings], results: Sequence[Mapping[str, Any]]) -> dict[str, Average]:
    """An average is left out if one of its parts was, or has no rate."""
    known = {
        result["name"]: Average(success_rate=rate, ci95=result["ci95"], tasks=result["tasks"])
        for result in results
        if (rate := result["success_rate"]) is not None
    }
    for name, average in settings.items():
        if all(part in known for part in average.of):
            known[name] = _weighted([known[part] for part in average.of], by_tasks=average.weights == "tasks")
            known[name]["settings"] = average.model_dump()
    return {name: known[name] for name in settings if name in known}


def _weighted(parts: Sequence[Average], *, by_tasks: bool) -> Average:
    """On each side of the interval, the parts' own margins add as those of independent estimates do (MOVER)."""
    tasks = sum(part["tasks"] for part in parts)
    weighted = [(part["tasks"] / tasks if by_tasks else 1 / len(parts), part) for part in parts]
    rate = math.fsum(weight * part["success_rate"] for weight, part in weighted)

    def margin(side: int) -> float:
        return math.hypot(*(weight * (part["ci95"][side] - part["success_rate"]) for weight, part in weighted))

    return Average(success_rate=rate, ci95=[max(rate - margin(0), 0.0), min(rate + margin(1), 1.0)], tasks=tasks)
