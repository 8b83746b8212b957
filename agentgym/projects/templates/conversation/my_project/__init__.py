"""Importing this package registers its environment."""

from pathlib import Path

import agentgym

from .customer import instructions, scripted_customer
from .env import Restaurant, solution

agentgym.register(
    "MyProject-v0",  # raise the version when the rules, the prompt or the reward change
    Restaurant,
    data=Path(__file__).with_name("tasks.jsonl"),
    heldout=0.25,
    oracle=solution,
    max_turns=8,
    user=scripted_customer,  # or any model: see README.md
    user_prompt=instructions,
)
