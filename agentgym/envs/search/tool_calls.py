"""Searching with ordinary tool calls."""

import functools
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from agentgym.core.messages import Action, Message, ToolCall
from agentgym.core.tasks import Task
from agentgym.envs.search import world
from agentgym.envs.search.documents import Document, fit
from agentgym.envs.search.metrics import Metric
from agentgym.envs.search.research import Research, Rules
from agentgym.envs.turn_rewards import EqualWins
from agentgym.gym.env import Step
from agentgym.gym.tool_env import ToolEnv
from agentgym.gym.tools import tool

_Text = Annotated[str, Field(coerce_numbers_to_str=True)]  # a year is often written without quotes


def _entry(document: Document) -> str:
    return " ".join(": ".join(filter(None, [document.title, document.text])).split())


def worked_example(hops: int) -> list[Message]:
    question, pages, answer = world.solved_example(hops)
    messages = [Message("user", question)]
    for page in pages:
        call = ToolCall("search", {"query": page.title}, "call_0")
        messages += [Message("assistant", tool_calls=[call]), Message("tool", _entry(page), call_id=call.id)]
    return [*messages, Message("assistant", tool_calls=[ToolCall("answer", {"text": answer}, "call_0")])]


async def _is_right(metric: Metric, answer: str, task: Task) -> bool:
    return bool(metric.success(answer, task["answers"]))


class ToolSearch(ToolEnv):
    system_prompt = "Search for the facts that you need, one at a time. Then answer in as few words as possible."
    blocking = False
    replayable = True
    _reward_name = "evidence"

    def __init__(self, rules: Rules, metric: Metric, **options: Any) -> None:
        # No tool_timeout: it would tell the agent that its call failed, when the retriever is what did.
        super().__init__(success=functools.partial(_is_right, metric), tool_timeout=None, **options)
        self.tasks = rules.library.tasks
        self._rules = rules
        self._reward_total = rules.evidence_reward
        self._metric = metric

    async def setup(self, task: Task) -> None:
        self._research = Research(self._rules, task)

    async def astep(self, action: Action) -> Step:
        observation, reward, terminated, truncated, info = await super().astep(action)
        if self._rules.notes:
            info["turn_notes"] = self._research.end_turn()
            if terminated or truncated:
                info["turn_notes"] |= self._research.result(self._answer, well_formed=terminated)
        return observation, reward, terminated, truncated, info

    @tool
    async def search(self, query: _Text) -> str:
        """Find documents by keywords."""
        hits, reward = await self._research.search(query, self.np_random)
        self.add_reward(self._reward_name, reward)
        return fit(list(map(_entry, hits)), self.max_observation_chars) or "Nothing found. Try other words."

    @tool
    async def answer(self, text: _Text) -> None:
        """Give the final answer."""
        self.finish(text)

    async def grade(self, answer: str) -> float:
        return self._metric.reward(answer, self.task["answers"])

    def oracle(self) -> Action:
        if self._turn + 1 < self.max_turns and (query := self._research.next_query()):
            return ToolCall("search", {"query": query})
        return ToolCall("answer", {"text": self.task["answers"][0]})

    def random_action(self, rng: np.random.Generator) -> Action:
        searches, text = self._rules.random_move(rng)
        return ToolCall("search", {"query": text}) if searches else ToolCall("answer", {"text": text})


class ToolSearchV1(EqualWins, ToolSearch):
    """A right answer earns the same however much of the evidence was retrieved."""
