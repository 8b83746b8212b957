"""The two APIs through which an endpoint can be asked for a reply.

Everywhere else a request has the form of a chat completion's. It takes its API's form just before it is sent.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from agentgym.base.errors import ConfigError
from agentgym.models.served.replies import Reply, read_reply
from agentgym.models.served.responses_replies import read_response
from agentgym.models.served.responses_requests import write_request

_NAMES_IN_RESPONSES = {
    "max_tokens": "max_output_tokens",
    "max_completion_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
    "verbosity": "text.verbosity",
}


@dataclass(frozen=True, kw_only=True)
class Api:
    name: str
    """The value of the setting `api`."""
    route: str
    reply_name: str
    """What messages call one of its replies."""
    reply_key: str
    """A key that every reply has, even an unfinished one."""
    write: Callable[[Mapping[str, Any]], dict[str, Any]]
    read: Callable[[Any, Mapping[str, Any]], Reply | None]
    """Takes the body of a reply, and the request as it was sent."""
    other_names: Mapping[str, str] = field(default_factory=dict)
    """Its own names for fields of a chat completion's request."""
    own_fields: Mapping[str, Any] = field(default_factory=dict)
    """What it adds to each request for a reply."""
    lacks: frozenset[str] = frozenset()
    """The fields of a chat completion's request for which it has nothing."""
    lowest_limit: int = 1
    """The lowest limit on a reply's tokens that every server takes."""

    def check_extra_body(self, fields: Mapping[str, Any]) -> None:
        """Some servers pass over a field that they do not know, so one under another API's name has no effect."""
        for name, right_name in self.other_names.items():
            if name in fields:
                raise ConfigError(f"{self.route} has no field {name}. Set model.extra_body.{right_name} in its place.")


CHAT = Api(
    name="chat",
    route="/chat/completions",
    reply_name="chat completion",
    reply_key="choices",
    write=dict,
    read=lambda body, request: read_reply(body),
)
RESPONSES = Api(
    name="responses",
    route="/responses",
    reply_name="reply of the Responses API",
    reply_key="output",
    write=write_request,
    read=read_response,
    other_names=_NAMES_IN_RESPONSES,
    # Episodes branch, and are resumed days later, so each request holds the whole conversation.
    own_fields={"store": False, "include": ["reasoning.encrypted_content"]},
    lacks=frozenset({"seed", "stop"}),
    lowest_limit=16,
)


def split_route(url: str) -> tuple[str, Api | None]:
    """The base URL, and the API whose route the URL ends in."""
    for api in (CHAT, RESPONSES):
        if url.endswith(api.route):
            return url.removesuffix(api.route), api
    return url, None


def choose_api(name: str | None, of_url: Api | None) -> Api:
    if of_url and name not in (None, of_url.name):
        raise ConfigError(f'The URL ends in {of_url.route}, but model.api is "{name}". Take one of them out.')
    return of_url or (RESPONSES if name == RESPONSES.name else CHAT)
