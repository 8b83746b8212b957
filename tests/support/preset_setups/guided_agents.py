"""Scripted helpers, since a random model can neither review an episode nor edit a card."""

import json
import re

FOUR = {"sampler.samples": 4}


def by_parity(messages, tools):
    """A judge of checklists whose answers depend on what the policy said."""
    request = messages[1].content
    count = len(re.findall(r"<question_\d+>", request))
    return "\n".join(f"{n + 1}: {'yes' if (sum(request.encode()) >> n) % 2 else 'no'}" for n in range(count))


def faults_the_first_turn(messages, tools):
    return '[{"turn": 1, "correction": "Say win."}]'


def adds_a_card(messages, tools):
    tasks = re.findall(r"<task_id>\n(.*)\n", messages[1].content)
    return json.dumps({"edits": [{"do": "add", "text": f"Say win, as {len(tasks)} groups show.", "tasks": tasks}]})


def throws_by_memory(messages, tools):
    return ("rock", "paper", "scissors")[sum(messages[0].content.encode()) % 3]


def hints(messages, tools):
    return "Say win."


def mends_the_second_turn(messages, tools):
    return '{"turn": 2, "text": "win"}'


SETUPS = {
    "cm2": lambda model, folder: FOUR | {"env": "Checklist-v0", "models.judge": by_parity, "tasks_per_step": 2},
    "hint-sd": lambda model, folder: (
        FOUR | {"rewards.wrong_turns.teacher": "judge", "models.judge": faults_the_first_turn}
    ),
    "pats": lambda model, folder: FOUR | {"models.judge": adds_a_card, "steps": 3},
    "memopilot": lambda model, folder: {
        "env": "MemoryWriter-v0",
        "env.games": 3,
        "models.player": throws_by_memory,
        "sampler.samples": 3,
        "tasks_per_step": 1,
    },
    "agent-rlvr": lambda model, folder: {"sampler.samples": 3, "sampler.retries": 1, "models.teacher": hints},
    "rorecomp": lambda model, folder: (
        FOUR | {"advantage.share": 0.5, "advantage.buffer": 5, "advantage.final_chance": 1}
    ),
    "aem": lambda model, folder: FOUR | {"advantage.min_range": 0},
    "int": lambda model, folder: {
        "stages.intervene.sampler": {"samples": 2, "continuations": 2, "model": "judge"},
        "stages.reinforce.sampler.samples": 4,
        "models.judge": mends_the_second_turn,
    },
}
