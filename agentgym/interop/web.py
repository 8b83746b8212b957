"""Runs an ASGI app with uvicorn, behind the rules of `base.access`."""

import asyncio
import contextlib
import json
import signal
import socket
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, MutableMapping
from typing import Any, Self, TypeAlias
from urllib.parse import parse_qs

from agentgym.base.access import Access, Refusal
from agentgym.base.concurrency import LoopThread, finish_anyway
from agentgym.base.errors import InfrastructureError, require_extra

Event: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Event]]
Send: TypeAlias = Callable[[Event], Awaitable[None]]
App: TypeAlias = Callable[[Event, Receive, Send], Awaitable[None]]
ErrorBody: TypeAlias = Callable[[Event, Refusal], object]
"""Writes the JSON with which the request of this scope is refused."""

_GRACE_SECONDS = 3


def _plain_error(scope: Event, refusal: Refusal) -> object:
    return {"error": {"message": refusal.message}}  # the form that OpenAI's clients show


class Guard:
    """Turns away the requests and WebSockets that `access` refuses.

    The token may also come as `?token=`, or in the header `x-api-key`, where Anthropic's clients put it.
    """

    def __init__(self, app: App, access: Access, error_body: ErrorBody = _plain_error) -> None:
        self.app = app
        self.access = access
        self.error_body = error_body

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        headers = {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in scope["headers"]}
        in_url = parse_qs(scope["query_string"].decode("latin-1")).get("token", [""])[0]
        if refusal := self.access.refusal(headers, in_url or headers.get("x-api-key")):
            return await self._refuse(scope, send, refusal)
        if scope["type"] == "websocket":  # whose messages uvicorn measures before it has read them whole
            return await self.app(scope, receive, send)
        body = bytearray()
        more = True
        while more:
            event = await receive()
            if event["type"] == "http.disconnect":
                return None
            body += event.get("body", b"")
            more = event.get("more_body", False)
            if len(body) > self.access.max_bytes:
                return await self._refuse(scope, send, self.access.too_large())
        unread: list[Event] = [{"type": "http.request", "body": bytes(body), "more_body": False}]

        async def replay() -> Event:
            return unread.pop() if unread else await receive()

        return await self.app(scope, replay, send)

    async def _refuse(self, scope: Event, send: Send, refusal: Refusal) -> None:
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close", "code": 1008})  # before the handshake, so the status is 403
        body = json.dumps(self.error_body(scope, refusal)).encode()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        if refusal.status == 401:
            headers.append((b"www-authenticate", b"Bearer"))
        await send({"type": "http.response.start", "status": refusal.status, "headers": headers})
        return await send({"type": "http.response.body", "body": body})


@contextlib.asynccontextmanager
async def running(
    app: App, access: Access | None = None, port: int = 0, error_body: ErrorBody = _plain_error
) -> AsyncIterator[str]:
    """Serve the guarded app on the present event loop, and give its URL. By default on a free loopback port."""
    access = access or Access()
    server = _uvicorn_server(Guard(app, access, error_body), access)
    with access.listen(port) as listener:
        url = access.url(listener.getsockname()[1])
        serving = asyncio.create_task(_serve(server, listener))
        try:
            while not (server.started or serving.done()):
                await asyncio.wait([serving], timeout=0.005)
            if server.started:
                yield url
        finally:
            server.should_exit = True
            await finish_anyway(serving)


class BackgroundServer:
    """A guarded app that is served from a thread of its own until `close()`."""

    def __init__(self, app: App, access: Access, port: int) -> None:
        self._loop: LoopThread | None = LoopThread("agentgym-server")
        self._exits = contextlib.AsyncExitStack()
        try:
            starting = self._exits.enter_async_context(running(app, access, port))
            self.url = self._loop.submit(starting).result()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Stop the server. Requests in progress get a few seconds to finish."""
        loop, self._loop = self._loop, None
        if loop is not None:
            try:
                loop.submit(self._exits.aclose()).result()
            finally:
                loop.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def run(app: App, access: Access, port: int, ready: Callable[[str], object]) -> None:
    """Serve the guarded app until Ctrl-C or SIGTERM, and then shut it down in order. `ready` is given the URL."""
    with (
        contextlib.suppress(KeyboardInterrupt),
        _terminate_as_interrupt(),
        BackgroundServer(app, access, port) as server,
    ):
        ready(server.url)
        while True:
            time.sleep(3600)


@contextlib.contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _uvicorn_server(guard: Guard, access: Access) -> Any:
    require_extra("serve", "Running a server", "uvicorn")
    import uvicorn

    class Embedded(uvicorn.Server):
        def capture_signals(self) -> Any:
            return contextlib.nullcontext()  # they belong to the program that we are part of

    config = uvicorn.Config(
        guard,
        interface="asgi3",
        log_config=None,
        access_log=False,  # a URL may hold the token
        proxy_headers=False,
        ws_max_size=access.max_bytes,
        ws_per_message_deflate=False,
        timeout_keep_alive=75,  # longer than clients keep a connection, so that they never send on a closing one
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    return Embedded(config)


async def _serve(server: Any, listener: socket.socket) -> None:
    with contextlib.suppress(SystemExit):  # how uvicorn says that the app's start-up failed
        await server.serve(sockets=[listener])
    if not server.started:
        raise InfrastructureError("The server did not start. Its log, above, says why.")
