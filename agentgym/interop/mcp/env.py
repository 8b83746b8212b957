"""`agentgym.McpEnv`: an MCP server's tools as an environment."""

import asyncio
import json
import os
import re
import shlex
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pydantic_core

from agentgym.base.concurrency import GivenUp, Raised, client_loop
from agentgym.base.errors import AgentGymError, ConfigError, require_extra, suggest
from agentgym.base.validation import Seconds, Switch, validate
from agentgym.core.messages import Message, Schema, with_content
from agentgym.core.tasks import Data, Task
from agentgym.gym import grading
from agentgym.gym.env import Start, not_running
from agentgym.gym.tool_env import ToolEnv
from agentgym.gym.tools import Tool
from agentgym.interop.address import Address
from agentgym.interop.foreign_tools import content_text, has_pictures, result_content, tool_schemas
from agentgym.interop.mcp.client import Listing, McpSession, ServerCommand, ToolFailed, server_at
from agentgym.interop.openenv import wire

_ENVELOPE_DEPTH = 136  # pydantic reads 200 levels, which leaves 64 for the arguments


class _ServerTool(Tool):
    """Its arguments are checked by the server."""

    def __init__(self, own_name: str, schema: Schema, stateful: bool) -> None:
        self.own_name = own_name
        self.name = schema["function"]["name"]
        self.schema = schema
        self.is_method = stateful
        self.is_async = True

    def bind(self, arguments: Mapping[str, Any], task: Task) -> tuple[list[Any], dict[str, Any]]:
        try:
            # What the SDK cannot write or read would end the session, which other episodes may be using.
            text = wire.dumps(arguments)
            pydantic_core.from_json("[" * _ENVELOPE_DEPTH + text + "]" * _ENVELOPE_DEPTH, allow_inf_nan=False)
        except (ValueError, TypeError, RecursionError):
            raise AgentGymError(f"bad arguments for {self.name}. They must be plain, shallow JSON.") from None
        return [], json.loads(text)


