"""The client's side of OpenEnv's protocol: what a server says of itself, and a connection for one episode."""

import asyncio
import collections
import contextlib
import functools
import json
import threading
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import httpx

from agentgym.base.errors import ConfigError, InfrastructureError, describe
from agentgym.core.tasks import Task, Tasks
from agentgym.interop.address import Address
from agentgym.interop.openenv import wire
from agentgym.interop.openenv.wire import Json, Refused

if TYPE_CHECKING:
    from websockets.asyncio.client import ClientConnection

_FRESH_SECONDS = 5.0
_CONNECT_SECONDS = 30.0
_MESSAGE_TOO_BIG = 1009  # the code with which a WebSocket is closed


@dataclass(frozen=True)
class Description:
    """What a server says of itself. `agentgym serve` gives a setting and tasks, and any other server the rest."""

    setting: Json | None = None
    tasks: Tasks | None = None
    action: Json | None = None
    """The schema of its actions."""
    tools: list[Json] | None = None
    """Its tools, if its actions are calls to them."""


_descriptions: dict[Address, tuple[float, Description]] = {}
_asking = threading.Lock()


def describe_server(address: Address) -> Description:
    """Every episode makes an environment, so an answer is kept for a few seconds."""
    with _asking:
        if address not in _descriptions or _descriptions[address][0] < time.monotonic():
            try:
                found = _ask(address)
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                if isinstance(error, ConfigError):
                    raise
                raise ConfigError(f"{address} is not an OpenEnv server: it has no /schema. Check the URL.") from error
            _descriptions[address] = time.monotonic() + _FRESH_SECONDS, found
        return _descriptions[address][1]


def _ask(address: Address) -> Description:
    about = _request(address, "/agentgym")
    if isinstance(about, dict) and "tasks_digest" in about:
        if about["format"] > wire.FORMAT:
            raise ConfigError(f"The server at {address} is from a later agentgym. Upgrade this one.")
        return Description(setting=about, tasks=_tasks(address, about["tasks_digest"]))
    action = _request(address, "/schema")["action"]
    if set(action.get("properties", ())) <= {"type", "tool_name", "arguments", "metadata"}:
        listing = _request(address, "/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/list", "params": {}})
        result = (listing or {}).get("result") or {}
        if tools := result.get("tools"):
            return Description(action=action, tools=tools)
    return Description(action=action)


@functools.lru_cache(maxsize=32)
def _tasks(address: Address, digest: str) -> Tasks:
    return Tasks(Task(id, split=split) for id, split in _request(address, "/agentgym/tasks"))


@functools.cache
def _http(local: bool) -> httpx.Client:
    return httpx.Client(timeout=_CONNECT_SECONDS, trust_env=not local, limits=httpx.Limits(max_keepalive_connections=0))


def _request(address: Address, path: str, body: Json | None = None) -> Any:
    """The JSON reply, or None if there is no such route."""
    try:
        method = "GET" if body is None else "POST"
        response = _http(address.local).request(method, address.at(path), json=body, headers=address.headers)
    except httpx.HTTPError as error:
        raise _lost(address, describe(error)) from None
    if response.status_code in (401, 403):
        raise address.denied()
    if response.status_code >= 500 or response.status_code == 429:
        raise _lost(address, f"status {response.status_code}")
    with contextlib.suppress(ValueError):
        return response.json() if response.is_success else None
    return None


def _lost(address: Address, cause: str) -> InfrastructureError:
    return InfrastructureError(f"The OpenEnv server at {address} failed ({cause}). Check that it is running.")


_queues: dict[Address, asyncio.Lock] = collections.defaultdict(asyncio.Lock)


