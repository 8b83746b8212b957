"""What a task of `Checklist-v0` holds, and the built-in tasks."""

import functools
import random
import re
from typing import Any, Self

import pydantic
from pydantic import NonNegativeFloat

from agentgym.base.errors import ConfigError
from agentgym.core.messages import Message, Schema, ToolCall
from agentgym.core.tasks import Task, Tasks, load_tasks
from agentgym.gym.tools.functions import tool_schema


class _Record(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)


class Call(_Record):
    name: str
    arguments: dict[str, Any] = {}
    result: Any = ""

    def matches(self, call: ToolCall) -> bool:
        return (call.name, call.arguments) == (self.name, self.arguments)


class Item(_Record):
    id: str
    question: str
    weight: NonNegativeFloat | None = None
    depends_on: list[str] = []
    required: bool = False
    call: Call | None = None
    says: str | None = None

    def is_met_by(self, action: Message) -> bool:
        """The verdict where there is no judge."""
        if self.call:
            return any(map(self.call.matches, action.tool_calls))
        return bool(re.search(rf"(?<!\w){re.escape(self.says or '')}(?!\w)", action.content, re.IGNORECASE))


class Request(_Record):
    """One message of the user's, with its checklist and what a reference agent did about it."""

    user: str = ""
    checklist: list[Item] = pydantic.Field(min_length=1)
    calls: list[Call] = []
    reply: str | None = None

    @pydantic.model_validator(mode="after")
    def _check_ids(self) -> Self:
        ids = {item.id for item in self.checklist}
        if len(ids) < len(self.checklist):
            raise ValueError("two items have the same id")
        for item in self.checklist:
            if not set(item.depends_on) <= ids - {item.id}:
                raise ValueError(f'"{item.id}" may depend only on other items of its checklist')
        return self

    def weight_of(self, item: Item) -> float:
        return 1 / len(self.checklist) if item.weight is None else item.weight


class Dialogue(pydantic.BaseModel, frozen=True):
    tools: list[dict[str, Any]] = []
    requests: list[Request] = pydantic.Field(min_length=1)

    @pydantic.model_validator(mode="after")
    def _check_parts(self) -> Self:
        if self.requests[0].user or not all(request.user for request in self.requests[1:]):
            raise ValueError('the first message is the task\'s prompt, and each later request needs a "user"')
        if not all(isinstance(tool.get("function"), dict) and "name" in tool["function"] for tool in self.tools):
            raise ValueError('each tool must look like {"type": "function", "function": {"name": ...}}')
        return self

    def __deepcopy__(self, memo: object = None) -> Self:
        return self


@functools.lru_cache(4096)
def dialogue_of(task: Task) -> Dialogue:
    try:
        return Dialogue.model_validate(dict(task))
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "its fields"
        raise ConfigError(f"Task {task.id}, {place}: {problem['msg']}. See Checklist-v0 in the catalogue.") from None


@functools.cache
def shop_tasks() -> Tasks:
    """A customer asks where an order is, and then has it cancelled."""
    rng = random.Random(0)
    tools = [_order_tool("track", "Find where an order is."), _order_tool("cancel", "Cancel an order.")]
    rows = []
    for order in rng.sample(range(1000, 10_000), 100):
        depot = f"D{rng.randrange(100, 1000)}"
        refund = f"R{rng.randrange(100, 1000)}"
        where = _request(Call(name="track", arguments={"order": order}, result=f"It is at depot {depot}."), depot)
        cancel = _request(Call(name="cancel", arguments={"order": order}, result=f"The refund is {refund}."), refund)
        requests = [where, cancel | {"user": "Cancel it, and give me the number of the refund."}]
        rows.append({"prompt": f"Where is my order {order}?", "tools": tools, "requests": requests})
    return load_tasks(rows)


def _order_tool(name: str, description: str) -> Schema:
    parameters = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}
    return tool_schema(name, description, parameters)


def _request(call: Call, fact: str) -> dict[str, Any]:
    question = f"Did the agent call {call.name} for order {call.arguments['order']}?"
    called = {"id": "called", "question": question, "required": True, "call": call.model_dump(exclude={"result"})}
    told = {"id": "told", "question": f"Did the agent tell the user {fact}?", "depends_on": ["called"], "says": fact}
    return {"checklist": [called, told], "calls": [call.model_dump()], "reply": call.result}
