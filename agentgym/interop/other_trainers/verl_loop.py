"""The agent loop that verl's workers run: our collector plays the episode, and verl's server samples the tokens.

verl's tools cannot stand in for an environment, because it makes and releases a tool for every call and shows none of
them the final answer. verl imports this module by the name in `agent_loop.yaml`, and nothing of ours does.
"""

import asyncio
import functools
import json
import uuid
from typing import Any

from verl.experimental.agent_loop import AgentLoopBase, AgentLoopOutput

from agentgym.agents.model_agent import ModelAgent
from agentgym.base.errors import ConfigError, InfrastructureError
from agentgym.chat.chat import Chat
from agentgym.core.completion import Completion
from agentgym.core.tree import Episode, Node
from agentgym.interop.other_trainers.lent_env import LentEnv
from agentgym.models.policy import Request
from agentgym.models.served.endpoint import ContextFull
from agentgym.rollout.runner import TaskRunner
from agentgym.rollout.settings import RolloutSettings


class _ServerPolicy:
    """Samples the replies of one episode. With the observations between them, they must fit in `response_length`."""

    def __init__(self, server: Any, sampling: dict[str, Any], response_length: int) -> None:
        self._server = server
        self._sampling = sampling
        self._response_length = response_length
        self._request_id = uuid.uuid4().hex  # verl keeps the requests that share one on the same server
        self._limit: int | None = None
        self.outputs: list[Any] = []

    async def generate(self, request: Request) -> Completion:
        if self._limit is None:
            self._limit = len(request.tokens) + self._response_length
        room = min(request.max_tokens, self._limit - len(request.tokens))
        if room < 1:
            raise ContextFull("The episode has filled verl's response_length.")
        sampling = self._sampling | {"max_tokens": room, "stop_token_ids": sorted(request.stop_ids)}
        output = await self._server.generate(
            request_id=self._request_id, prompt_ids=list(request.tokens), sampling_params=sampling
        )
        if not output.token_ids or output.stop_reason in ("aborted", "abort"):  # vLLM's word, and SGLang's
            raise InfrastructureError("verl's server gave up a request.")
        self.outputs.append(output)
        has_stopped = output.token_ids[-1] in request.stop_ids
        return Completion(tuple(output.token_ids), tuple(output.log_probs or ()), "stop" if has_stopped else "length")


class EnvLoop(AgentLoopBase):  # type: ignore[misc]
    """verl makes one of these for each episode."""

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        extra_info = row["extra_info"]
        options = json.loads(extra_info["agentgym"])
        lent = _load_env(extra_info["agentgym"])
        prompt_length = self.rollout_config.prompt_length
        response_length = self.rollout_config.response_length
        limits = {"max_turn_tokens": response_length, "max_context_tokens": prompt_length + response_length}
        settings = RolloutSettings.read(limits | options["rollout"])

        template_options = json.dumps(dict(self.apply_chat_template_kwargs))
        chat = _load_chat(self.tokenizer, options["tool_format"], template_options)
        policy = _ServerPolicy(self.server_manager, sampling_params, response_length)
        agent = ModelAgent(chat, policy, remote=True)
        setup = lent.task_setup(agent, settings, extra_info["task"], int(extra_info["seed"]))
        with lent.in_play():
            episode = await TaskRunner(setup, asyncio.Semaphore()).run("0")

        lent.check_has_one_seat(setup.seating)
        if episode.prompt is not None and episode.prompt.length > prompt_length:
            raise ConfigError(
                f"The prompt of task {setup.task} has {episode.prompt.length} tokens with its tools and examples. "
                f"Raise data.max_prompt_length, which is {prompt_length}."
            )
        if episode.error or not episode.turns:
            reason = episode.error or "it ended before the first reply"
            raise InfrastructureError(f"Task {setup.task} of {lent.info.name} failed: {reason}")
        path = episode.turns[-1].action.path()
        if not all(turn.action in path for turn in episode.turns):
            raise lent.refusal("rewrites the conversation or changes its tools during an episode")
        return _as_output(episode, path, policy.outputs[-len(episode.turns) :])


def _as_output(episode: Episode, path: list[Node], outputs: list[Any]) -> AgentLoopOutput:
    """`path` leads from the prompt to the last action, and `outputs` has the server's answer for each action."""
    tokens: list[int] = []
    mask: list[int] = []
    logprobs: list[float] = []
    for node in path[1:]:
        tokens += node.tokens
        mask += [int(node.kind == "action")] * len(node.tokens)
        logprobs += node.logprobs or [0.0] * len(node.tokens)

    # verl measures staleness from the versions of the weights that sampled the first reply and the last.
    extra_fields = dict(outputs[0].extra_fields)
    extra_fields["max_global_steps"] = outputs[-1].extra_fields.get("max_global_steps")
    extra_fields["reward_extra_info"] = {"acc": float(episode.success)}
    extra_fields["turn_scores"] = []
    extra_fields["tool_rewards"] = [turn.reward for turn in episode.turns]
    metrics = {
        "generate_sequences": sum(turn.policy_seconds for turn in episode.turns),
        "tool_calls": sum(turn.env_seconds for turn in episode.turns),
    }
    return AgentLoopOutput(
        prompt_ids=list(path[0].tokens),
        response_ids=tokens,
        response_mask=mask,
        response_logprobs=logprobs if outputs[0].log_probs else None,
        routed_experts=outputs[-1].routed_experts,
        multi_modal_data={},
        reward_score=episode.reward,
        num_turns=len(path),
        metrics=metrics,
        extra_fields=extra_fields,
    )


@functools.cache
def _load_env(settings: str) -> LentEnv:
    """A worker reads an environment's tasks and loads its models once."""
    options = json.loads(settings)
    return LentEnv("verl", options["env"], options["env_options"], options["models"])


@functools.cache
def _load_chat(tokenizer: Any, tool_format: str, template_options: str) -> Chat:
    return Chat(tokenizer, tool_format=tool_format, template_options=json.loads(template_options))
