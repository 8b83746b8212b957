"""An agent that streams plain text, and replaces its history with notes whenever that grows long.

It solves the same task as `lookup.py`, and is run in the same way.
"""

import json
import os
import re
import sys

from openai import OpenAI

RULES = (
    "Reply LOOKUP and a name to read that person's record. If they live with someone, look that person up too. "
    "Then reply ANSWER and the city."
)
MAX_TURNS = 8
MAX_MESSAGES = 4


def ask(client, messages):
    stream = client.chat.completions.create(model="gpt-4o-mini", messages=messages, stop="\n", stream=True)
    return "".join(chunk.choices[0].delta.content or "" for chunk in stream).strip()


def solve(question, base_url=None, api_key=None, *, records):
    """The records that were read, one a line, and then the answer."""
    messages = [{"role": "system", "content": RULES}, {"role": "user", "content": question}]
    notes = []
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(MAX_TURNS):
            if len(messages) > MAX_MESSAGES:
                messages[1:] = [{"role": "user", "content": " ".join([question, "So far:", *notes])}]
            reply = ask(client, messages)
            if answer := re.search(r"ANSWER (.+)", reply):
                return "\n".join([*notes, f"Answer: {answer[1]}"])
            name = re.search(r"LOOKUP (\w+)", reply)
            record = records.get(name[1]) if name else None
            notes += [record] if record else []
            messages.append({"role": "assistant", "content": reply})
            messages.append({"role": "user", "content": record or "There is no such record."})
    return "\n".join([*notes, "Answer: unknown"])


if __name__ == "__main__":
    print(solve(sys.stdin.read().strip(), **json.loads(os.environ["AGENTGYM_FIELDS"])))
