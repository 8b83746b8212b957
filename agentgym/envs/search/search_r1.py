"""Searching in Search-R1's text protocol."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from agentgym.core.messages import Action, Message, observation_entry
from agentgym.envs.search import tags
from agentgym.envs.search.metrics import Metric
from agentgym.envs.search.research import Research, Rules
from agentgym.envs.turn_rewards import EqualWins
from agentgym.gym.env import Env, Info, Start, Step, not_running

_REMINDER = "No action found. Write <search>your query</search> to search, or <answer>your answer</answer> to finish."


class SearchR1(Env):
    """`max_turns` turns may search. One more follows, in which only an answer counts."""

    system_prompt = (
        "Answer the question. Begin each reply by reasoning inside <think> and </think>. To look something up, "
        "write <search>your query</search>; the results come back inside <information> and </information>. "
        "When you know the answer, write it in as few words as possible, like this: <answer>Oslo</answer>"
    )
    blocking = False
    replayable = True
    reads_reasoning = True  # the format reward asks for a think block
    _reward_name = "evidence"

    def __init__(
        self,
        rules: Rules,
        metric: Metric,
        format_reward: tags.FormatReward | None,
        *,
        max_turns: int,
        max_observation_chars: int,
        system_prompt: str | None,
        examples: Sequence[Message | Mapping[str, Any]] | None,
    ) -> None:
        self.tasks = rules.library.tasks
        self._rules = rules
        self._reward_total = rules.evidence_reward
        self._metric = metric
        self._format_reward = format_reward
        self.max_turns = max_turns
        self.max_observation_chars = max_observation_chars
        self.examples = tuple(map(Message.from_dict, examples or ()))
        if system_prompt is not None:
            self.system_prompt = system_prompt
        self._turns_left = 0

    async def areset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        start = await super().areset(seed=seed, options=options)
        self._research = Research(self._rules, self.task)
        self._turns_left = self.max_turns + 1
        self._answer: str | None = None
        self._response = ""  # all that follows the prompt, less the tags that the agent is not to answer for
        return start

    async def astep(self, action: Action) -> Step:
        message = Message.from_action(action)
        if not self._turns_left:
            raise not_running()
        left = self._turns_left - 1
        self._turns_left = 0  # stays 0 if this step fails half-way
        thinking = f"<think>{message.reasoning}</think>" if message.reasoning else ""
        reply = tags.read_reply(thinking + message.text)
        self._response += reply.kept
        answer = tags.last_answer(reply.kept)
        if answer is not None:
            self._answer = answer
        if reply.action == "answer" or not left:
            return self._ending(answered=reply.action == "answer")
        if reply.action == "search":
            hits, reward = await self._research.search(reply.argument, self.np_random)
            listed = tags.list_hits(hits, self.max_observation_chars)
            observation = Message("user", tags.information(listed))
            self._response += tags.information(tags.without_tags(listed))
        else:
            observation = Message("user", _REMINDER, error="malformed")
            reward = 0.0
            self._response += tags.without_tags(_REMINDER)
        self._turns_left = left
        info: Info = {"messages": [observation_entry(observation)], "turn_rewards": {self._reward_name: reward}}
        if self._rules.notes:
            info["turn_notes"] = self._research.end_turn()
        return observation.content, reward, False, False, info

    def _ending(self, *, answered: bool) -> Step:
        success = self._answer is not None and bool(self._metric.success(self._answer, self.task["answers"]))
        outcome = self._outcome(success)
        info: Info = {"messages": [], "turn_rewards": {}, "outcome_rewards": {"outcome": outcome}, "success": success}
        if self._rules.notes:
            result = self._research.result(self._answer, well_formed=tags.well_formed(self._response))
            info["turn_notes"] = self._research.end_turn() | result
        return "", outcome, answered, not answered, info

    def _outcome(self, success: bool) -> float:
        accepted = self.task["answers"]
        if self._format_reward is not None:
            return self._format_reward(self._response, self._answer, accepted, self._metric.success)
        return 0.0 if self._answer is None else self._metric.reward(self._answer, accepted)

    def oracle(self) -> Action:
        if self._turns_left > 1 and (query := self._research.next_query()):
            return f"<think>I need to look this up.</think>\n<search>{tags.without_tags(query)}</search>"
        return f"<think>I have what I need.</think>\n<answer>{self.task['answers'][0]}</answer>"

    def random_action(self, rng: np.random.Generator) -> Action:
        searches, text = self._rules.random_move(rng)
        return f"<search>{text}</search>" if searches else f"<answer>{text}</answer>"


class SearchR1V1(EqualWins, SearchR1):
    """A right answer earns the same however much of the evidence was retrieved, and whatever its form."""

    def _outcome(self, success: bool) -> float:
        return 1.0 if success else super()._outcome(success)
