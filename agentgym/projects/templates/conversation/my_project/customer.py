"""The simulated user: what it is told, and a script that can play it in place of a model."""

import re
from typing import Any

from agentgym import Message, Task

GOODBYE = "Goodbye. ###STOP###"  # that mark ends the conversation
PATIENCE = 4  # the most messages that the script listens to


def instructions(task: Task) -> str:
    """What the customer is told, whether it is a model or the script. The agent never sees this."""
    return (
        "You are booking a table at a restaurant. Write only your own next message, in one sentence. "
        f"Give a detail only when you are asked for it. When the table is booked, reply: {GOODBYE}\n"
        f"name: {task['name']}\n"
        f"people: {task['people']}\n"
        f"day: {task['day']}"
    )


def scripted_customer(messages: list[Message], tools: list[dict[str, Any]]) -> str:
    """It is called as a model would be: its instructions come first, and the agent's words have the role "user"."""
    details = dict(re.findall(r"^(\w+): (.+)$", messages[0].content, re.MULTILINE))  # lines such as "name: Ada"
    heard = [message.content.lower() for message in messages if message.role == "user"]
    if len(heard) > PATIENCE:
        return GOODBYE

    latest = heard[-1]
    answers = []
    if "name" in latest:
        answers.append(f"My name is {details['name']}.")
    if "how many" in latest:
        answers.append(f"We are {details['people']} people.")
    if "what day" in latest or "which day" in latest:
        answers.append(f"It is for {details['day']}.")

    # Answering comes first, because a question may have the word "booked" in it too.
    if answers:
        return " ".join(answers)
    if "booked" in latest:
        return GOODBYE
    return "Sorry, what do you need to know?"
