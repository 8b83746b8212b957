"""What the advantages share that take another's result and refine it token by token."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from agentgym.seams import Nested, Plugin, Tree

_log = logging.getLogger("agentgym")


def warn_if_refined(base: Plugin[Any]) -> None:
    if base.needs.refine or base.needs.refine_step or base.needs.updates:
        _log.warning("advantage.base: the second stage of %s is not run inside another advantage.", base.name)


@dataclass(frozen=True)
class SecondStage:
    base: Nested = "grpo"

    def __post_init__(self) -> None:
        warn_if_refined(self.base)

    def __call__(self, trees: Sequence[Tree]) -> Any:
        return self.base.call(trees)
