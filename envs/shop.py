"""Stateful tools: fill a basket to match an order. Every fork gets a basket of its own."""

from collections import Counter
from typing import Annotated, Literal

from pydantic import Field

import agentgym
from agentgym import Task, ToolCall

Fruit = Literal["apple", "pear", "plum"]


class Shop(agentgym.ToolEnv):
    system_prompt = "Put the order in the basket, then check out."

    def setup(self, task: Task) -> str:
        self.basket: Counter[str] = Counter()
        self.order = {fruit: int(self.np_random.integers(1, 6)) for fruit in ("apple", "pear")}
        return f"I would like {self.order['apple']} apples and {self.order['pear']} pears."

    @agentgym.tool
    def add(self, fruit: Fruit, count: Annotated[int, Field(ge=1, le=9)]) -> dict[str, int]:
        """Put fruit in the basket, and show the basket."""
        self.basket[fruit] += count
        if self.basket[fruit] == self.order.get(fruit):
            self.add_reward("filled", 0.1)
        return dict(self.basket)

    @agentgym.tool
    def checkout(self) -> None:
        """Pay for the basket."""
        self.finish()

    def grade(self, answer: str) -> bool:
        return self.basket == Counter(self.order)

    def oracle(self) -> ToolCall:
        for fruit, count in (Counter(self.order) - self.basket).items():
            return ToolCall("add", {"fruit": fruit, "count": count})
        return ToolCall("checkout")


agentgym.register("Shop-v0", Shop, max_turns=5)
