"""Takes a stored episode's actions again, and checks that the environment answers as it did."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from agentgym.agents.model_agent import ModelAgent
from agentgym.base.errors import ConfigError, InfrastructureError
from agentgym.core.messages import text_and_images
from agentgym.core.tree import Episode, Node, Turn
from agentgym.gym.steps import StepResult
from agentgym.rollout.runner import TaskRunner, Watcher
from agentgym.rollout.task_setup import TaskSetup


@dataclass(frozen=True)
class Replay:
    setup: TaskSetup
    stored: Episode
    moves: Sequence[Turn]
    """The turns to take again. The agent's summaries are not among them."""
    checks_last_observation: bool = True

    async def run(self, slots: asyncio.Semaphore, watch: Watcher | None = None) -> Episode:
        settings = self.setup.settings.model_copy(update={"max_turns": len(self.moves), "retries": 0})
        runner = TaskRunner(replace(self.setup, settings=settings), slots)
        replayed = await runner.run("replay", watch=watch, take_turn=self._repeat_turn)
        if replayed.error is not None:
            raise InfrastructureError(f"The episode could not be replayed: {replayed.error}")
        count = sum(not turn.summary for turn in replayed.turns)
        if count < len(self.moves) and replayed.ending in ("token_limit", "time_limit"):
            raise ConfigError(
                f"With this agent the episode reaches its {replayed.ending.replace('_', ' ')} after {count} of its "
                f"{len(self.moves)} turns. Raise rollout.max_context_tokens or rollout.episode_timeout."
            )
        if count < len(self.moves):
            raise self.another_course(f"its turn {count} ended it otherwise")
        return replayed

    def another_course(self, how: str) -> ConfigError:
        return ConfigError(
            f"The episode of task {self.setup.task} cannot be replayed: {how}. The environment must follow its seed, "
            "and have the code, data and options that it was played with."
        )

    async def _repeat_turn(self, attempt: Any) -> StepResult:
        number = attempt.steps
        stored = self.moves[number]
        if number == 0 and not self._begins_alike(attempt.prompt):
            raise self.another_course("it began with another observation")
        action = self._written(stored.action, attempt.context, attempt.env.tools)
        result: StepResult = await attempt.step(Turn(action, seat=stored.seat, given=stored.given, sent=stored.sent))
        is_checked = self.checks_last_observation or stored is not self.moves[-1]
        if is_checked and stored.observation and _texts(attempt.turns[-1].observation) != _texts(stored.observation):
            raise self.another_course(f"its turn {number + 1} drew another observation")
        return result

    def _begins_alike(self, prompt: Node) -> bool:
        """Guidance was added after the first observation, and is no part of it."""
        now = "".join(_texts(prompt)[-1:])
        stored = "".join(_texts(self.stored.prompt)[-1:])
        return stored == now or (self.stored.guided and stored.startswith(f"{now}\n\n"))

    def _written(self, action: Node, context: Node, tools: Any) -> Node:
        """A stored action for the present agent. It keeps its tokens if that agent's context is the stored one."""
        agent = self.setup.agent
        [message] = action.messages
        if not isinstance(agent, ModelAgent):
            return Node(context, "action", (message,), message.text, stop_reason=action.stop_reason)
        if action.tokens and action.parent and action.parent.context() == context.context():
            return replace(action, parent=context, logprobs=(), version=None, source=None, reused=0)
        return agent.chat.written(context, message, tools)


def _texts(node: Node | None) -> list[str]:
    return [text_and_images([message]) for message in node.messages] if node else []
