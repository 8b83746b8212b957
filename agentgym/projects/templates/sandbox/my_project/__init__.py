"""Importing this package registers its environment."""

from pathlib import Path

import agentgym

from .env import Files, solution

agentgym.register(
    "MyProject-v0",  # raise the version when the rules, the prompt or the reward change
    Files,
    data=Path(__file__).with_name("tasks.jsonl"),
    heldout=0.25,
    oracle=solution,
    max_turns=4,
    time_limit=5,  # seconds for each command
    needs=["sandbox"],
)
