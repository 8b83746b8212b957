"""Samples from vLLM servers: ids in, ids and log-probs out."""

import asyncio
import contextlib
import logging
import os
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import httpx

from agentgym.base.concurrency import gather
from agentgym.base.errors import InfrastructureError
from agentgym.core.completion import Completion
from agentgym.models.gate import Gate
from agentgym.models.policy import Request
from agentgym.models.served.http import Unavailable, with_retries
from agentgym.models.served.vllm_pictures import PictureWriter
from agentgym.models.served.vllm_server import VllmServer, Weights
from agentgym.models.settings import EngineSettings

T = TypeVar("T")

_log = logging.getLogger("agentgym")
_REMEMBERED_TREES = 65_536


class VllmPolicy:
    """Spreads requests over the servers, and keeps all of them on the newest weights."""

    def __init__(
        self, settings: EngineSettings, decode: Callable[[Sequence[int]], str], pictures: PictureWriter | None = None
    ) -> None:
        key = os.environ.get("VLLM_API_KEY")
        self._client = httpx.AsyncClient(
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=httpx.Timeout(settings.timeout, connect=min(settings.timeout, 10)),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),  # under the server's 5 s
        )
        self.servers = [VllmServer(url, self._client, pictures) for url in settings.urls]
        self._retries = settings.retries
        self._decode = decode
        self._homes: OrderedDict[int, VllmServer] = OrderedDict()
        self._away: set[VllmServer] = set()
        self._gate = Gate()
        self._weights: Weights | None = None
        self._in_flight: Counter[Weights | None] = Counter()
        self.published: list[Weights] = []
        """The newest, and older ones that a reply in flight may still need."""

    @property
    def present(self) -> list[VllmServer]:
        """The servers that answered when they were last asked."""
        return [server for server in self.servers if server not in self._away]

    async def with_retries(self, call: Callable[[], Awaitable[T]], retries: int | None = None) -> T:
        """Call again while a server is unavailable, by default `engine.retries` times."""
        if retries is None:
            retries = self._retries
        try:
            return await with_retries(call, retries)
        except Unavailable as error:
            raise InfrastructureError(f"{error} (tried {retries + 1} times)") from error

    async def generate(self, request: Request) -> Completion:
        completion = await self.with_retries(lambda: self._generate_once(request))
        return self._cut_at_stop(request, completion)

    async def _generate_once(self, request: Request) -> Completion:
        async with self._gate.passing():
            server = self._home(request.tree)
            weights = self._weights
            self._in_flight[weights] += 1
            try:
                completion = await server.complete(request, weights)
            except Unavailable:
                self._away.add(server)
                raise
            finally:
                self._in_flight[weights] -= 1
            self._away.discard(server)
            return completion

    def _home(self, tree: int) -> VllmServer:
        """A tree stays on the server that has its prefix cached, unless that one is away."""
        if self._away.issuperset(self.servers):
            self._away.clear()
        server = self._homes.pop(tree, None)
        if server is None or server in self._away:
            server = min(self.servers, key=lambda server: (server in self._away, server.load))
            self.servers.remove(server)
            self.servers.append(server)  # so that idle servers take turns
        self._homes[tree] = server
        if len(self._homes) > _REMEMBERED_TREES:
            self._homes.popitem(last=False)
        return server

    def _cut_at_stop(self, request: Request, completion: Completion) -> Completion:
        """The server does not see a stop string that began before the first token that it sampled."""
        if not (request.begun and request.stop_strings):
            return completion
        longest = max(len(text.encode()) for text in request.stop_strings)  # a token is at least a byte
        before = request.tokens[-min(request.begun, longest) :]
        for count in range(1, min(longest, len(completion.tokens)) + 1):
            tokens = completion.tokens[:count]
            text = self._decode([*before, *tokens])
            if any(stop in text for stop in request.stop_strings):
                return replace(completion, tokens=tokens, logprobs=completion.logprobs[:count], stop_reason="stop")
        return completion

    async def publish(self, weights: Weights) -> list[Weights]:
        """Sample from these weights from now on. Returns those that are no longer needed.

        An adapter is loaded beside the one in use, so nothing waits. A server that is away gets them once it is back.
        """
        async with contextlib.nullcontext() if weights.adapter else self._gate.shut():
            self.published.append(weights)
            await self.with_retries(lambda: self._offer(weights))
            self._weights = weights
        unneeded = [old for old in self.published[:-1] if not self._in_flight[old]]
        await self._drop(unneeded)
        return unneeded

    async def _offer(self, weights: Weights) -> None:
        """Have every server load the weights. It is enough that one does."""

        async def offer(server: VllmServer) -> Unavailable | None:
            try:
                if server in self._away:
                    await server.check_alive()
                await server.hold(weights)
            except Unavailable as error:
                return error
            return None

        servers = list(self.servers)
        errors = await gather([offer(server) for server in servers])
        problems = {server: error for server, error in zip(servers, errors, strict=True) if error}
        if len(problems) == len(servers):
            raise problems[servers[0]]
        for server in problems.keys() - self._away:
            _log.warning("%s The other servers go on without it.", problems[server])
        self._away = set(problems)

    async def _drop(self, unneeded: list[Weights]) -> None:
        await asyncio.gather(*(server.drop(weights) for server in self.present for weights in unneeded))
        for weights in unneeded:
            self.published.remove(weights)
            del self._in_flight[weights]

    async def aclose(self) -> None:
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(5):
                    await self._drop(list(self.published))
        finally:
            await self._client.aclose()
