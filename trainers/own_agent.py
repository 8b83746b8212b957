"""Gives the look-up task to a program that uses the `openai` client. `own_agent.toml` trains its model."""

from pathlib import Path

import agentgym

PROGRAM = Path(__file__).resolve().parent.parent / "agents" / "programs" / "lookup.py"


def correct(output, task):
    return output.rpartition("Answer:")[2].strip(" .").casefold() == task["answer"].casefold()


def found(output, task):
    """A share of 0.4 for each record on the way to the answer."""
    records = task["records"].values()
    return 0.4 * sum(record in output.splitlines() for record in records) / len(records)


agentgym.register(
    "OwnLookup-v0",
    agentgym.ProgramEnv,
    program=f"{PROGRAM}:solve",  # or, as a process for each episode: ["python", PROGRAM]
    data=agentgym.make("Lookup-v0").tasks,
    fields=["records"],
    reward={"outcome": correct, "found": found},
    success=correct,
    replayable=True,
)
