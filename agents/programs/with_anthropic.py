"""The agent of `lookup.py`, written with the `anthropic` client, which speaks the Messages API.

It needs `pip install anthropic`, and is run in the same way as `lookup.py`.
"""

import json
import os
import sys

from anthropic import Anthropic

RULES = "Look the person up. If they live with someone, look that person up too. Then answer with the city."
MAX_TURNS = 3


def tool(name, description, parameter):
    schema = {"type": "object", "properties": {parameter: {"type": "string"}}, "required": [parameter]}
    return {"name": name, "description": description, "input_schema": schema}


def called(id, tool, result, **arguments):
    return [
        {"role": "assistant", "content": [{"type": "tool_use", "id": id, "name": tool, "input": arguments}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": result}]},
    ]


TOOLS = [tool("lookup", "Read a person's record.", "name"), tool("answer", "Give the final answer.", "city")]
EXAMPLE = [
    {"role": "user", "content": "Where does Ada live?"},
    *called("example01", "lookup", "Ada lives with Tom.", name="Ada"),
    *called("example02", "lookup", "Tom lives in Oslo.", name="Tom"),
    *called("example03", "answer", "Noted.", city="Oslo"),
]


def solve(question, base_url=None, api_key=None, *, records):
    """The records that were read, one a line, and then the answer."""
    messages = [*EXAMPLE, {"role": "user", "content": question}]
    read = []
    with Anthropic(base_url=base_url, api_key=api_key, open_telemetry=False) as client:
        for _ in range(MAX_TURNS):
            reply = client.messages.create(
                model="claude-haiku-4-5", max_tokens=256, system=RULES, messages=messages, tools=TOOLS
            )
            calls = [block for block in reply.content if block.type == "tool_use"]
            if not calls:
                return report(read, reply.content[0].text)
            results = []
            for call in calls:
                if call.name == "answer" and "city" in call.input:
                    return report(read, call.input["city"])
                results.append({"type": "tool_result", "tool_use_id": call.id, **look_up(call, records, read)})
            messages.append({"role": "assistant", "content": reply.content})
            messages.append({"role": "user", "content": results})
    return report(read, "unknown")


def look_up(call, records, read):
    if call.name != "lookup" or "name" not in call.input:
        return {"content": "Call lookup(name) or answer(city).", "is_error": True}
    name = str(call.input["name"]).strip()
    record = records.get(name.capitalize())
    if record is None:
        return {"content": f"No record of {name}."}
    read.append(record)
    return {"content": record}


def report(read, city):
    return "\n".join([*read, " ".join(["Answer:", *str(city).split()])])


if __name__ == "__main__":
    print(solve(sys.stdin.read().strip(), **json.loads(os.environ["AGENTGYM_FIELDS"])))
