"""The agent of `lookup.py`, written with OpenAI's Agents SDK, which speaks the Responses API.

It needs `pip install openai-agents`, and is run in the same way as `lookup.py`.
"""

import asyncio
import json
import os
import sys

from openai import AsyncOpenAI

from agents import (
    Agent,
    MaxTurnsExceeded,
    ModelBehaviorError,
    OpenAIProvider,
    RunConfig,
    Runner,
    StopAtTools,
    function_tool,
    set_tracing_disabled,
)

set_tracing_disabled(True)  # or the SDK sends every run to OpenAI

RULES = "Look the person up. If they live with someone, look that person up too. Then answer with the city."
MAX_TURNS = 3


def called(id, tool, result, **arguments):
    return [
        {"type": "function_call", "call_id": id, "name": tool, "arguments": json.dumps(arguments)},
        {"type": "function_call_output", "call_id": id, "output": result},
    ]


EXAMPLE = [
    {"role": "user", "content": "Where does Ada live?"},
    *called("example01", "lookup", "Ada lives with Tom.", name="Ada"),
    *called("example02", "lookup", "Tom lives in Oslo.", name="Tom"),
    *called("example03", "answer", "Noted.", city="Oslo"),
]


async def solve(question, base_url=None, api_key=None, *, records):
    """The records that were read, one a line, and then the answer."""
    read = []

    @function_tool
    def lookup(name: str) -> str:
        """Read a person's record."""
        record = records.get(name.strip().capitalize())
        if record is None:
            return f"No record of {name}."
        read.append(record)
        return record

    @function_tool
    def answer(city: str) -> str:
        """Give the final answer."""
        return city

    agent = Agent(
        name="Finder",
        instructions=RULES,
        tools=[lookup, answer],
        tool_use_behavior=StopAtTools(stop_at_tool_names=["answer"]),
    )
    items = [*EXAMPLE, {"role": "user", "content": question}]
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        config = RunConfig(model_provider=OpenAIProvider(openai_client=client))
        try:
            result = await Runner.run(agent, items, max_turns=MAX_TURNS, run_config=config)
            city = result.final_output
        except (MaxTurnsExceeded, ModelBehaviorError):  # the second is an unknown tool, or a reply that was cut short
            city = "unknown"
    return "\n".join([*read, " ".join(["Answer:", *city.split()])])


if __name__ == "__main__":
    print(asyncio.run(solve(sys.stdin.read().strip(), **json.loads(os.environ["AGENTGYM_FIELDS"]))))
