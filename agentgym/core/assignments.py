"""A task that is to be played in a special way."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from agentgym.core.tasks import Task


@dataclass(frozen=True)
class Assignment:
    """What a task sampler may return in place of a task. It is played in the trainer's process, and never ahead."""

    task: Task
    """One of the environment's tasks, or a new one with an id of its own."""
    guidance: str = ""
    """Text that is added to the first observation, and is trained on with it. The episodes count as `guided`."""
    env: str | Callable[..., Any] | None = None
    """The id of the environment that plays it, or a function that makes one. By default it is the recipe's."""
    env_options: Mapping[str, Any] = field(default_factory=dict)
    """Keywords for `env`. It is given no `data`, and has this one task."""
