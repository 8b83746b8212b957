"""An MCP server's tools as an environment. Run as a program, this file is also that server."""

import sys

import agentgym
from agentgym import Task, ToolCall

NUMBERS = {"helium": 2, "carbon": 6, "neon": 10, "sulfur": 16, "iron": 26, "silver": 47, "gold": 79, "lead": 82}


def atomic_number(element: str) -> str:
    """Look up an element's atomic number."""
    return str(NUMBERS.get(element.lower(), "unknown"))


def oracle(task: Task) -> list[ToolCall | str]:
    return [ToolCall("atomic_number", {"element": task.id}), str(task["answer"])]


if __name__ == "__main__":
    from mcp.server import MCPServer

    server = MCPServer("elements", instructions="Look the element up, then reply with only its number.")
    server.add_tool(atomic_number)
    server.run()
else:
    tasks = [{"id": name, "prompt": f"What is the number of {name}?", "answer": n} for name, n in NUMBERS.items()]
    command = [sys.executable, __file__]
    agentgym.register("Elements-v0", agentgym.McpEnv, server=command, data=tasks, oracle=oracle, stateless=True)