class Connection:
    """One session on a server. Its methods run on `client_loop()`, and a server's error is raised as `Refused`."""

    def __init__(self, address: Address, timeout: float | None) -> None:
        self._address = address
        self._timeout = timeout
        self._socket: ClientConnection | None = None
        self._lock = asyncio.Lock()  # several branches may fork from one place at once

    async def start(self, data: Json) -> Json:
        """Reset the session. Clients wait in line for a full server, since most take one session at a time."""
        if self._socket is not None:
            return await self.ask("reset", data)
        queue = _queues[self._address]
        if not queue.locked():
            reply = await self._try_start(data)
            if reply is not None:
                return reply
        async with queue:
            began = time.monotonic()
            pause = 0.005
            while (reply := await self._try_start(data)) is None:
                if self._timeout is not None and time.monotonic() - began > self._timeout:
                    raise InfrastructureError(
                        f"The OpenEnv server at {self._address} had no free session for {self._timeout:g} s. "
                        "Let it hold more, or raise timeout."
                    )
                pause = min(pause * 1.5, 0.5)
                await asyncio.sleep(pause)
            return reply

    async def _try_start(self, data: Json) -> Json | None:
        await self._connect()
        try:
            return await self.ask("reset", data)
        except Refused as error:
            await self.close()
            if error.code != "CAPACITY_REACHED":
                raise
            return None

    async def fork(self, twin: "Connection") -> None:
        forked = await self.ask("fork")
        await twin._connect(forked["session_id"])
        await twin.ask("state")

    async def _connect(self, session_id: str | None = None) -> None:
        from websockets.asyncio.client import connect
        from websockets.exceptions import InvalidStatus, WebSocketException

        url = self._address.at("/ws").copy_merge_params({"session_id": session_id} if session_id else {})
        try:
            self._socket = await connect(
                str(url.copy_with(scheme=url.scheme.replace("http", "ws"))),
                additional_headers=self._address.headers,
                proxy=None if self._address.local else True,
                open_timeout=_CONNECT_SECONDS,
                ping_timeout=None,  # a server whose step blocks its loop is slow, not lost
                close_timeout=2,
                compression=None,
                max_size=wire.MAX_REPLY_BYTES,
            )
        except (OSError, WebSocketException) as error:
            if isinstance(error, InvalidStatus) and error.response.status_code in (401, 403):
                raise self._address.denied() from None
            raise _lost(self._address, describe(error)) from None

    async def ask(self, kind: str, data: Json | None = None) -> Json:
        async with self._lock:
            return await self._exchange(kind, data)

    async def _exchange(self, kind: str, data: Json | None) -> Json:
        if self._socket is None:
            raise _lost(self._address, "the connection is closed")
        socket = self._socket
        text = wire.dumps({"type": kind} if data is None else {"type": kind, "data": data})
        try:
            async with asyncio.timeout(self._timeout):
                with contextlib.suppress(Exception):  # the reason may be waiting to be read
                    await socket.send(text)
                reply = json.loads(await socket.recv())
            failed = reply["type"] == "error"
            answer = dict(reply["data"])
        except BaseException as error:
            self._socket = None  # a late reply would be taken for the next message's
            socket.transport.abort()
            if isinstance(error, TimeoutError):
                raise _lost(self._address, f"no reply within timeout={self._timeout:g} s") from None
            if _refused_as_too_big(error):
                raise InfrastructureError(
                    f"The OpenEnv server at {self._address} sent a reply of over {wire.MAX_REPLY_BYTES / 2**20:g} MiB. "
                    "Have it send fewer or smaller pictures."
                ) from None
            if isinstance(error, Exception):
                raise _lost(self._address, describe(error)) from None
            raise
        if failed:
            raise Refused(_problem(answer), str(answer.get("code")), answer.get("kind"))
        return answer

    async def close(self) -> None:
        socket, self._socket = self._socket, None
        if socket is not None:
            try:
                # The server hangs up once it has freed the session, so the next episode finds room.
                with contextlib.suppress(Exception):
                    async with asyncio.timeout(2):
                        await socket.send('{"type": "close"}')
                        await socket.wait_closed()
            finally:
                socket.transport.abort()


def _refused_as_too_big(error: BaseException) -> bool:
    """Whether this side hung up. If the server did so first, it was our message that was too big."""
    from websockets.exceptions import ConnectionClosed

    if not isinstance(error, ConnectionClosed) or error.sent is None or error.rcvd_then_sent:
        return False
    return error.sent.code == _MESSAGE_TOO_BIG


def _problem(error: Json) -> str:
    details = [detail for detail in error.get("errors") or () if isinstance(detail, dict)]
    problems = "; ".join(f"{'.'.join(map(str, each.get('loc', ())))}: {each.get('msg')}" for each in details[:5])
    return problems or str(error.get("message"))
