"""All attempts at a task as one tree, from which sampling, credit, training and storage all read."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from agentgym.core.messages import Message, Schema

Span: TypeAlias = tuple[int, int]
Credit: TypeAlias = float | Sequence[float]  # of one turn: for all its tokens, or for each
StopReason: TypeAlias = Literal["stop", "length"]
Ending: TypeAlias = Literal["terminated", "truncated", "turn_limit", "token_limit", "time_limit", "error"]


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """A span of the conversation. Its context is the path of nodes above it.

    `tokens` is empty where no model reads the text: scripted agents, or an observation too long for
    the context.
    """

    parent: "Node | None" = field(repr=False)
    kind: Literal["prompt", "action", "observation"]
    messages: tuple[Message, ...]
    text: str
    tokens: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()
    """The sampler's, after temperature, for each token of an action. Empty if it was not sampled in this context."""
    version: int | None = None
    """The number of updates behind the weights that sampled an action."""
    stop_reason: StopReason | None = None
    body: tuple[Span, ...] = ()
    """The token ranges of an observation that the environment produced."""
    warning: tuple[Span, ...] = ()
    """The token ranges of an observation that hold the harness's notes."""
    source: "Node | None" = field(default=None, repr=False)
    """The action that this one branches from midway. Its first `reused` tokens are that one's."""
    reused: int = 0
    tools: tuple[Schema, ...] = field(default=(), repr=False)
    """The schemas of the tools that a prompt offers. Empty in files from before they were stored."""
    length: int = field(init=False)
    """Tokens from the root through this node."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", len(self.tokens) + (self.parent.length if self.parent else 0))

    def path(self) -> list["Node"]:
        """The nodes from the root through this one."""
        nodes = [self]
        while (parent := nodes[-1].parent) is not None:
            nodes.append(parent)
        return nodes[::-1]

    def context(self) -> list[int]:
        """The tokens from the root through this node."""
        return [token for node in self.path() for token in node.tokens]


@dataclass(frozen=True, eq=False, slots=True)
class Turn:
    """An action, sampled in the context `action.parent`, and what the environment made of it."""

    action: Node
    observation: Node | None = None
    rewards: Mapping[str, float] = field(default_factory=dict)
    policy_seconds: float = 0.0
    env_seconds: float = 0.0

    @property
    def reward(self) -> float:
        return math.fsum(self.rewards.values())

    @property
    def errors(self) -> list[str]:
        """The kind of each failure that the environment answered the action with."""
        return [message.error for message in self.observation.messages if message.error] if self.observation else []

    @property
    def malformed(self) -> bool:
        """Whether the action could not be carried out as written. A tool that ran and failed does not count."""
        return any(error not in ("raised", "timeout") for error in self.errors)


@dataclass(frozen=True, eq=False, slots=True)
class Episode:
    """One attempt. Episodes that branch from each other hold the very same `Turn`s above the branch."""

    prompt: Node | None
    turns: tuple[Turn, ...]
    outcome_rewards: Mapping[str, float] = field(default_factory=dict)
    success: bool = False
    ending: Ending = "terminated"
    subtree: int = 0
    """Episodes that descend from the same first rollout have the same number."""
    error: str | None = None
    """Set if the infrastructure failed. Such an episode has no score and is never trained on."""
    retries: int = 0
    advantages: tuple[Credit, ...] | None = None
    """One for each turn, once credit has been assigned."""
    drafts: tuple[Turn, ...] = ()
    """What was sampled and is not trained on as it stands: calls that were rolled back, or the guided original."""
    guided: bool = False
    """Whether it was played with guidance that its prompt omits."""

    @property
    def outcome(self) -> float:
        return math.fsum(self.outcome_rewards.values())

    @property
    def reward(self) -> float:
        """All turn rewards plus the outcome."""
        return math.fsum([self.outcome, *(turn.reward for turn in self.turns)])

    def nodes(self) -> Iterator[Node]:
        """The prompt, then each action and observation."""
        if self.prompt is not None:
            yield self.prompt
        for turn in self.turns:
            yield turn.action
            if turn.observation is not None:
                yield turn.observation

    def messages(self) -> list[Message]:
        return [message for node in self.nodes() for message in node.messages]


@dataclass(frozen=True, eq=False, slots=True)
class Tree:
    """The episodes of one task, which are also the group that advantages compare."""

    env: str
    task: str
    episodes: tuple[Episode, ...]
    step: int = 0
    seed: int = 0
    """The seed that every episode's environment was reset with."""

    @property
    def scored(self) -> tuple[Episode, ...]:
        """The episodes without an error."""
        return tuple(episode for episode in self.episodes if episode.error is None)

    def nodes(self) -> list[Node]:
        """Each node once, parents first, in an order that does not depend on timing."""
        ordered: dict[Node, None] = {}
        for episode in self.episodes:
            drafts = [turn.observation or turn.action for turn in episode.drafts]
            for last in [*drafts, *episode.nodes()]:
                fresh: list[Node] = []
                node: Node | None = last
                while node is not None and node not in ordered:
                    fresh.append(node)
                    node = node.parent
                ordered.update(dict.fromkeys(reversed(fresh)))
        return list(ordered)
