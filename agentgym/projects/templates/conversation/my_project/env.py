"""A restaurant, at which the agent takes a booking. Text with no call goes to the customer."""

import agentgym
from agentgym import Message, Task, ToolCall

QUESTION = "What is your name, and how many people are coming?"
CONFIRMATION = "Your table is booked."


class Restaurant(agentgym.ToolEnv):
    system_prompt = "You take bookings at a restaurant. Ask for what you need, book a table, and say that it is booked."

    # A small model seldom calls a tool that it has not seen used.
    examples = (
        Message("user", "I would like a table on Monday."),
        Message("assistant", QUESTION),
        Message("user", "My name is Yara. We are 3 people."),
        Message("assistant", tool_calls=[ToolCall("book", {"name": "Yara", "people": 3, "day": "Monday"})]),
        Message("tool", "Booked."),
        Message("assistant", CONFIRMATION),
    )

    def setup(self, task: Task) -> None:
        # A fork copies this, and also what the customer has heard so far.
        self.bookings: list[tuple[str, int, str]] = []

    @agentgym.tool
    def book(self, name: str, people: int, day: str) -> str:
        """Book a table on a day of the week."""
        self.bookings.append((name.lower(), people, day.lower()))
        return "Booked."

    def grade(self, answer: str) -> bool:
        """This is called when the customer leaves. A second booking fails, or else guessing would pay."""
        wanted = (self.task["name"].lower(), self.task["people"], self.task["day"].lower())
        return self.bookings == [wanted]


def solution(task: Task) -> list[ToolCall | str]:
    """The actions of a perfect episode."""
    return [
        QUESTION,
        ToolCall("book", {"name": task["name"], "people": task["people"], "day": task["day"]}),
        CONFIRMATION,
    ]
