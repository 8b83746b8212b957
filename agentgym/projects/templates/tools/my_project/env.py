"""A bank, in which the agent moves money between accounts."""

import agentgym
from agentgym import Message, Task, ToolCall


class Bank(agentgym.ToolEnv):
    system_prompt = "You are a bank clerk. Do what the customer asks, and then say that it is done."

    # A small model seldom calls a tool that it has not seen used.
    examples = (
        Message("user", "Move all of Yara's money to Zack."),
        Message("assistant", tool_calls=[ToolCall("balance", {"account": "Yara"})]),
        Message("tool", "35"),
        Message("assistant", tool_calls=[ToolCall("transfer", {"source": "Yara", "target": "Zack", "amount": 35})]),
        Message("tool", "Yara now has 0."),
        Message("assistant", "Done."),
    )

    def setup(self, task: Task) -> None:
        # Keep an episode's state in attributes, which a fork copies. All episodes share the task, so never change it.
        self.balances: dict[str, int] = dict(task["balances"])

    # The agent is told about a tool from its signature and its docstring.
    @agentgym.tool
    def balance(self, account: str) -> int:
        """Look up how much money is in an account."""
        self._require(account)
        return self.balances[account]

    @agentgym.tool
    def transfer(self, source: str, target: str, amount: int) -> str:
        """Move money from one account to another."""
        self._require(source)
        self._require(target)
        if not 0 < amount <= self.balances[source]:
            raise ValueError(f"The amount must be above 0, and no more than {source} has.")
        self.balances[source] -= amount
        self.balances[target] += amount
        return f"{source} now has {self.balances[source]}."

    def _require(self, account: str) -> None:
        # The agent reads the error that a tool raises, and may try again.
        if account not in self.balances:
            raise ValueError(f"There is no account {account}. The accounts are {', '.join(self.balances)}.")

    def grade(self, answer: str) -> bool:
        """Grade what the agent did, and not what it says. Every account counts, so that harm to a third one fails."""
        source = self.task["source"]
        expected = dict(self.task["balances"])
        expected[self.task["target"]] += expected[source]
        expected[source] = 0
        return self.balances == expected


def solution(task: Task) -> list[ToolCall | str]:
    """The actions of a perfect episode."""
    source = task["source"]
    return [
        ToolCall("balance", {"account": source}),
        ToolCall("transfer", {"source": source, "target": task["target"], "amount": task["balances"][source]}),
        "Done.",
    ]