class McpEnv(ToolEnv):
    """A `ToolEnv` whose tools are those of an MCP server. It needs the `mcp` extra.

    The agent calls the tools until it writes text with no call, which is its final answer. A tool's error is an
    observation. A server that dies or cannot be reached makes the episode an error. The server runs with your own
    rights and in no sandbox, so name the safe tools in `allow`.

    A picture in a result is shown to a model that sees. A text-only model reads a note in its place.

    Args:
        server: A URL (streamable HTTP), or the command that starts the server (stdio), as text or a list.
        data: The tasks, as for `ToolEnv`.
        reward: The reward for the final answer, as for `ToolEnv`.
        stateless: Whether no call changes what a later one returns. If so, episodes share one session and can
            be forked. Otherwise each has a session of its own, which for a command is a process.
        allow: The names of the server's tools that the agent may use. By default it may use all.
        replayable: Whether an episode's calls may be repeated in a new session, so that samplers can branch.
        token_env: For a URL, the name of the environment variable that holds its bearer token.
        environ: For a command, its environment variables. It inherits only a few, such as `PATH` and `HOME`.
        cwd: For a command, its working folder. The default is the present one.
        start_timeout: Seconds for the server to start and list its tools, or None for no limit.
        **options: Further options of `ToolEnv`, such as `max_turns` and `tool_timeout`. The default `system_prompt`
            is the server's instructions.
    """

    shared = ("_server", "_listing", "_own_tools")
    _fork_advice = "If the MCP server keeps no state, pass stateless=True; if calls may be repeated, replayable=True."

    def __init__(
        self,
        server: str | Sequence[str | os.PathLike[str]],
        data: Data | None = None,
        reward: grading.Rewards | None = None,
        *,
        stateless: bool = False,
        allow: Sequence[str] | None = None,
        replayable: bool = False,
        token_env: str | None = None,
        environ: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        start_timeout: float | None = 60.0,
        **options: Any,
    ) -> None:
        require_extra("mcp", "McpEnv", "mcp")
        if data is None and type(self) is McpEnv:
            raise ConfigError('This environment has no tasks. Pass data="tasks.jsonl" (in a recipe: env.data=...).')
        if options.get("isolation") == "process":
            raise ConfigError("isolation does not apply to an MCP server, which is another process already.")
        super().__init__(data=data, reward=reward, **options)
        self.forkable = self._stateless = validate("stateless", stateless, Switch)
        self.replayable = validate("replayable", replayable, Switch)
        self._start_timeout = validate("start_timeout", start_timeout, Seconds)
        self._allow = [name.strip() for name in allow.split(",")] if isinstance(allow, str) else allow
        self._own_tools = self._setup.tools
        self._own_prompt = "system_prompt" in options or bool(self.system_prompt)
        self._server = server_at(_target(server, token_env, environ, cwd))
        self._session: McpSession | None = None
        listing = self._server.listing
        if listing is None:
            listing = client_loop().submit(self._server.listed(start_timeout, stateless)).result()
        self._adopt_tools(listing)

    def _adopt_tools(self, listing: Listing) -> None:
        offered = {tool["name"]: tool for tool in listing.tools}
        for name in self._allow or ():
            if name not in offered:
                raise ConfigError(f'The MCP server has no tool "{name}". {suggest(str(name), offered)}')
        schemas = tool_schemas(tool for name, tool in offered.items() if self._allow is None or name in self._allow)
        tools: dict[str, Tool] = dict(self._own_tools)
        for own_name, schema in schemas.items():
            tool = _ServerTool(own_name, schema, stateful=not self._stateless)
            if tools.setdefault(tool.name, tool) is not tool:
                raise ConfigError(
                    f'Two tools are named "{tool.name}". Rename yours, or leave the server\'s out of allow.'
                )
        self._listing = listing
        self._setup = replace(self._setup, tools=tools)
        self.tools = [tool.schema for tool in tools.values()]
        if not self._own_prompt:
            self.system_prompt = listing.instructions

    async def areset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        """Start an episode, in a new session unless the server is stateless."""
        await McpEnv.aclose(self)
        loop = client_loop()
        if self._stateless:
            await loop.run(self._server.shared(self._start_timeout))
        else:
            self._session = session = McpSession(self._server, own_state=True)
            self._if_dropped = weakref.finalize(self, lambda: loop.submit(session.close()))
            self._if_dropped.atexit = False
            await loop.run(session.open(self._start_timeout))
        listing = self._server.listing
        if listing is not None and listing != self._listing:
            self._adopt_tools(listing)
        return await super().areset(seed=seed, options=options)

    async def call_tool(self, name: str, /, **arguments: Any) -> str:
        """Call one of the server's tools in this episode's session, from an async `setup` or `grade`.

        It also reaches the tools that `allow` leaves out.

        Args:
            name: The server's own name for the tool.
            **arguments: The tool's arguments.

        Returns:
            The text of the result, with a note in place of each picture.

        Raises:
            AgentGymError: If the tool reports an error. It is an `InfrastructureError` if the server is lost.
        """
        return content_text(await client_loop().run(self._call_server(name, arguments, None)))

    async def _invoke(self, tool: Tool, args: list[Any], kwargs: dict[str, Any]) -> str | Message:
        if not isinstance(tool, _ServerTool):
            return await super()._invoke(tool, args, kwargs)
        try:
            result = await client_loop().run(self._call_server(tool.own_name, kwargs, self.tool_timeout))
        except ToolFailed as failure:
            raise Raised(failure) from None
        if not has_pictures(result):
            return content_text(result)
        return with_content(Message("tool"), await asyncio.to_thread(result_content, result))

    async def _call_server(self, name: str, arguments: dict[str, Any], seconds: float | None) -> dict[str, Any]:
        """Choose the session, make the call and keep its time, all on the clients' loop.

        A shared session ends when a call in it is given up. If another loop did any of the three, a call could be
        handed a session that is about to end.
        """
        session = await self._server.shared(self._start_timeout) if self._stateless else self._session
        if session is None:
            raise not_running()
        try:
            async with asyncio.timeout(seconds):  # it starts here, so that a restart is not on the agent's clock
                return await session.call(name, arguments)
        except TimeoutError:
            raise GivenUp(running=True) from None  # a server need not heed a cancellation

    async def aclose(self) -> None:
        """End the episode's own session, and with it a command's process. A shared session stays open."""
        self._running = False
        session, self._session = self._session, None
        if session is not None:
            self._if_dropped.detach()
            await client_loop().run(session.close())


def _target(
    server: object, token_env: str | None, environ: Mapping[str, str] | None, cwd: str | os.PathLike[str] | None
) -> ServerCommand | Address:
    if isinstance(server, str) and re.match(r"\w+://", server):
        if environ is not None or cwd is not None:
            raise ConfigError("environ and cwd are for a server that is started by a command, and this is a URL.")
        return Address.read(server, token_env)
    if token_env is not None:
        raise ConfigError("token_env is for a server at a URL. Give a command its secrets in environ.")
    try:
        words = shlex.split(server) if isinstance(server, str) else server
    except ValueError as error:
        raise ConfigError(f"The server's command cannot be read ({error}). Mend its quotes, or give a list.") from None
    if not isinstance(words, list | tuple) or not words:
        raise ConfigError('server must be a URL or a command, such as ["python", "server.py"].')
    if not isinstance(environ, Mapping | None):
        raise ConfigError('environ must be a table of variables, such as {"LEVEL": "2"}.')
    variables = tuple(sorted((str(name), str(value)) for name, value in (environ or {}).items()))
    return ServerCommand(tuple(map(str, words)), variables, str(Path(cwd or ".").expanduser().resolve()))
