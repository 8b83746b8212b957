"""An episode whose turns TRL takes.

TRL shows an environment only the calls of tools that it knows, and only when it asks for the reward does it hand over
the whole conversation. The episode therefore plays those calls as they come, and catches up with the rest at the end.
"""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

from agentgym.agents.scripted import oracle_agent
from agentgym.base.errors import warn_once
from agentgym.chat.formats import attempts_a_call
from agentgym.core.messages import Message, Schema, ToolCall
from agentgym.gym.env import Env
from agentgym.gym.mix import Mix
from agentgym.gym.steps import StepResult
from agentgym.gym.tool_env import ToolEnv
from agentgym.gym.tools.offer import tool_names
from agentgym.gym.wrappers import innermost
from agentgym.interop.other_trainers.lent_env import LentEnv
from agentgym.interop.proxy.program_env import ProgramEnv
from agentgym.rollout.attempts import Attempt
from agentgym.rollout.settings import RolloutSettings

OVER = "The episode is over."
_NOT_RUN = "This call was not run."


class TrlEpisode:
    """Call `start`, then `take_calls` for each turn, then `catch_up`, and in any case `close`."""

    def __init__(self, lent: LentEnv, task: str, seed: int, text_tool: str | None) -> None:
        self._lent = lent
        self._text_tool = text_tool
        # The agent is never asked to act. It only keeps the conversation as text.
        self._setup = lent.task_setup(oracle_agent(), RolloutSettings(), task, seed)
        self._attempt = Attempt(self._setup, branch="0", subtree=0, guidance="")
        self._in_play = contextlib.ExitStack()
        self._last_step: StepResult | None = None

    @property
    def env(self) -> Env:
        return self._attempt.env

    @property
    def inner(self) -> Env:
        """The environment inside any wrappers and any mix."""
        inner = innermost(self.env)
        while isinstance(inner, Mix):
            inner = innermost(inner._playing)
        return inner

    @property
    def prompt(self) -> Sequence[Message]:
        assert self._attempt.prompt is not None
        return self._attempt.prompt.messages

    @property
    def tools(self) -> list[Schema]:
        """The tools that the environment offered at the start, and then the text tool."""
        assert self._attempt.prompt is not None
        tools = list(self._attempt.prompt.tools)
        return [*tools, _text_tool_schema(self._text_tool)] if self._text_tool else tools

    @property
    def ended(self) -> bool:
        return self._last_step is not None and self._last_step.ended

    @property
    def success(self) -> bool:
        return self._last_step is not None and self._last_step.success

    @property
    def reward(self) -> float:
        outcome = self._last_step.outcome_rewards.values() if self._last_step else ()
        return math.fsum([*outcome, *(turn.reward for turn in self._attempt.turns)])

    async def start(self) -> None:
        self._in_play.enter_context(self._lent.in_play())
        await self._attempt.go_to(None)
        self._lent.check_has_one_seat(self._setup.seating)
        if isinstance(self.inner, ProgramEnv):
            raise self._lent.refusal("is a program that writes its own prompts")
        self._refuse_pictures(self.prompt)

    async def close(self) -> None:
        with self._in_play:
            await self._attempt.close()

    async def step(self, action: Message) -> StepResult:
        result = await self._attempt.step(self._attempt.write(action))
        self._last_step = result
        self._refuse_pictures(result.messages)
        if result.tools_changed:
            raise self._lent.refusal("changes its tools during an episode")
        return result

    async def take_calls(self, calls: Sequence[ToolCall]) -> list[str]:
        """Play the calls of one reply as one turn, and return the result of each."""
        if self.ended:
            return [OVER] * len(calls)
        action = self._as_action(Message("assistant", tool_calls=calls))
        if action is None:
            return [f'Error: call {self._text_tool} by itself, with a string as "text".'] * len(calls)
        observation = (await self.step(action)).messages
        ids = [call.id for call in action.tool_calls]
        answers = {message.call_id: message.text for message in observation if message.call_id in ids}
        others = [message.text for message in observation if message.call_id not in ids]
        results = [answers.get(id, "" if others else _NOT_RUN) for id in ids] or [""]
        last_lines = [results[-1], *others, OVER if self.ended else ""]
        results[-1] = "\n".join(filter(None, last_lines))
        return results

    async def catch_up(self, completion: Sequence[Mapping[str, Any]]) -> None:
        """Bring the environment to where all the replies in TRL's completion lead."""
        replies = [self._read_reply(entry) for entry in completion if entry.get("role", "assistant") == "assistant"]
        actions = [action for action in map(self._as_action, replies) if action is not None]
        played = [turn.action.messages[0] for turn in self._attempt.turns]
        in_full = actions[: len(played)]
        if self._as_read(played) == self._as_read(in_full):
            await self._play(actions[len(played) :])
        elif not await self._play_again(actions):
            warn_once(
                "TRL does not pass on calls of unknown tools, or the text and reasoning beside a call, and an episode "
                f"of {self._lent.info.name} cannot be played twice with the same results. Its rewards leave those out. "
                "To count them, use agentgym.train."
            )
            if [action.tool_calls for action in played] == [action.tool_calls for action in in_full]:
                await self._play(actions[len(played) :])
            elif not replies[-1].tool_calls:
                await self._play(actions[-1:])
        if not (self.ended or self._text_tool or replies[-1].tool_calls):
            warn_once(
                f"{self._lent.info.name} answered a reply that had no call, and TRL stops at such a reply, so the "
                'episode was left unfinished. Pass text_tool="say" to for_trl.'
            )

    async def _play(self, actions: Sequence[Message]) -> None:
        for action in actions:
            if not self.ended:
                await self.step(action)

    async def _play_again(self, actions: Sequence[Message]) -> bool:
        """Play from the start in a new environment, and go on in that one if it showed what the model was shown."""
        if not self._can_play_again():
            return False
        second = TrlEpisode(self._lent, self._setup.task, self._setup.seed, self._text_tool)
        try:
            await second.start()
            await second._play(actions)
            # One play may be shorter, because the calls that TRL held back cost turns too.
            if any(first != again for first, again in zip(self._shown(), second._shown(), strict=False)):
                return False
            self._attempt, second._attempt = second._attempt, self._attempt
            self._last_step = second._last_step
            return True
        finally:
            await second.close()

    def _shown(self) -> list[str]:
        """The prompt and the observations, without the answers to calls that TRL does not pass on."""
        known = tool_names(self.tools)
        shown = [message.content for message in self.prompt]
        for turn in self._attempt.turns:
            calls = turn.action.messages[0].tool_calls
            held_back = [call.id for call in calls if call.error or call.name not in known]
            is_all_held_back = bool(calls) and len(held_back) == len(calls)
            if turn.observation is not None and not is_all_held_back:
                shown += [message.content for message in turn.observation.messages if message.call_id not in held_back]
        return shown

    def _read_reply(self, entry: Mapping[str, Any]) -> Message:
        functions = [call.get("function", call) for call in entry.get("tool_calls") or ()]
        calls = [ToolCall.from_raw(function.get("name"), function.get("arguments")) for function in functions]
        content = entry.get("content") or ""
        if self.tools and not calls and attempts_a_call(content, self.tools):
            # TRL gives a call that it cannot parse as text, which must not be graded as an answer.
            calls = [ToolCall("", error="write it in the form that the prompt shows")]
        reasoning = entry.get("reasoning_content") or entry.get("thinking") or ""
        return Message("assistant", content.strip(), calls, reasoning)

    def _as_action(self, reply: Message) -> Message | None:
        """What the environment is given for a reply, or None if the reply misuses the text tool."""
        if not any(call.name == self._text_tool for call in reply.tool_calls):
            return Message.from_action(reply)
        text = reply.tool_calls[0].arguments.get("text")
        if len(reply.tool_calls) > 1 or not isinstance(text, str):
            return None
        return Message("assistant", text, reasoning=reply.reasoning)

    def _as_read(self, actions: Sequence[Message]) -> list[object]:
        """What the reward can depend on. A `ToolEnv` reads only the calls, unless a grader reads the transcript."""
        is_tool_env = isinstance(self.inner, ToolEnv)
        has_transcript = bool(getattr(self.inner, "_transcript", None))
        reads_text_beside_calls = has_transcript or not is_tool_env
        reads_reasoning = has_transcript or self.env.reads_reasoning
        read: list[object] = []
        for action in actions:
            content = action.content if reads_text_beside_calls or not action.tool_calls else ""
            reasoning = action.reasoning if reads_reasoning else ""
            read.append((action.tool_calls, content, reasoning))
        return read

    def _can_play_again(self) -> bool:
        """A second play must find the same state and the same answers, and repeat no call that timed out."""
        holds_its_state = self.env.forkable or self.env.replayable
        return holds_its_state and not self.inner._gave_up and not self.inner._gym_asks_models

    def _refuse_pictures(self, messages: Sequence[Message]) -> None:
        if any(message.images for message in messages):
            raise self._lent.refusal("shows pictures")


def _text_tool_schema(name: str) -> Schema:
    text = {"type": "string", "description": "Your whole reply."}
    function = {
        "name": name,
        "description": "Send a reply and read the answer to it. Always reply with this tool.",
        "parameters": {"type": "object", "properties": {"text": text}, "required": ["text"]},
    }
    return {"type": "function", "function": function}
