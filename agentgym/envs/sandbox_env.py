"""A tool environment whose state is a sandbox."""

import base64
import contextlib
import gzip
from collections.abc import AsyncIterator
from typing import Any, Self

from agentgym.base.concurrency import Raised, gather
from agentgym.base.errors import ConfigError, DamagedError, InfrastructureError
from agentgym.core.messages import Message, ToolCall
from agentgym.core.tasks import Task
from agentgym.gym.env import Info, Start
from agentgym.gym.tool_env import ToolEnv
from agentgym.gym.tools import Tool, tool
from agentgym.sandboxes.backends import choose_backend, make_sandbox
from agentgym.sandboxes.sandbox import Sandbox
from agentgym.sandboxes.spec import Result, SandboxEnded, Spec

MAX_COMMAND_BYTES = 100_000  # Linux allows 128 KiB for one argument


class SandboxEnv(ToolEnv):
    """A `ToolEnv` that gives each episode `self.sandbox`, which is forked and closed with the episode.

    Write tools as async methods that use the sandbox. An agent that destroys its sandbox, even during grading, ends
    the episode with an outcome of 0.

    An option that is left as None takes its value from `sandbox_options`, or else has the default that `Spec` gives.

    Args:
        sandbox: The back end: "auto", "bubblewrap", "docker" or "unsafe-subprocess".
        image: A Docker image to run in.
        python: The interpreter that the sandbox uses.
        network: Whether the sandbox can reach the network, which requires Docker.
        time_limit: Seconds for each call in the sandbox.
        memory_mb: The most memory for all processes together, in MB.
        processes: The most processes and threads at once.
        output_mb: The most that one call may print, in MB.
        disk_mb: The most disk space that may be used, in MB.
        **options: The options of `ToolEnv`. `tool_timeout` and `isolation` are refused, since the sandbox has its own
            limits, and `reward_timeout` defaults to no limit.
    """

    shared = ("_open",)

    def __init__(
        self,
        *,
        sandbox: str = "auto",
        image: str | None = None,
        python: str | None = None,
        network: bool | None = None,
        time_limit: float | None = None,
        memory_mb: int | None = None,
        processes: int | None = None,
        output_mb: int | None = None,
        disk_mb: int | None = None,
        **options: Any,
    ) -> None:
        # A sandbox has its own limits, and a second clock could only blame the wrong side.
        for name in ("tool_timeout", "isolation"):
            if name in options:
                raise ConfigError(f"{name} does not apply to a sandbox. Set time_limit, or choose the sandbox.")
        options.setdefault("reward_timeout", None)
        super().__init__(tool_timeout=None, **options)
        given: dict[str, Any] = {
            "image": image,
            "python": python,
            "network": network,
            "time_limit": time_limit,
            "memory_mb": memory_mb,
            "processes": processes,
            "output_mb": output_mb,
            "disk_mb": disk_mb,
        }
        self._backend = sandbox
        self._given = {name: value for name, value in given.items() if value is not None}
        # Both are called only to refuse bad options now, before the first episode.
        Spec(**self._given)
        choose_backend(sandbox, needs_docker=bool(image or network))
        self._open: dict[object, Sandbox] = {}
        self._destroyed = False

    def sandbox_options(self, task: Task) -> dict[str, Any]:
        """Override this to give a task's keywords for `agentgym.make_sandbox`, such as `source`.

        The options that the environment was made with take precedence.
        """
        return {}

    @property
    def sandbox(self) -> Sandbox:
        """The episode's sandbox, which is made when it is first used."""
        if "episode" not in self._open:
            self._open["episode"] = self._new_sandbox()
        return self._open["episode"]

    @contextlib.asynccontextmanager
    async def fresh_sandbox(self) -> AsyncIterator[Sandbox]:
        """Give a new sandbox with the episode's options, for grading where the agent has never been.

        Use it in `async with`. It does not have what `setup` wrote to `self.sandbox`.
        """
        key = object()
        async with self._open.setdefault(key, self._new_sandbox()) as sandbox:
            yield sandbox
        self._open.pop(key, None)

    def _new_sandbox(self) -> Sandbox:
        return make_sandbox(self._backend, **self.sandbox_options(self.task) | self._given)

    async def areset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        """Close the last episode's sandboxes, and start an episode."""
        await self._close_sandboxes()
        self._destroyed = False
        return await super().areset(seed=seed, options=options)

    async def afork(self) -> Self:
        """Make an independent copy of the episode, with a fork of its sandbox."""
        twin = self._copy()
        twin._open = {}
        if "episode" in self._open:
            try:
                twin._open["episode"] = await self.sandbox.fork()
            except SandboxEnded as error:
                raise DamagedError(f"This episode cannot be forked. {error}") from error
        return twin

    async def aclose(self) -> None:
        """Close every sandbox that the episode has open."""
        await self._close_sandboxes()

    async def _close_sandboxes(self) -> None:
        sandboxes, self._open = self._open, {}
        await gather([sandbox.close() for sandbox in sandboxes.values()])

    async def _invoke(self, tool: Tool, args: list[Any], kwargs: dict[str, Any]) -> str | Message:
        try:
            return await super()._invoke(tool, args, kwargs)
        except Raised as raised:
            if isinstance(raised.error, ConfigError):
                raise raised.error from raised.error.__cause__  # a missing image, say, is not for the agent to read
            if isinstance(raised.error, SandboxEnded):
                self._destroyed = True
                self.finish()
            raise

    async def _outcome(self, answer: str) -> Info:
        try:
            if not self._destroyed:
                return await super()._outcome(answer)
        except InfrastructureError as error:
            cause = error.__cause__
            if isinstance(cause, ConfigError | InfrastructureError):
                raise cause from cause.__cause__
            if not isinstance(cause, SandboxEnded):
                raise
        return {"outcome_rewards": {"outcome": 0.0}, "success": False}


