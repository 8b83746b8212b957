"""Replies from an OpenAI-compatible server, through chat completions or the Responses API."""

import logging
import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

import httpx
from pydantic import Field, NonNegativeInt, PositiveFloat

from agentgym.base.errors import ConfigError, InfrastructureError, describe
from agentgym.base.settings import Settings
from agentgym.core.messages import Message, needs_eyes
from agentgym.models.served import pictures
from agentgym.models.served.adjustments import Adjustments
from agentgym.models.served.apis import CHAT, RESPONSES, Api, choose_api, split_route
from agentgym.models.served.failures import Failure, read_body
from agentgym.models.served.http import Unavailable, send, with_retries
from agentgym.models.served.replies import Reply

T = TypeVar("T")

_log = logging.getLogger("agentgym")
_DEFAULT_KEY_VARIABLE = "OPENAI_API_KEY"
_CONNECT_SECONDS = 10.0
_SHORTEST_REPLY = 8
_GREETING = [{"role": "user", "content": "Hi"}]
# OpenAI may answer with this error, and not with an empty reply, when reasoning has used up all the tokens.
_SPENT_ON_REASONING = "model output limit was reached"


class EndpointSettings(Settings):
    name: str
    """The base URL, such as http://localhost:8000/v1."""
    model: Annotated[str, Field(min_length=1)]
    """The server's name for the model."""
    api: Literal["chat", "responses"] | None = None
    """Chat completions or the Responses API. The default is "chat", unless the URL ends in /responses."""
    api_key_env: str = _DEFAULT_KEY_VARIABLE
    """The environment variable that holds the key."""
    tool_format: Literal["native", "compact"] = "native"
    """"compact" describes the tools in the prompt, for a model whose template has none."""
    timeout: PositiveFloat = 300.0
    """Seconds that each try of a request may take, from its start to the end of the reply."""
    retries: NonNegativeInt = 6
    extra_body: dict[str, Any] = Field(default_factory=dict)
    """Fields to add to every request. One that is None is left out."""


class ContextFull(InfrastructureError):
    """The conversation leaves the model no room for a reply."""


def is_url(name: object) -> bool:
    return isinstance(name, str) and "://" in name


