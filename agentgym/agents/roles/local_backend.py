"""A named model that runs in this process."""

import asyncio
import concurrent.futures
import queue
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import torch

from agentgym.agents.agent import Agent
from agentgym.agents.model_agent import ModelAgent
from agentgym.agents.roles.backend import Answer, Backend
from agentgym.base.errors import ConfigError, InfrastructureError, describe
from agentgym.core.batch import FloatArray
from agentgym.core.images.tokens import model_inputs
from agentgym.core.messages import Message, Schema
from agentgym.core.tree import Node, Usage
from agentgym.models.local.loading import LocalModel
from agentgym.models.local.policy import LocalPolicy
from agentgym.models.local.scoring.walk import Scorer, Wanted
from agentgym.models.policy import Policy
from agentgym.models.token_rows import TokenRow, continuation_row

Output = Literal["logp", "entropy", "head", "hidden"]


@dataclass(frozen=True)
class _Job:
    rows: Sequence[TokenRow]
    output: Output
    temperature: float
    future: concurrent.futures.Future[list[FloatArray]] = field(default_factory=concurrent.futures.Future)


class LocalBackend(Backend):
    """Requests that wait at the same time go through the model as one tree, so what they share is computed once.

    Args:
        sampler: What writes its replies, if that is not the model's own policy.
    """

    kind = "a local model"
    local: LocalModel

    def __init__(self, local: LocalModel, sampler: Policy | None = None) -> None:
        self.local = local
        self._sampler = sampler or local.policy
        self._waiting: queue.SimpleQueue[_Job] = queue.SimpleQueue()
        self._is_alone = False

    def sample_alone(self) -> None:
        """Take one request at a time from now on, so that a reply does not depend on what else is asked."""
        policy = LocalPolicy(self.local.model, self.local.chat.template.decode, solo=True)
        self.local = replace(self.local, policy=policy)
        self._sampler = policy
        self._is_alone = True

    def agent(self, temperature: float) -> Agent:
        return ModelAgent(self.local.chat, self._sampler, self.local.model.context_length, temperature)

    async def score(self, rows: Sequence[TokenRow], temperature: float) -> Answer[list[FloatArray]]:
        return Answer(await self._run(rows, "logp", temperature), _usage(rows))

    async def entropy(self, rows: Sequence[TokenRow], temperature: float) -> Answer[list[FloatArray]]:
        return Answer(await self._run(rows, "entropy", temperature), _usage(rows))

    async def weigh(self, messages: Sequence[Message], labels: Sequence[str]) -> Answer[FloatArray]:
        template = self.local.chat.template
        prompt = model_inputs(self.local.chat.prompt(messages, ()))
        rows = [continuation_row(prompt, list(template.encode(template.escape(label))[0])) for label in labels]
        logprobs = await self._run(rows, "logp")
        return Answer(np.array([each.sum() for each in logprobs]), Usage(len(prompt), 0))

    async def nodes(self, messages: Sequence[Message], tools: Sequence[Schema], after: Node | None) -> list[Node]:
        if after is None:
            return self.local.chat.conversation(messages, tools)
        if not messages or messages[0].role != "assistant" or after.kind == "action":
            raise ConfigError("The messages after a prompt or an observation must begin with the assistant's reply.")
        return self.local.chat.continued(after, messages, tools or after.path()[0].tools)

    async def scalar(self, messages: Sequence[Message], tools: Sequence[Schema]) -> Answer[float]:
        """The head reads the state before the last reply's end of turn, as it does in training."""
        if self.local.model.head is None:
            raise ConfigError('It has no head to give a scalar with. Train one with the preset "reward-model".')
        tokens = model_inputs(self.local.chat.conversation(messages, tools)[-1])
        rows = [continuation_row(tokens[:-1], tokens[-1:])]
        [outputs] = await self._run(rows, "head")
        return Answer(float(outputs[-1, 0]), _usage(rows))

    async def embed(self, texts: Sequence[str]) -> Answer[FloatArray]:
        template = self.local.chat.template
        encoded = [list(template.encode(template.escape(text))[0]) for text in texts]
        # One more token is asked for than the text has, so that the state after its last token is among the outputs.
        rows = [continuation_row(tokens[:1], [*tokens[1:], 0]) for tokens in encoded]
        states = await self._run(rows, "hidden")
        return Answer(np.stack([each.mean(0) for each in states]), _usage(rows))

    async def _run(self, rows: Sequence[TokenRow], output: Output, temperature: float = 1.0) -> list[FloatArray]:
        limit = self.local.model.context_length
        longest = max((len(path) for row in rows for path in row.paths), default=0)
        if limit and longest > limit:
            raise InfrastructureError(f"The model reads at most {limit} tokens, and this is {longest}.")
        job = _Job(rows, output, temperature)
        self._waiting.put(job)
        await asyncio.sleep(0)  # so that the requests that are made together are served together
        self.local.policy.submit(self._serve)
        return await asyncio.wrap_future(job.future)

    def _serve(self) -> None:
        alike: dict[tuple[Output, float], list[_Job]] = defaultdict(list)
        while not self._waiting.empty():
            job = self._waiting.get()
            if job.future.set_running_or_notify_cancel():
                alike[job.output, job.temperature].append(job)
        together = list(alike.values())
        # Which requests wait together depends on timing, and a shared pass rounds differently.
        for jobs in [[job] for group in together for job in group] if self._is_alone else together:
            output = jobs[0].output
            temperature = jobs[0].temperature
            try:
                found = self._compute([row for job in jobs for row in job.rows], output, temperature)
            except Exception as error:
                for job in jobs:
                    job.future.set_exception(InfrastructureError(f"The model failed: {describe(error)}"))
                continue
            for job in jobs:
                job.future.set_result([found.get(row, np.zeros(0)) for row in job.rows])

    def _compute(self, rows: list[TokenRow], output: Output, temperature: float) -> dict[TokenRow, FloatArray]:
        model = self.local.model
        heads = {"head": model.head, "hidden": torch.nn.Identity()}
        wanted = Wanted(head=heads.get(output), logits=output not in heads)
        scorer = Scorer(temperature)
        found: dict[TokenRow, FloatArray] = {}
        for group, scores in scorer.scores(model, scorer.pack(model, rows), wanted):
            lines = (scores.outputs if output in heads else getattr(scores, output)).cpu().double().numpy()
            found |= {row: line[: len(row.tokens)] for row, line in zip(group, lines, strict=True)}
        return found


def _usage(rows: Sequence[TokenRow]) -> Usage:
    return Usage(sum(len(path) for row in rows for path in row.paths), 0)
