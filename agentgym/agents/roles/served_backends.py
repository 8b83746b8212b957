"""Named models on a server: any OpenAI-compatible endpoint, and vLLM, which can do more."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from agentgym.agents.agent import Agent
from agentgym.agents.endpoint_agent import EndpointAgent, request_messages
from agentgym.agents.roles.backend import Answer, Backend
from agentgym.base.concurrency import gather
from agentgym.base.errors import ConfigError, InfrastructureError, describe
from agentgym.core.batch import FloatArray
from agentgym.core.images.tokens import has_images
from agentgym.core.messages import Message, Schema
from agentgym.core.tree import Usage
from agentgym.models.served.apis import CHAT, RESPONSES
from agentgym.models.served.endpoint import Endpoint
from agentgym.models.served.replies import cached_tokens
from agentgym.models.served.responses_replies import chat_usage, first_token_alternatives
from agentgym.models.token_rows import TokenRow

_MOST_ALTERNATIVES = 20  # OpenAI's limit, and vLLM's default one
_REQUESTS_AT_ONCE = 64


class EndpointBackend(Backend):
    kind = "a chat endpoint"

    def __init__(self, table: Mapping[str, Any]) -> None:
        self._endpoint = Endpoint(table)

    def agent(self, temperature: float) -> Agent:
        return EndpointAgent(self._endpoint, temperature)

    async def weigh(self, messages: Sequence[Message], labels: Sequence[str]) -> Answer[FloatArray]:
        """A server shows only its likeliest first tokens. One counts for a label if it begins that label alone."""
        first_tokens = await self._likeliest_first_tokens(messages)
        logprobs = np.full(len(labels), -np.inf)
        with _reading("log-probs"):
            for alternative in first_tokens.value:
                token = alternative["token"].strip()
                whole = [index for index, label in enumerate(labels) if label.strip() == token]
                begun = whole or [index for index, label in enumerate(labels) if label.strip().startswith(token)]
                if token and len(begun) == 1:
                    logprobs[begun] = np.logaddexp(logprobs[begun], alternative["logprob"])
        if np.isinf(logprobs).all():
            raise InfrastructureError(f"None of its {_MOST_ALTERNATIVES} likeliest first tokens begins a label.")
        return Answer(logprobs, first_tokens.usage, first_tokens.cached_tokens)

    async def _likeliest_first_tokens(self, messages: Sequence[Message]) -> Answer[Any]:
        api = self._endpoint.api
        body = {"max_tokens": api.lowest_limit, "temperature": 1, "top_logprobs": _MOST_ALTERNATIVES}
        if api is RESPONSES:
            asking = {"store": False, "include": ["message.output_text.logprobs"]}
            reply = await self._post_messages(RESPONSES.route, messages, (), body | asking)
            with _reading("log-probs through the Responses API"):
                alternatives = first_token_alternatives(reply)
            reply = {"usage": chat_usage(reply.get("usage"))}
        else:
            reply = await self._post_messages(CHAT.route, messages, (), body | {"logprobs": True})
            with _reading("log-probs"):
                alternatives = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        return Answer(alternatives, _usage(reply), cached_tokens(reply.get("usage")))

    async def embed(self, texts: Sequence[str]) -> Answer[FloatArray]:
        reply = await self._endpoint.post("/embeddings", {"input": list(texts)})
        with _reading("a vector for each text"):
            by_index = {item["index"]: item["embedding"] for item in reply["data"]}
            return Answer(np.array([by_index[index] for index in range(len(texts))], dtype=np.float64), _usage(reply))

    async def _post_messages(
        self,
        route: str,
        messages: Sequence[Message],
        tools: Sequence[Schema],
        body: Mapping[str, Any],
        *,
        at_root: bool = False,
    ) -> dict[str, Any]:
        async def ask(with_pictures: bool) -> dict[str, Any]:
            request = {"messages": request_messages(messages, tools, with_pictures), **body}
            return await self._endpoint.post(route, request, at_root=at_root)

        return await self._endpoint.with_pictures_or_words(messages, ask)


class VllmBackend(EndpointBackend):
    kind = "a vLLM server"

    async def score(self, rows: Sequence[TokenRow], temperature: float) -> Answer[list[FloatArray]]:
        if temperature != 1:
            raise ConfigError("vLLM scores given tokens only at temperature 1.")
        prompts = [_prompts(row) for row in rows]
        if any(has_images(prompt) for own in prompts for prompt in own):
            raise ConfigError("A vLLM server cannot score tokens that follow a picture. Give this role a local model.")
        distinct = list(dict.fromkeys(prompt for own in prompts for prompt in own))
        scored: dict[tuple[int, ...], list[float]] = {}
        waiting = iter(distinct)

        async def work() -> None:
            for prompt in waiting:
                scored[prompt] = await self._prompt_logprobs(prompt)

        await gather([work() for _ in range(_REQUESTS_AT_ONCE)])
        logprobs = [
            np.array([scored[own[path]][position] for path, position in row.places])
            for row, own in zip(rows, prompts, strict=True)
        ]
        return Answer(logprobs, Usage(sum(map(len, distinct)), 0))

    async def _prompt_logprobs(self, prompt: Sequence[int]) -> list[float]:
        """The log-prob of each token but the first."""
        reply = await self._endpoint.post(
            "/completions", {"prompt": list(prompt), "max_tokens": 1, "prompt_logprobs": 0}
        )
        with _reading("a log-prob for each token of the prompt"):
            entries = zip(prompt[1:], reply["choices"][0]["prompt_logprobs"][1:], strict=True)
            return [float(entry[str(token)]["logprob"]) for token, entry in entries]

    async def scalar(self, messages: Sequence[Message], tools: Sequence[Schema]) -> Answer[float]:
        reply = await self._post_messages("/classify", messages, tools, {"use_activation": False}, at_root=True)
        with _reading("one number"):
            [number] = reply["data"][0]["probs"]
            return Answer(float(number), _usage(reply))

    async def tokenize(self, text: str) -> list[int]:
        reply = await self._endpoint.post("/tokenize", {"prompt": text, "add_special_tokens": False}, at_root=True)
        with _reading("tokens"):
            return list(reply["tokens"])


def _prompts(row: TokenRow) -> list[tuple[int, ...]]:
    """Each path with the last token that it predicts."""
    last_tokens = {path: token for (path, _), token in zip(row.places, row.tokens, strict=True)}
    return [(*path, last_tokens[number]) for number, path in enumerate(row.paths)]


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ConfigError(f"Its server did not return {what} ({describe(error)}). Check what it serves.") from error


def _usage(reply: Mapping[str, Any]) -> Usage:
    counts = reply.get("usage") or {}
    return Usage(counts.get("prompt_tokens") or 0, counts.get("completion_tokens") or 0)
