"""The model of a verifiers run as an agent. How it is sampled is that run's business, so no request says."""

from dataclasses import replace
from typing import Any

import openai
import verifiers.v1 as vf
from verifiers.v1.harnesses.utils.compaction import is_context_overflow

from agentgym.agents.endpoint_agent import request_messages
from agentgym.agents.text_agent import TextAgent
from agentgym.base.errors import InfrastructureError
from agentgym.chat.formats import attempts_a_call
from agentgym.core.messages import Message
from agentgym.core.tree import Node
from agentgym.gym.env import Env
from agentgym.models.served.endpoint import ContextFull
from agentgym.models.served.replies import UNREADABLE_CALL, read_reply


class TheirModel(TextAgent):
    """It plays one episode."""

    remote = True

    def __init__(self, client: openai.AsyncOpenAI, model: str, trace: vf.Trace) -> None:
        self._client = client
        self._model = model
        self._trace = trace
        self._as_received: dict[Node, dict[str, Any]] = {}

    async def act(self, context: Node, env: Env, seed: int, max_tokens: int) -> Node:
        body = await self._ask(context, env)
        reply = read_reply(body)
        if reply is None:
            raise InfrastructureError(f"The model's endpoint gave no reply: {body!r:.200}")
        calls = reply.calls
        if env.tools and not calls and attempts_a_call(reply.text, env.tools):
            calls = (UNREADABLE_CALL,)  # the server could not parse it
        message = Message.from_action(Message("assistant", reply.text.strip(), calls, reply.reasoning))
        action = Node(context, "action", (message,), message.text, stop_reason=reply.stop_reason)
        received = body["choices"][0]["message"]
        if len(received.get("tool_calls") or ()) == len(calls):  # or else a result would answer no call
            self._as_received[action] = {"content": ""} | {k: v for k, v in received.items() if v is not None}
        return action

    async def _ask(self, context: Node, env: Env) -> Any:
        request: dict[str, Any] = {"model": self._model, "messages": self._messages(context, env)}
        if env.tools:
            request["tools"] = list(env.tools)
        try:
            response = await self._client.chat.completions.with_raw_response.create(**request)
        except openai.APIStatusError as error:
            if self._trace.stop_condition or is_context_overflow(error):
                raise ContextFull(str(error)) from error  # the episode ends at a limit, and keeps its turn rewards
            raise
        return response.http_response.json()

    def _messages(self, context: Node, env: Env) -> list[dict[str, Any]]:
        """Replies go back exactly as they came, since verifiers starts a new branch at one that differs."""
        messages = []
        replies = []
        for node in context.path():
            for message in node.messages:
                if message.role == "assistant":
                    replies.append(self._as_received.get(node))
                answers_calls = node.kind == "observation" and message.role == "user"
                messages.append(replace(message, role="tool") if answers_calls else message)
        entries = request_messages(messages, env.tools)
        places = [place for place, entry in enumerate(entries) if entry["role"] == "assistant"]
        for place, received in zip(places, replies, strict=True):
            entries[place] = received or entries[place]
        return entries
