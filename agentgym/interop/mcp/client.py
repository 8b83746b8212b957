"""Sessions with an MCP server through the official SDK. Everything async here runs on `client_loop()`."""

import asyncio
import atexit
import contextlib
import functools
import os
import shlex
import tempfile
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any, Self

from agentgym.base.concurrency import client_loop
from agentgym.base.errors import AgentGymError, ConfigError, InfrastructureError, describe
from agentgym.interop.address import Address
from agentgym.interop.foreign_tools import content_text

if TYPE_CHECKING:
    from mcp import Client, MCPError

_MAX_PAGES = 100
_CLOSE_SECONDS = 8.0
_NOT_THE_CALLS_FAULT = (-32700, -32600, -32601)  # a reply that cannot be read, a lost session, no such route
_BAD_STATUS = "Server returned an error response"  # all that the SDK passes on of a status such as 401 or 503


@dataclass(frozen=True)
class ServerCommand:
    words: tuple[str, ...]
    environ: tuple[tuple[str, str], ...] = field(repr=False)
    cwd: str

    def __str__(self) -> str:
        """The later arguments are left out, since they may hold a password."""
        return shlex.join(self.words[:2])


@dataclass(frozen=True)
class Listing:
    tools: list[dict[str, Any]]
    instructions: str


class ToolFailed(AgentGymError):
    """The server's own answer that a call went wrong, which is for the agent to read."""


