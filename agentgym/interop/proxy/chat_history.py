"""Finds where a program's request belongs among the replies that it has had."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from agentgym.core.messages import ChatRequest, Message, Schema, ToolCall, observation_text
from agentgym.gym.env import Info
from agentgym.interop.proxy.protocol import function_as_read_back

Reply = TypeVar("Reply", bound=Message)


@dataclass(frozen=True)
class _Exchange:
    conversation: list[object]
    tools: tuple[Schema, ...]
    echoes: list[object]
    """The forms in which the reply may come back."""
    call_ids: list[str]
    """As the agent named the calls."""

    def is_continued_by(self, conversation: list[object]) -> bool:
        """Whether a conversation repeats this exchange's request and its reply."""
        count = len(self.conversation)
        if len(conversation) <= count:
            return False
        return conversation[count] in self.echoes and conversation[:count] == self.conversation


class History:
    def __init__(self) -> None:
        self._exchanges: list[_Exchange] = []
        self._calls = 0

    def __len__(self) -> int:
        return len(self._exchanges)

    def add(
        self, request: ChatRequest, reply: Reply, as_read_back: Callable[[ToolCall], ToolCall] = function_as_read_back
    ) -> Reply:
        """Record a turn. Returns the reply with call ids that no other turn has, since programs rely on that.

        `as_read_back` gives a call as it will be when the client repeats it.
        """
        # Nine letters and digits, which is what the strictest chat templates take.
        calls = [replace(call, id=f"call{self._calls + n:05d}") for n, call in enumerate(reply.tool_calls)]
        self._calls += len(calls)
        sent = replace(reply, tool_calls=tuple(map(as_read_back, calls)))
        echoes = [_key(replace(sent, content=reply.content + stop)) for stop in ("", *request.stop)]
        ids = [call.id for call in reply.tool_calls]
        self._exchanges.append(_Exchange(list(map(_key, request.messages)), request.tools, echoes, ids))
        return replace(reply, tool_calls=tuple(calls))

    def place(self, request: ChatRequest) -> ChatRequest:
        """The request as a sequel to the last reply that it repeats with all that came before, if there is one."""
        conversation = list(map(_key, request.messages))
        sequels = [
            (len(exchange.conversation), turn)
            for turn, exchange in enumerate(self._exchanges)
            if exchange.is_continued_by(conversation) and request.tools == exchange.tools
        ]
        if not sequels:
            return request
        count, turn = max(sequels)
        echoed = (call.id for call in request.messages[count].tool_calls)
        own_ids: dict[str | None, str] = dict(zip(echoed, self._exchanges[turn].call_ids, strict=True))
        added = tuple(
            replace(message, call_id=own_ids.get(message.call_id, message.call_id))
            for message in request.messages[count + 1 :]
        )
        return replace(request, messages=added, after=turn)

    def observe(self, request: ChatRequest) -> tuple[str, Info]:
        """The request in its place, as the observation and the info that an environment returns."""
        request = self.place(request)
        info: Info = {"request": request}
        if images := [image for message in request.messages for image in message.images]:
            info["images"] = images
        return observation_text(request.messages), info


def _key(message: Message) -> object:
    """What must be the same for two messages to count as one. Clients respace replies, and rename calls."""
    if message.role != "assistant":
        return message.role, message.parts
    return message.content.split(), [(call.name, call.error or call.arguments) for call in message.tool_calls]
