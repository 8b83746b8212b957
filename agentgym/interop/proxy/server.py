"""The server that one episode's program talks to. It holds each request until the collector has a reply."""

import asyncio
import json
from dataclasses import dataclass
from typing import Any

from agentgym.core.images.image import Image
from agentgym.interop.proxy.chat_protocol import MODEL, BadRequest, ClientRequest, Unsupported, events, read_body
from agentgym.interop.web import Event, Receive, Send

MAX_WAITING = 256
MAX_REQUEST_BYTES = 64 * 2**20  # each request repeats all of its conversation's pictures
_ENDED = "The episode has ended."


@dataclass(frozen=True)
class PendingRequest:
    asked: ClientRequest
    reply: asyncio.Future[dict[str, Any] | None]
    """Done without a reply if the client has gone."""

    def answer(self, completion: dict[str, Any] | None) -> None:
        if not self.reply.done():
            self.reply.set_result(completion)


class Proxy:
    """An ASGI app. Its refusals have statuses that OpenAI's clients do not retry."""

    def __init__(self) -> None:
        self.unsupported: str | None = None
        """Why the latest request was refused, if the program would fare no better with another model."""
        self._waiting: list[PendingRequest] = []
        self._pictures: dict[str, Image] = {}
        self._changed = asyncio.Event()
        self._closed = False

    async def next(self) -> PendingRequest | None:
        """The oldest request that still wants a reply, or None once the proxy is closed."""
        while not self._closed:
            for waiting in self._waiting:
                if not waiting.reply.done():
                    return waiting
            self._changed.clear()
            await self._changed.wait()
        return None

    def close(self) -> None:
        self._closed = True
        self._changed.set()
        for waiting in self._waiting:
            waiting.answer(None)

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        try:
            kind, body = await self._respond(scope["method"], scope["path"].rstrip("/"), receive)
            status = 200
        except BadRequest as error:
            if isinstance(error, Unsupported):
                self.unsupported = str(error)
            kind, body = _json({"error": {"message": str(error), "type": "invalid_request_error"}})
            status = 400
        headers = [(b"content-type", kind), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _respond(self, method: str, path: str, receive: Receive) -> tuple[bytes, bytes]:
        model = {"id": path.partition("/models/")[2] or MODEL, "object": "model", "created": 0, "owned_by": MODEL}
        if method == "GET" and f"{path}/".startswith("/v1/models/"):
            return _json({"object": "list", "data": [model]} if path == "/v1/models" else model)
        if (method, path) != ("POST", "/v1/chat/completions"):
            raise Unsupported(f"The proxy serves POST /v1/chat/completions and GET /v1/models, not {path!r:.80}.")
        self.unsupported = None
        event = await receive()
        asked = read_body(event.get("body", b""), self._pictures)  # the guard has read it whole
        whole = await self._wait(asked, receive)
        if asked.stream:
            return b"text/event-stream", "".join(events(whole, asked)).encode()
        return _json(whole)

    async def _wait(self, asked: ClientRequest, receive: Receive) -> dict[str, Any]:
        if self._closed:
            raise BadRequest(_ENDED)
        if len(self._waiting) >= MAX_WAITING:
            raise BadRequest(f"At most {MAX_WAITING} requests of an episode may wait at once.")
        waiting = PendingRequest(asked, asyncio.get_running_loop().create_future())
        self._waiting.append(waiting)
        self._changed.set()
        gone = asyncio.ensure_future(receive())
        gone.add_done_callback(lambda _: waiting.answer(None))
        try:
            whole = await waiting.reply
        finally:
            self._waiting.remove(waiting)
            gone.cancel()
        if whole is None:
            raise BadRequest(_ENDED)
        return whole


def _json(value: object) -> tuple[bytes, bytes]:
    return b"application/json", json.dumps(value).encode()
