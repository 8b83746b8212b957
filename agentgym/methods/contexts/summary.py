import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import PositiveInt

from agentgym.methods.contexts.fitting import latest_that_fit
from agentgym.seams import History, InfrastructureError, Message, ModelOption, Share, quoted_messages

_REQUEST = (
    "The assistant above is in the middle of a task, and will go on without this conversation. Write its notes: what "
    "it has done, the facts that it has found, and what is left to do."
)
_HEADING = "Notes on the work so far:"


@dataclass(frozen=True)
class Summary:
    """When the context fills up, notes take the place of the older turns.

    The notes are written from the task, the earlier notes and the turns that they replace. If the policy writes them,
    that is a turn of the episode, and is trained on with the others. If the policy cannot read all those turns at once,
    the oldest are left out.

    The notes are asked for in a conversation of their own, so that any chat template can hold it.

    Source: the idea of SUPO (arXiv 2510.06727).

    Provenance: the abstract, with constants of ours.

    Checked against: cases worked out from this description.

    Args:
        model: The model that writes the notes. By default it is the policy.
        at: The share of the context limit above which they are written.
        turns: The latest turns, which stay as they are.
        max_tokens: The most tokens in the notes. By default it is `rollout.max_turn_tokens`.
    """

    model: ModelOption = None
    at: Share = 0.7
    turns: PositiveInt = 1
    max_tokens: PositiveInt | None = None

    async def __call__(self, history: History) -> list[Message] | None:
        older = history.exchanges[: -self.turns]
        if not older or history.length(history.messages) <= self.at * history.limit:
            return None
        opening = history.opening
        if (notes := await self._notes(history, older)) is not None:
            opening = (*history.prompt, Message("user", f"{_HEADING}\n{notes}"))
        return latest_that_fit(history, opening, history.exchanges[-self.turns :])

    async def _notes(self, history: History, older: Sequence[Sequence[Message]]) -> str | None:
        """None if the policy has no room to write any. The earlier notes then stay."""
        task_and_notes = history.opening[len(history.prompt) - 1 :]
        max_tokens = self.max_tokens or history.reply_tokens

        def request(first: int) -> str:
            conversation = quoted_messages("conversation", [*task_and_notes, *itertools.chain(*older[first:])])
            return f"{conversation}\n\n{_REQUEST}"

        if self.model is not None:
            reply = await self.model.chat(request(0), max_tokens=max_tokens)
            if not reply.content.strip():
                raise InfrastructureError(
                    "The model that writes the notes gave none. Raise rollout.context.max_tokens."
                )
            return str(reply.content)
        for first in range(len(older)):
            if (notes := await history.write(request(first), max_tokens)) is not None:
                return notes
        return None
