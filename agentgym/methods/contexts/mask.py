from collections.abc import Sequence
from dataclasses import replace

from pydantic import PositiveInt

from agentgym.methods.contexts.fitting import latest_that_fit
from agentgym.seams import History, Message


def mask(history: History, *, turns: PositiveInt = 2, placeholder: str = "[hidden]") -> list[Message]:
    """The agent sees all its own replies, and only the latest observations.

    In an environment with tools only their results are hidden, so what a user said stays. If even this leaves no room
    for a reply, the oldest turns are dropped.

    Source: observation masking (arXiv 2508.21433).

    Provenance: the paper.

    Checked against: cases worked out from this description.

    Args:
        turns: The latest turns, whose observations stay.
        placeholder: What stands in place of an older observation.
    """
    hidden_role = "tool" if history.tools else "user"

    def masked(exchange: Sequence[Message]) -> list[Message]:
        return [
            replace(each, content=placeholder, images=()) if each.role == hidden_role else each for each in exchange
        ]

    older = map(masked, history.exchanges[:-turns])
    return latest_that_fit(history, history.opening, [*older, *history.exchanges[-turns:]])
