"""A shop, whose records the agent reads and changes with SQL."""

import contextlib
import sqlite3

import agentgym
from agentgym import Message, Task, ToolCall

from .database import contents, open_database, run_untrusted


class Shop(agentgym.ToolEnv):
    system_prompt = "You look after a shop's SQLite database. It has the table products(name, price, stock)."

    # A small model seldom calls a tool that it has not seen used.
    examples = (
        Message("user", "How many kites are in stock?"),
        Message(
            "assistant", tool_calls=[ToolCall("sql", {"query": "select stock from products where name = 'kites'"})]
        ),
        Message("tool", "58"),
        Message("assistant", "58"),
        Message("user", "Set the price of drums to 17."),
        Message(
            "assistant", tool_calls=[ToolCall("sql", {"query": "update products set price = 17 where name = 'drums'"})]
        ),
        Message("tool", "Rows changed: 1"),
        Message("assistant", "Done."),
    )

    db: sqlite3.Connection

    def setup(self, task: Task) -> None:
        self.close()  # one object may play several episodes
        self.db = open_database()  # a fork gets a copy of its own

    def close(self) -> None:
        if hasattr(self, "db"):
            self.db.close()

    @agentgym.tool
    def sql(self, query: str) -> str:
        """Run one SQL statement."""
        return run_untrusted(self.db, query)

    def grade(self, answer: str) -> bool:
        """The records must be as the task's own SQL would leave them, and a question must get the right answer."""
        with contextlib.closing(open_database()) as reference:
            before = contents(reference)
            reference.execute(self.task["sql"])
            expected = contents(reference)
        records_are_right = contents(self.db) == expected

        if "answer" in self.task:
            return records_are_right and agentgym.rewards.number(answer, self.task)
        if expected == before:
            raise ValueError('The task has no "answer", and its SQL changes no row, so doing nothing would win.')
        return records_are_right


def solution(task: Task) -> list[ToolCall | str]:
    """The actions of a perfect episode."""
    return [ToolCall("sql", {"query": task["sql"]}), str(task.get("answer", "Done."))]