class McpSession:
    """One task enters and leaves the SDK's context managers, as anyio requires, and others make the calls."""

    def __init__(self, server: "McpServer", own_state: bool) -> None:
        self._server = server
        self._own_state = own_state  # whether it is one episode's, and not shared
        self._client: Client | None = None
        self._owner: asyncio.Task[None] | None = None
        self._ready = asyncio.Event()
        self._leave = asyncio.Event()
        self._failure: BaseException | None = None
        self._log: IO[str] | None = None
        self._last_words = ""
        self._status = 0
        self._calls = 0
        self.retired = False
        """Whether new calls should go to another session. It ends once the calls in progress have."""

    async def open(self, seconds: float | None) -> Self:
        async with _starting():
            self._owner = asyncio.create_task(self._hold())
            _open.add(self)
            self._owner.add_done_callback(lambda _: _open.discard(self))
            try:
                await asyncio.wait_for(self._ready.wait(), seconds)
            except TimeoutError:
                await self.close()
                raise self._lost(f"no answer within start_timeout={seconds:g} s") from None
            except asyncio.CancelledError:
                self._stop()
                raise
        if self._client is not None:
            return self
        target = self._server.target
        if isinstance(target, Address) and self._status in (401, 403):
            raise target.denied()
        if isinstance(target, ServerCommand) and isinstance(self._failure, FileNotFoundError | PermissionError):
            raise ConfigError(f"The MCP server cannot be started: {describe(self._failure)}. Check the command.")
        raise self._lost(describe(self._failure) if self._failure else "it closed")

    async def _hold(self) -> None:
        try:
            # MCP has had no sessions since 2026-07-28, so state over HTTP needs the earlier handshake if it is offered.
            wants_session = self._own_state and isinstance(self._server.target, Address)
            if wants_session:
                await self._converse("legacy")
            if not (self._ready.is_set() or self._leave.is_set()):
                await self._converse("auto")
        finally:
            self.retired = True
            self._ready.set()

    async def _converse(self, mode: str) -> None:
        from mcp import Client

        with contextlib.ExitStack() as files:
            try:
                async with contextlib.AsyncExitStack() as stack:
                    transport = await self._transport(stack, files)
                    client = await stack.enter_async_context(Client(transport, mode=mode, validate_tool_results=False))
                    self._server.listing = await _list(client)
                    self._client = client
                    self._ready.set()
                    await self._leave.wait()
            except Exception as error:
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                self._failure = error
            finally:
                self._last_words = self._stderr()
                self._client = None
                self._log = None

    async def _transport(self, stack: contextlib.AsyncExitStack, files: contextlib.ExitStack) -> Any:
        import httpx2
        from mcp.client.stdio import StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        target = self._server.target
        if isinstance(target, ServerCommand):
            self._log = files.enter_context(tempfile.TemporaryFile("a+", errors="replace"))  # noqa: SIM115
            program, *arguments = target.words
            started = StdioServerParameters(command=program, args=arguments, env=dict(target.environ), cwd=target.cwd)
            return stdio_client(started, self._log)

        async def note(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                self._status = response.status_code

        http = httpx2.AsyncClient(
            headers=target.headers,
            timeout=httpx2.Timeout(30, read=None),  # a call's limit is the environment's
            limits=httpx2.Limits(max_connections=None),
            verify=_tls(),
            trust_env=not target.local,
            event_hooks={"response": [note]},
        )
        await stack.enter_async_context(http)
        return streamable_http_client(target.url, http_client=http, keep_open_on_network_error=True)

    def _stderr(self) -> str:
        if self._log is None:
            return self._last_words
        self._log.seek(max(os.fstat(self._log.fileno()).st_size - 400, 0))
        return " ".join(self._log.read().split())

    def _lost(self, cause: str) -> InfrastructureError:
        if self._status >= 400:
            cause = f"status {self._status}"
        words = self._stderr()
        said = f"It last wrote: {words}" if words else "Check that it runs and speaks MCP."
        return InfrastructureError(f"The MCP server ({self._server.target}) failed ({cause}). {said}")

    async def call(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """The result in MCP's own form."""
        from mcp.shared.exceptions import MCPError

        if self._client is None:
            raise self._lost("the session has ended")
        self._calls += 1
        try:
            result = await self._client.call_tool(name, arguments)
        except Exception as error:
            if isinstance(error, MCPError) and _is_an_answer(error):
                raise ToolFailed(error.message) from None
            self.retired = True
            raise self._lost(describe(error)) from None
        except asyncio.CancelledError:
            if not self._own_state:
                self.retired = True  # the server may be stuck in this call, and others must not wait on it
            raise
        finally:
            self._calls -= 1
            if self.retired and not self._calls:
                self._stop()
        plain = result.model_dump(mode="json", by_alias=True)
        if result.is_error:
            raise ToolFailed(content_text(plain))
        return plain

    def _stop(self) -> None:
        if not (self._leave.is_set() or self._ready.is_set()) and self._owner is not None:
            self._owner.cancel()
        self.retired = True
        self._leave.set()

    async def close(self) -> None:
        self._stop()
        if self._owner is not None:
            await asyncio.wait([self._owner], timeout=_CLOSE_SECONDS)


def _is_an_answer(error: "MCPError") -> bool:
    from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

    lost = isinstance(error, ConnectionClosedError | SessionNotFoundError)
    return not (lost or error.code in _NOT_THE_CALLS_FAULT or error.message == _BAD_STATUS)


async def _list(client: "Client") -> Listing:
    tools = []
    cursor = None
    for _ in range(_MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += [tool.model_dump(mode="json", by_alias=True) for tool in page.tools]
        cursor = page.next_cursor
        if cursor is None:
            return Listing(tools, client.instructions or "")
    raise InfrastructureError(f"its list of tools has over {_MAX_PAGES} pages")


class McpServer:
    """What the episodes on one server share: its latest list of tools, and a session if it is stateless."""

    def __init__(self, target: ServerCommand | Address) -> None:
        self.target = target
        self.listing: Listing | None = None
        self._shared: McpSession | None = None
        self._lock = asyncio.Lock()

    async def shared(self, seconds: float | None) -> McpSession:
        async with self._lock:
            if self._shared is None or self._shared.retired:
                self._shared = await McpSession(self, own_state=False).open(seconds)
            return self._shared

    async def listed(self, seconds: float | None, stateless: bool) -> Listing:
        if stateless and self.listing is None:
            await self.shared(seconds)
        async with self._lock:
            if self.listing is None:
                session = await McpSession(self, own_state=True).open(seconds)
                await session.close()
        assert self.listing is not None
        return self.listing


_servers: dict[tuple[int, ServerCommand | Address], McpServer] = {}
_open: set[McpSession] = set()


def server_at(target: ServerCommand | Address) -> McpServer:
    return _servers.setdefault((os.getpid(), target), McpServer(target))


@functools.cache
def _starting() -> asyncio.Semaphore:
    """With dozens of servers starting at once, each would miss its time limit."""
    return asyncio.Semaphore(max(os.cpu_count() or 1, 4))


@functools.cache
def _tls() -> Any:
    import httpx2

    return httpx2.create_ssl_context()  # too slow to make for every episode


@atexit.register
def close_all() -> None:
    """End every session, and with it every child process."""

    async def close() -> None:
        await asyncio.gather(*(session.close() for session in _open))

    if _open:
        client_loop().submit(close()).result(_CLOSE_SECONDS + 1)
