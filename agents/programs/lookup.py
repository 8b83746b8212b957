"""An agent with native tool calls that knows nothing of agentgym. `trainers/own_agent.toml` trains its model.

echo "Where does Bo live?" | AGENTGYM_FIELDS='{"records": {"Bo": "Bo lives in Rome."}}' python lookup.py
"""

import json
import os
import sys

from openai import OpenAI

RULES = "Look the person up. If they live with someone, look that person up too. Then answer with the city."
MAX_TURNS = 3


def tool(name, description, parameter):
    parameters = {"type": "object", "properties": {parameter: {"type": "string"}}, "required": [parameter]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def called(id, tool, **arguments):
    call = {"id": id, "type": "function", "function": {"name": tool, "arguments": json.dumps(arguments)}}
    return {"role": "assistant", "tool_calls": [call]}


TOOLS = [tool("lookup", "Read a person's record.", "name"), tool("answer", "Give the final answer.", "city")]
EXAMPLE = [
    {"role": "user", "content": "Where does Ada live?"},
    called("example01", "lookup", name="Ada"),
    {"role": "tool", "tool_call_id": "example01", "content": "Ada lives with Tom."},
    called("example02", "lookup", name="Tom"),
    {"role": "tool", "tool_call_id": "example02", "content": "Tom lives in Oslo."},
    called("example03", "answer", city="Oslo"),
]


def solve(question, base_url=None, api_key=None, *, records):
    """The records that were read, one a line, and then the answer."""
    messages = [{"role": "system", "content": RULES}, *EXAMPLE, {"role": "user", "content": question}]
    read = []
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(MAX_TURNS):
            reply = client.chat.completions.create(model="gpt-4o-mini", messages=messages, tools=TOOLS).choices[0]
            messages.append(reply.message)
            if not reply.message.tool_calls:
                return report(read, reply.message.content)
            for call in reply.message.tool_calls:
                try:
                    arguments = json.loads(call.function.arguments)
                    if call.function.name == "answer":
                        return report(read, arguments["city"])
                    name = str(arguments["name"]).strip()
                    result = records.get(name.capitalize(), f"No record of {name}.")
                    read += [result] if result in records.values() else []
                except (ValueError, KeyError):
                    result = "Error: call lookup(name) or answer(city)."
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return report(read, "unknown")


def report(read, city):
    return "\n".join([*read, " ".join(["Answer:", *str(city).split()])])


if __name__ == "__main__":
    print(solve(sys.stdin.read().strip(), **json.loads(os.environ["AGENTGYM_FIELDS"])))
