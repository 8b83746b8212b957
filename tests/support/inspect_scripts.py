"""The scripted models for `inspect_tasks.py`. Each reads `[role, text]` pairs, so both runners can use it."""

import json

COMPARED = [
    "with_tools",
    "reacting",
    "basic",
    "choosing",
    "banking",
    "limited",
    "many_scores",
    "graded",
    "critical",
    "in_a_shell",
]


def play(said):
    """Make the next of the prompt's moves, which is text or a tool's name and arguments. ANSWER repeats a result."""
    prompt = next(text for role, text in said if role == "user")
    if "Which is red?" in prompt:
        return "ANSWER: B"
    moves = prompt.split(" | ")
    turn = sum(role == "assistant" for role, _ in said)
    move = moves[min(turn, len(moves) - 1)]
    if move == "ANSWER":
        return said[-1][1]
    name, _, arguments = move.partition(" ")
    return (name, json.loads(arguments)) if arguments.startswith("{") else move


def grade(said):
    [(_, question)] = said
    if "\n5\n[END SUBMISSION" in question:
        return "GRADE: C"
    return "GRADE: P" if "\n9\n[END SUBMISSION" in question else "GRADE: I"