class Endpoint:
    """A refusal that every request would meet is a `ConfigError`. No error's text holds the key."""

    def __init__(self, table: Mapping[str, Any]) -> None:
        self.url, api_of_url = split_route(_checked_url(table["name"]))
        if table.get("model") is None:
            raise ConfigError(f"{self.url} needs the name of a model that it serves. Add --model NAME.")
        self.settings = EndpointSettings.read(table)
        self.api = choose_api(self.settings.api, api_of_url)
        self._extra_body = self.settings.extra_body
        self.api.check_extra_body(self._extra_body)
        self._key = _read_key(self.settings.api_key_env)
        self._tls = httpx.create_ssl_context()  # slow to make, so every request's client shares it
        self._adjustments = Adjustments(self.api, dropped=self.api.lacks.difference(self._extra_body))
        self._has_answered = False
        self._takes_no_pictures = False
        self._has_warned_of_pictures = False

    def check_reachable(self) -> None:
        """Any response will do, since not every server lists its models. Its body is not waited for."""
        try:
            with httpx.stream("GET", f"{self.url}/models", verify=self._tls, timeout=_CONNECT_SECONDS):
                return
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            raise ConfigError(
                f"{self.url} cannot be reached ({describe(error)}). Check the URL, and that the server is up."
            ) from None
        except httpx.RequestError:
            return  # it is there, and busy

    async def with_pictures_or_words(self, messages: Sequence[Message], ask: Callable[[bool], Awaitable[T]]) -> T:
        """`ask(True)` sends the messages with their pictures, and `ask(False)` without.

        The second is used only if the server refuses the first, and words stand in for every picture.
        """
        if any(map(needs_eyes, messages)):
            return await ask(True)
        if self._takes_no_pictures:
            return await ask(False)
        try:
            return await ask(True)
        except (pictures.TakesNoPictures, pictures.PicturesRefused) as error:
            self._takes_no_pictures |= isinstance(error, pictures.TakesNoPictures)
            if not self._has_warned_of_pictures:
                self._has_warned_of_pictures = True
                _log.warning("%s Meanwhile it is sent the words that stand for refused pictures.", error)
        return await ask(False)

    async def complete(self, body: Mapping[str, Any], seed: int, max_tokens: int) -> Reply:
        """Raises `ContextFull` if the messages are too long."""
        fields = {"model": self.settings.model, **body, "max_tokens": max_tokens, "seed": seed % 2**31}
        request = _without_nones({**fields, **self.api.own_fields})
        outcome = await self._negotiate(request)
        if isinstance(outcome, Reply):
            return outcome
        # Whether the settings or this one conversation is at fault shows when a plain one is sent in its place.
        if not (outcome.bad_key or outcome.out_of_quota):
            outcome_of_greeting = await self._negotiate(request | {"messages": _GREETING})
            if isinstance(outcome_of_greeting, Reply):
                if pictures.holds_pictures(request):
                    with_picture = await self._negotiate(request | {"messages": pictures.greeting_with_picture()})
                    raise self._refusal_of_pictures(outcome, takes_one=isinstance(with_picture, Reply))
                raise InfrastructureError(f"{self.url} answered {self._without_key(str(outcome))}")
            outcome = outcome_of_greeting
        raise ConfigError(self._explain(outcome, has_tools="tools" in request))

    async def post(self, route: str, body: Mapping[str, Any], *, at_root: bool = False) -> dict[str, Any]:
        """The reply of another route under the base URL, or with `at_root` of one beside /v1.

        A body for the API's own route has the form of a chat completion's request.
        """
        url = (self.url.removesuffix("/v1") if at_root else self.url) + route
        request = _without_nones({"model": self.settings.model, **body})

        async def post_with(**changes: Any) -> tuple[httpx.Response, Failure | None]:
            changed = request | changes
            written = self.api.write(changed) if route == self.api.route else changed
            sent = _without_nones(written | self._extra_body)
            return await self._with_retries(url, lambda client: send(client, url, sent))

        response, failure = await post_with()
        if failure and failure.too_long:
            raise ContextFull(f"The text is too long for {self.settings.model}.")
        if failure and (failure.bad_key or failure.out_of_quota):
            raise ConfigError(self._explain(failure, has_tools=False))
        if failure and pictures.holds_pictures(request):
            _, failure_of_greeting = await post_with(messages=_GREETING)
            if not failure_of_greeting:
                _, failure_with_picture = await post_with(messages=pictures.greeting_with_picture())
                raise self._refusal_of_pictures(failure, takes_one=not failure_with_picture)
        if failure:
            raise ConfigError(f"{url} answered {self._without_key(str(failure)).rstrip('.')}. Check what it serves.")
        reply = read_body(response)
        if not isinstance(reply, dict):
            raise InfrastructureError(f"{url} answered with no JSON object.")
        return reply

    async def _negotiate(self, request: dict[str, Any]) -> Reply | Failure:
        """Send a request, and change it for as long as the server's refusals say how."""
        chosen = self._extra_body
        known = adjustments = self._adjustments
        while True:
            outcome = await self._post(_without_nones(adjustments.apply(request) | chosen))
            if isinstance(outcome, Reply):
                break
            if outcome.too_long:
                if request["max_tokens"] <= max(_SHORTEST_REPLY, self.api.lowest_limit):
                    raise ContextFull(f"The conversation is too long for {self.settings.model}.")
                # Some servers refuse a prompt that fits if the longest reply would not.
                request = request | {"max_tokens": max(request["max_tokens"] // 2, self.api.lowest_limit)}
            elif more := adjustments.after(outcome, request, chosen):
                adjustments = more
            else:
                return outcome
        if adjustments != known:
            self._remember(adjustments)
        return replace(outcome, dropped_fields=adjustments.left_out(request))

    def _remember(self, adjustments: Adjustments) -> None:
        """Only changes that led to a reply are kept, since a refusal may name a field by chance."""
        for name in sorted(adjustments.dropped - self._adjustments.dropped):
            _log.warning("%s refused %s for %s, so requests now go without it.", self.url, name, self.settings.model)
        self._adjustments = adjustments

    async def _post(self, body: Mapping[str, Any]) -> Reply | Failure:
        """The first outcome that another try would not change."""
        url = self.url + self.api.route
        return await self._with_retries(url, lambda client: self._try_once(client, url, body))

    async def _with_retries(self, url: str, try_once: Callable[[httpx.AsyncClient], Awaitable[T]]) -> T:
        retries = self.settings.retries
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        timeout = httpx.Timeout(self.settings.timeout, connect=min(self.settings.timeout, _CONNECT_SECONDS))
        # A client of its own, since a judge is called from any event loop and is never closed.
        async with httpx.AsyncClient(headers=headers, timeout=timeout, verify=self._tls) as client:
            try:
                return await with_retries(lambda: try_once(client), retries)
            except Unavailable as error:
                how_often = f" {retries + 1} times" if retries else ""
                raise InfrastructureError(self._without_key(f"{url} failed{how_often}: {error}")) from None

    async def _try_once(self, client: httpx.AsyncClient, url: str, body: Mapping[str, Any]) -> Reply | Failure:
        """Once the URL has given a reply it is known to be right, so a page that is not the model's is an outage."""
        response, failure = await send(client, url, body)
        if failure is None:
            if reply := self.api.read(read_body(response), body):
                self._has_answered = True
                return reply
            text = " ".join(response.text.split())
            failure = Failure(response.status_code, f"with no {self.api.reply_name}: {text!r}")
            if self._has_answered or _is_unfinished_reply(response, self.api):
                raise Unavailable(str(failure))
        elif _SPENT_ON_REASONING in failure.message:
            return Reply(stop_reason="length")
        elif failure.takes_no_pictures:
            return failure
        elif self._has_answered and (failure.status in (404, 405) or response.is_redirect):
            raise Unavailable(str(failure))
        return failure

    def _refusal_of_pictures(self, failure: Failure, *, takes_one: bool) -> Exception:
        """For a server that answers a plain greeting. `takes_one` is whether it answers one with a picture too."""
        answered = f"{self.url} answered {self._without_key(str(failure)).rstrip('.')}."
        if not takes_one:
            return pictures.TakesNoPictures(
                f"{self.settings.model} cannot be shown pictures: {answered} "
                "Choose a vision-language model, or have the environment show text."
            )
        if pictures.is_about_pictures(failure):
            return pictures.PicturesRefused(f"{answered} {pictures.FEWER_PICTURES}")
        return pictures.PicturesRefused(answered)

    def _explain(self, failure: Failure, *, has_tools: bool) -> str:
        """What to do about a refusal that every request would meet."""
        if failure.bad_key or (failure.status == 403 and not failure.out_of_quota):
            return self._explain_key(failure.status)
        said = failure.message.lower()
        if failure.out_of_quota:
            remedy = "The account's credit or quota is used up. Add to it, or wait until it is renewed."
        elif self.api is CHAT and "v1/responses" in said:
            remedy = 'Set model.api="responses", or end the URL in /responses.'
        elif has_tools and ("tool" if failure.invalid_request else "support tool") in said:
            remedy = 'Turn on the server\'s tool calls, or set model.tool_format="compact".'
        elif not failure.invalid_request or "unexpected endpoint" in said:
            remedy = f'Check the URL, which usually ends in /v1, and that it serves "{self.settings.model}".'
            if self.api is RESPONSES:
                remedy += " If it has no Responses API, give its base URL and leave out model.api."
        elif "max_output_tokens" in failure.text and "minimum" in said:
            remedy = f"Raise rollout.max_turn_tokens, or a judge's max_tokens, to {self.api.lowest_limit} or more."
        elif re.search(r"max_(completion_|output_)?tokens", failure.text):
            remedy = "Lower rollout.max_turn_tokens, or a judge's max_tokens."
        else:
            remedy = "Check --model. To leave out a field that it does not take, set model.extra_body.FIELD=None."
        return f"{self.url} answered {self._without_key(str(failure)).rstrip('.')}. {remedy}"

    def _explain_key(self, status: int) -> str:
        """The server's message is not quoted, since it often holds a part of the key."""
        variable = self.settings.api_key_env
        problem = f"the key in ${variable}" if self._key else f"a request with no key, and ${variable} is not set"
        return (
            f"{self.url} refused {problem} ({status}). Set that variable to a key that may use "
            f"{self.settings.model}, or name another variable with model.api_key_env."
        )

    def _without_key(self, text: str) -> str:
        """A quoted reply may have been cut inside the key, so its start is enough."""
        return re.sub(rf"(?<![A-Za-z]){re.escape(self._key[:8])}\S*", "[key]", text) if self._key else text


def _checked_url(text: str) -> str:
    """The text is never quoted, in case it holds a key."""
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 2**16:
        raise ConfigError("The endpoint's URL cannot be read. Write it as in http://localhost:8000/v1.")
    if url.userinfo or url.query or url.fragment:
        raise ConfigError(
            "The endpoint's URL is stored with the results, so it may not have a user, a password, a ? or a #. "
            f"Take that part out, and put the key in ${_DEFAULT_KEY_VARIABLE}."
        )
    return str(url).rstrip("/?#")


def _read_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not key and variable != _DEFAULT_KEY_VARIABLE:  # not quoted, since it may be the key itself
        raise ConfigError("model.api_key_env names no variable that is set. Give the variable's name, not the key.")
    if not re.fullmatch(r"[!-~]*", key):
        raise ConfigError(f"${variable} holds a space or a character that no key has. Set it to the key alone.")
    return key


def _without_nones(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _is_unfinished_reply(response: httpx.Response, api: Api) -> bool:
    """Whether a response with no reply came from a model all the same: it has blank lines only, or breaks off."""
    body = read_body(response)
    if body is None:
        return response.text.lstrip()[:1] in ("", "{")
    return isinstance(body, dict) and api.reply_key in body
