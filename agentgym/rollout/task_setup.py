"""What the attempts at one task have in common."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

from agentgym.agents.agent import Agent
from agentgym.agents.model_agent import ModelAgent
from agentgym.agents.roles.active import find_role
from agentgym.agents.roles.role import Role
from agentgym.core.messages import Message, Schema
from agentgym.core.tasks import Task
from agentgym.core.tree import Node
from agentgym.gym.env import Env
from agentgym.gym.players.seating import POLICY, Seating
from agentgym.rollout.requests import stopping_at
from agentgym.rollout.settings import RolloutSettings
from agentgym.seams import ContextManager, Scaffold


@dataclass
class TaskSetup:
    make_env: Callable[[], Awaitable[Env]]
    agent: Agent
    settings: RolloutSettings
    task: str
    seed: int
    manage_context: ContextManager | None = None
    step: int = 0
    guidance: str = ""
    """What every episode is told beside the task."""
    scaffold: Scaffold | None = None
    fields: Task | None = None
    """The task itself, which is known at the latest once an environment has been reset."""
    user: str | None = None
    """The name of the model that plays the user. This and the next are known from then on too."""
    seating: Seating | None = None
    prompts: list[tuple[object, Node]] = field(default_factory=list)

    @property
    def learners(self) -> Mapping[str, str]:
        """The role of the model at each seat that the collector plays."""
        return self.seating.learners if self.seating else {}

    def agent_at(self, seat: str | None) -> Agent:
        if isinstance(self.agent, ModelAgent) and (role := self.second_policy_at(seat)):
            return stopping_at(role.backend().agent(self.agent.temperature), self.settings.stop)
        return self.agent  # in a warm start, the oracle takes a second policy's seat too

    def second_policy_at(self, seat: str | None) -> Role | None:
        return None if seat is None or self.learners[seat] == POLICY else find_role(self.learners[seat])

    def prompt(self, messages: Sequence[Message], tools: Sequence[Schema], seat: str | None = None) -> Node:
        """A root, rendered once for all the episodes that begin alike."""
        for key, node in self.prompts:
            if key == (messages, tools, seat):
                return node
        node = self.agent_at(seat).prompt(messages, tools)
        self.prompts.append(((messages, tools, seat), node))
        return node