class ShellEnv(SandboxEnv):
    """For tasks done in a shell. The state that the agent leaves is graded, however the episode ends."""

    _grades_at_turn_limit = True

    async def areset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        self._commands: set[str] = set()
        return await super().areset(seed=seed, options=options)

    @tool
    async def shell(self, command: str) -> str:
        """Run a bash command. The folder and exported variables are kept between calls."""
        self._commands.add(command)
        return shown(await self.sandbox.run(command))

    def _next_command(self, solution: list[str]) -> ToolCall:
        """The first of a solution's commands that has not been run, whatever else has been."""
        left = [command for command in solution if command not in self._commands]
        return ToolCall("shell", {"command": left[0]}) if left else ToolCall("submit")

    def _next_command_on(self, data: bytes, command: str) -> ToolCall:
        """The next call of a solution that pipes data to a command. The data comes through the shell in pieces."""
        packed = base64.b64encode(gzip.compress(data, mtime=0)).decode()
        file = "${TMPDIR:-/tmp}/.solution"
        commands = []
        for number, start in enumerate(range(0, len(packed), MAX_COMMAND_BYTES)):
            commands.append(f"echo {packed[start : start + MAX_COMMAND_BYTES]} > {file}.{number:06}")
        if len(commands) >= self.max_turns:
            raise ConfigError(
                f"The reference solution of {self.task.id} takes {len(commands) + 1} turns to send. Raise max_turns."
            )
        commands.append(f"{{ cat {file}.*; rm {file}.*; }} | base64 -d | gzip -d | {command}")
        return self._next_command(commands)


def shown(result: Result, *, exit_code: bool = True) -> str:
    """A result as the agent reads it."""
    lines = [result.output.rstrip("\n")]
    if exit_code and result.exit_code and not result.limit:
        lines.append(f"Exit code {result.exit_code}.")
    lines += result.notes
    return "\n".join(filter(None, lines)) or "(no output)"
