"""A folder in a sandbox, in which the agent edits a file with shell commands."""

import agentgym
from agentgym import Message, Task, ToolCall


class Files(agentgym.SandboxEnv):
    system_prompt = "Use the shell to do what you are asked, and then say that it is done."

    # A small model seldom calls a tool that it has not seen used.
    examples = (
        Message("user", "Remove the lines that mention figs from list.txt."),
        Message("assistant", tool_calls=[ToolCall("shell", {"command": "sed -i '/figs/d' list.txt"})]),
        Message("tool", "Exit code 0."),
        Message("assistant", "Done."),
    )

    async def setup(self, task: Task) -> None:
        # Each episode has a sandbox of its own, which is forked and closed with it.
        await self.sandbox.write(task["file"], "".join(f"{line}\n" for line in task["lines"]))

    @agentgym.tool
    async def shell(self, command: str) -> str:
        """Run a bash command."""
        result = await self.sandbox.run(command)
        # The notes tell the agent if a limit stopped the command.
        return "\n".join([*result.output.splitlines(), *result.notes, f"Exit code {result.exit_code}."])

    async def grade(self, answer: str) -> bool:
        """The right text is worked out here, outside the sandbox, where the agent can neither read nor change it."""
        expected = [line for line in self.task["lines"] if self.task["word"] not in line]
        result = await self.sandbox.execute(["cat", self.task["file"]])  # unlike run(), it ignores the shell's state
        return result.ok and result.output.splitlines() == expected


def solution(task: Task) -> list[ToolCall | str]:
    """The actions of a perfect episode."""
    return [ToolCall("shell", {"command": f"sed -i '/{task['word']}/d' {task['file']}"}), "Done."]
