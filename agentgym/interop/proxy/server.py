"""The server that one episode's program talks to. It holds each request until the collector has a reply."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass

from agentgym.base.access import Refusal
from agentgym.base.errors import ConfigError
from agentgym.gym.token_counter import TokenCounter
from agentgym.interop.proxy.chat_protocol import ChatCompletionsApi
from agentgym.interop.proxy.messages_protocol import MessagesApi
from agentgym.interop.proxy.protocol import (
    MODEL,
    Api,
    BadRequest,
    ClientRequest,
    Json,
    Pictures,
    Unsupported,
    read_json,
)
from agentgym.interop.proxy.responses_protocol import ResponsesApi
from agentgym.interop.web import Event, Receive, Send

MAX_WAITING = 256
MAX_REQUEST_BYTES = 64 * 2**20  # each request repeats all of its conversation's pictures
_ENDED = "The episode has ended."


@dataclass(frozen=True)
class PendingRequest:
    api: Api
    asked: ClientRequest
    reply: asyncio.Future[Json | None]
    """Done without a reply if the client has gone."""

    def answer(self, whole: Json | None) -> None:
        if not self.reply.done():
            self.reply.set_result(whole)


class Proxy:
    """An ASGI app. Its refusals have statuses that clients do not retry."""

    def __init__(self, count_tokens: TokenCounter) -> None:
        self.unsupported: str | None = None
        """Why the latest request was refused, if the program would fare no better with another model."""
        self._waiting: list[PendingRequest] = []
        self._changed = asyncio.Event()
        self._closed = False
        self._count_tokens = count_tokens
        pictures = Pictures()
        responses = ResponsesApi(pictures)
        messages = MessagesApi(pictures)
        self._apis: dict[str, Api] = {
            "/v1/chat/completions": ChatCompletionsApi(pictures),
            "/v1/responses": responses,
            "/v1/messages": messages,
        }
        self._counts: dict[str, Callable[[Json, TokenCounter], Json]] = {
            "/v1/responses/input_tokens": responses.count,
            "/v1/messages/count_tokens": messages.count,
        }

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

    def error_body(self, scope: Event, refusal: Refusal) -> Json:
        """A refusal in the form of the API that the client speaks."""
        is_anthropic = _route(scope).startswith("/v1/messages") or b"anthropic-version" in dict(scope["headers"])
        api = self._apis["/v1/messages" if is_anthropic else "/v1/chat/completions"]
        return api.error(refusal.status, refusal.message)

    async def __call__(self, scope: Event, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            self.unsupported = "The proxy does not support WebSockets. Let the client use HTTP."
            await send({"type": "websocket.close", "code": 1008})
        if scope["type"] != "http":
            return
        try:
            kind, body = await self._respond(scope["method"], _route(scope), receive)
            status = 200
        except BadRequest as error:
            if isinstance(error, Unsupported):
                self.unsupported = str(error)
            status = 400
            kind, body = _json(self.error_body(scope, Refusal(status, str(error))))
        headers = [(b"content-type", kind), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _respond(self, method: str, path: str, receive: Receive) -> tuple[bytes, bytes]:
        if method == "GET" and f"{path}/".startswith("/v1/models/"):
            return _json(_models(path.removeprefix("/v1/models").lstrip("/")))
        routes = [*self._apis, *self._counts]
        if method != "POST" or path not in routes:
            served = f"GET /v1/models and POST {', '.join(routes)}"
            raise Unsupported(f"The proxy does not serve {method} {path!r:.80}. It serves {served}.")
        self.unsupported = None
        event = await receive()
        raw = read_json(event.get("body", b""))  # the guard has read it whole
        if path in self._counts:
            try:
                return _json(self._counts[path](raw, self._count_tokens))
            except ConfigError as error:  # such as a picture for a model that cannot see
                raise Unsupported(str(error)) from None
        api = self._apis[path]
        asked = api.read(raw)
        whole = await self._wait(api, asked, receive)
        if asked.stream:
            return b"text/event-stream", "".join(api.events(whole, asked)).encode()
        return _json(whole)

    async def _wait(self, api: Api, asked: ClientRequest, receive: Receive) -> Json:
        if self._closed:
            raise BadRequest(_ENDED)
        if len(self._waiting) >= MAX_WAITING:
            raise BadRequest(f"At most {MAX_WAITING} requests of an episode may wait at once.")
        waiting = PendingRequest(api, asked, asyncio.get_running_loop().create_future())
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


def _route(scope: Event) -> str:
    """The base URL ends in /v1, as OpenAI's clients need. Anthropic's add that once more."""
    path: str = scope["path"].rstrip("/")
    return path.removeprefix("/v1") if path.startswith("/v1/v1/") else path


def _models(name: str) -> Json:
    """The model of that name, or the list of models, with the fields that either maker's client reads."""
    id = name or MODEL
    for_openai = {"object": "model", "created": 0, "owned_by": MODEL}
    for_anthropic = {"type": "model", "created_at": "1970-01-01T00:00:00Z", "display_name": id, "lifecycle": "active"}
    model = {"id": id, **for_openai, **for_anthropic}
    return model if name else {"object": "list", "data": [model], "has_more": False, "first_id": id, "last_id": id}


def _json(value: object) -> tuple[bytes, bytes]:
    return b"application/json", json.dumps(value).encode()
