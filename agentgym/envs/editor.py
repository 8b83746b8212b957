"""A shell with tools that view and edit files."""

from agentgym.base.errors import AgentGymError
from agentgym.envs.sandbox_env import ShellEnv
from agentgym.gym.tools import tool


class EditorEnv(ShellEnv):
    """Offers `shell`, `view` and `edit`."""

    @tool
    async def view(self, path: str, start: int = 1, count: int = 100) -> str:
        """Show a file's lines with their numbers.

        Args:
            path: From the repository's root.
        """
        lines = (await self.sandbox.read(path)).decode(errors="replace").removesuffix("\n").split("\n")
        if not 1 <= start <= len(lines) or count < 1:
            raise AgentGymError(f"{path} has lines 1 to {len(lines)}, and count must be at least 1")
        end = start - 1 + count
        shown = [f"{number}\t{line}" for number, line in enumerate(lines[start - 1 : end], start)]
        if end < len(lines):
            shown.append(f"({len(lines) - end} more lines)")
        return "\n".join(shown)

    @tool
    async def edit(self, path: str, old: str, new: str) -> str:
        """Replace text that occurs exactly once in a file. With an empty `old`, make a new file."""
        if not old:
            if (await self.sandbox.execute(["test", "-s", path])).ok:
                raise AgentGymError(f"{path} exists. Give the text to replace as old")
            await self.sandbox.write(path, new)
            return f"Made {path}."
        content = await self.sandbox.read(path)
        before = old.encode(errors="replace")
        after = new.encode(errors="replace")
        if before not in content and b"\r\n" in content:
            before = before.replace(b"\n", b"\r\n")
            after = after.replace(b"\n", b"\r\n")
        count = content.count(before)
        if count != 1:
            raise AgentGymError(f"old occurs {count} times in {path}, and must occur once. View the file and try again")
        await self.sandbox.write(path, content.replace(before, after))
        return f"Edited {path}."
