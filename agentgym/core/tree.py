"""All attempts at a task as one tree, from which sampling, credit, training and storage all read."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from agentgym.base.errors import ConfigError, InfrastructureError
from agentgym.core.messages import Message, Schema

Span: TypeAlias = tuple[int, int]
Credit: TypeAlias = float | Sequence[float]  # of one turn: for all its tokens, or for each
StopReason: TypeAlias = Literal["stop", "length", "content_filter"]
Ending: TypeAlias = Literal[
    "terminated",
    "truncated",
    "turn_limit",
    "token_limit",
    "time_limit",
    "image_limit",
    "reply_limit",
    "content_filter",
    "error",
]


class Usage(NamedTuple):
    """The tokens that a model read and wrote. Each turn reads its whole context, as an endpoint would bill it."""

    input_tokens: int
    """The tokens that it read."""
    output_tokens: int
    """The tokens that it wrote."""


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """A span of the conversation: the prompt, one action, or one turn's observation.

    Its context is the path of nodes above it.
    """

    parent: "Node | None" = field(repr=False)
    """The node before it, or None for a prompt."""
    kind: Literal["prompt", "action", "observation"]
    """Which of the three it is."""
    messages: tuple[Message, ...]
    """What was said. An action has exactly one message, which holds its tool calls."""
    text: str
    """The same as the model read or wrote it."""
    tokens: tuple[int, ...] = ()
    """Its token ids. They are empty for a scripted agent or an endpoint, and for an observation that was too long
    for the context."""
    logprobs: tuple[float, ...] = ()
    """The sampler's log-prob, after temperature, for each token of an action. They are empty if the action was not
    sampled in this context."""
    version: int | None = None
    """The number of updates behind the weights that sampled an action."""
    stop_reason: StopReason | None = None
    """Why an action ended: "stop" if the model finished it, "length" if it hit its token limit, or "content_filter"
    if an endpoint withheld or refused it."""
    body: tuple[Span, ...] = ()
    """The token ranges of an observation that the environment produced."""
    warning: tuple[Span, ...] = ()
    """The token ranges of an observation that hold the harness's notes."""
    source: "Node | None" = field(default=None, repr=False)
    """The action that this one branches from midway, if it does."""
    reused: int = 0
    """How many of its first tokens are those of `source`."""
    tools: tuple[Schema, ...] = field(default=(), repr=False)
    """The schemas of the tools that a prompt offers. They are empty in files that did not store them."""
    reported_usage: Usage | None = None
    """The tokens that an endpoint counted for an action."""
    reasoning_fields: Mapping[str, Any] | None = field(default=None, repr=False)
    """What an endpoint sent with an action and needs back in later requests, such as `reasoning_content`. Under
    `tool_calls` it lists the same for each call. The Responses API's items are under `reasoning_items`."""
    dropped_fields: tuple[str, ...] = ()
    """The fields that the request for an action went without because the endpoint refused them, such as
    "temperature", or because its API lacks them."""
    cached_tokens: int = 0
    """How many of an action's input tokens an endpoint reported as read from its cache."""
    image_spans: tuple[Span, ...] = field(default=(), metadata={"format": 3})
    """For each picture of its messages, the token range that it fills. They are empty if the model saw no picture."""
    given: int = field(default=0, metadata={"format": 3})
    """How many of an action's first tokens were written for the model. They are never trained on, and their log-probs
    are 0."""
    length: int = field(init=False)
    """The number of tokens from the root through this node."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", len(self.tokens) + (self.parent.length if self.parent else 0))

    @property
    def usage(self) -> Usage | None:
        """The tokens that were read and written for an action, or None if nothing counted them."""
        if self.tokens:
            return Usage(self.length - len(self.tokens), len(self.tokens))
        return self.reported_usage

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
    """An action, and what the environment made of it."""

    action: Node
    """What the agent said. It was sampled in the context `action.parent`."""
    observation: Node | None = None
    """The environment's reply, or None if the episode ended without one."""
    rewards: Mapping[str, float] = field(default_factory=dict)
    """This turn's rewards by name. The episode's outcome is not among them."""
    policy_seconds: float = 0.0
    """The time spent waiting for the action."""
    env_seconds: float = 0.0
    """The time spent waiting for the environment."""
    scores: Mapping[str, float] = field(default_factory=dict, metadata={"format": 2})
    """Numbers by name that are no part of the reward, for advantages and filters to read."""
    seat: str | None = field(default=None, metadata={"format": 2})
    """The seat that acted, in a game for several players."""
    summary: bool = field(default=False, metadata={"format": 2})
    """Whether the action is the agent's notes for its own context. The environment never saw it."""
    unseen: str = field(default="", metadata={"format": 2})
    """What happened out of the agent's sight, such as the calls of a simulated user. It is for people to read."""
    notes: Mapping[str, Any] = field(default_factory=dict, metadata={"format": 3})
    """Anything that JSON can hold, for methods to read. The environment gives it as `info["turn_notes"]`."""
    given: bool = field(default=False, metadata={"format": 3})
    """Whether the turn is only context for the turns after it. It is never trained on, and it earns nothing."""
    sent: str | None = field(default=None, metadata={"format": 3})
    """The text that the environment got in place of the action's own, if a scaffold took out what was meant for it."""

    @property
    def reward(self) -> float:
        """The sum of `rewards`, or 0 for a turn that was given."""
        return 0.0 if self.given else math.fsum(self.rewards.values())

    @property
    def errors(self) -> list[str]:
        """The kind of each failure that the environment answered the action with, such as "unknown_tool"."""
        return [message.error for message in self.observation.messages if message.error] if self.observation else []

    @property
    def malformed(self) -> bool:
        """Whether the action could not be carried out as written. A tool that ran and failed does not count."""
        return any(error not in ("raised", "timeout") for error in self.errors)


@dataclass(frozen=True, eq=False, slots=True)
class Episode:
    """One attempt at a task. Episodes that branch from each other hold the very same `Turn`s above the branch."""

    prompt: Node | None
    """The root, or None if the environment failed before it gave one."""
    turns: tuple[Turn, ...]
    """Its turns in order. There are none if the prompt left no room for a reply."""
    outcome_rewards: Mapping[str, float] = field(default_factory=dict)
    """The rewards for its result, by name."""
    success: bool = False
    """Whether the environment counted it as solved."""
    ending: Ending = "terminated"
    """How it ended. "terminated" and "truncated" come from the environment. "turn_limit", "token_limit",
    "time_limit" and "image_limit" come from the `rollout` settings. If the environment ended it as a failure, it is
    "reply_limit" when the last reply ran out of tokens before it said anything, and "content_filter" when an endpoint
    withheld or refused that reply. "error" is a fault of the infrastructure."""
    subtree: int = 0
    """Episodes that descend from the same first episode have the same number."""
    error: str | None = None
    """What failed, if the infrastructure did. Such an episode has no score and is never trained on."""
    retries: int = 0
    """How many earlier tries at it failed with an error."""
    advantages: tuple[Credit, ...] | None = None
    """For each turn, a number or a number for each token. It is None unless the episode is to be trained on."""
    drafts: tuple[Turn, ...] = ()
    """What was sampled and is not trained on as it stands: calls that were rolled back, or the guided original."""
    guided: bool = False
    """Whether it was played with help. If so, it does not count in a training step's `success_rate`."""
    scores: Mapping[str, float] = field(default_factory=dict, metadata={"format": 2})
    """Numbers by name that are no part of the reward, for advantages and filters to read."""
    replayed: Literal["train", "baseline"] | None = field(default=None, metadata={"format": 2})
    """Set if it was played in an earlier step. It never counts in a rate of success. With "baseline" its group is
    compared with it, but it is not trained on."""
    user: str | None = field(default=None, metadata={"format": 2})
    """The name of the model that played the user, if one did."""
    seat: str | None = field(default=None, metadata={"format": 2})
    """Its seat in a game for several players. The episode holds only what that seat saw, did and earned."""
    game: int | None = field(default=None, metadata={"format": 2})
    """The episodes of a tree that are seats of one game have the same number."""
    player: str | None = field(default=None, metadata={"format": 2})
    """The role of the second trained model that played it, or None if the policy did."""
    payoffs: Mapping[str, float] = field(default_factory=dict, metadata={"format": 2})
    """What every seat of its game earned."""
    notes: Mapping[str, Any] = field(default_factory=dict, metadata={"format": 3})
    """Anything that JSON can hold, which one plug-in leaves for another, such as a judge's advice for a teacher."""
    set_aside: Literal["baseline", "unused"] | None = field(default=None, metadata={"format": 3})
    """Set if it is never trained on, though it counts in the metrics. With "baseline" its group is still compared with
    it. With "unused" the filters and the advantage do not see it."""
    rewrites: tuple[Node, ...] = field(default=(), metadata={"format": 3})
    """Replies that a plug-in wrote afterwards, for a loss to imitate. Each is an action in a context of its own. They
    are no part of its turns, so no advantage or policy loss sees them."""

    @property
    def outcome(self) -> float:
        """The sum of `outcome_rewards`."""
        return math.fsum(self.outcome_rewards.values())

    @property
    def reward(self) -> float:
        """All turn rewards plus the outcome."""
        return math.fsum([self.outcome, *(turn.reward for turn in self.turns)])

    @property
    def usage(self) -> Usage | None:
        """The tokens that were read and written over all turns, or None unless every turn has a count."""
        counts = [usage for turn in self.turns if (usage := turn.action.usage)]
        if not counts or len(counts) < len(self.turns):
            return None
        return Usage(sum(usage.input_tokens for usage in counts), sum(usage.output_tokens for usage in counts))

    def nodes(self) -> Iterator[Node]:
        """The prompt, then each action and observation."""
        if self.prompt is not None:
            yield self.prompt
        for turn in self.turns:
            yield turn.action
            if turn.observation is not None:
                yield turn.observation

    def messages(self) -> list[Message]:
        """The whole conversation in order, without the notes that the agent wrote for its own context."""
        notes = {turn.action for turn in self.turns if turn.summary}
        return [message for node in self.nodes() if node not in notes for message in node.messages]


@dataclass(frozen=True, eq=False, slots=True)
class Tree:
    """The episodes of one task, which are also the group that advantages compare."""

    env: str
    """The environment's id. In a mix it is followed by a slash and the part's name."""
    task: str
    """The task's id."""
    episodes: tuple[Episode, ...]
    """Every attempt at the task. Identical samples stay separate episodes."""
    step: int = 0
    """The training step that it belongs to, or 0 outside training."""
    seed: int = 0
    """The seed that every episode's environment was reset with."""

    @property
    def scored(self) -> tuple[Episode, ...]:
        """The episodes without an error."""
        return tuple(episode for episode in self.episodes if episode.error is None)

    def by_seat(self) -> list["Tree"]:
        """A tree for each seat, since only episodes of the same seat are compared. Without seats it is this one."""
        seats: dict[tuple[str | None, str | None], list[Episode]] = {}
        for episode in self.episodes:
            seats.setdefault((episode.seat, episode.player), []).append(episode)
        return [self] if len(seats) < 2 else [replace(self, episodes=tuple(own)) for own in seats.values()]

    def with_rewards(self, name: str, values: Sequence[Any], weight: float = 1.0) -> "Tree":
        """The tree with one more named part in its rewards. Turns that were shared and are paid alike stay shared.

        Args:
            values: An entry for each episode: a number for its outcome, or a list with a number for each turn.
            weight: The factor on each value. With 0 the values go into `scores`, and the rewards do not change.
        """
        if len(values) != len(self.episodes):
            raise ConfigError(f'The reward "{name}" has {len(values)} values for {len(self.episodes)} episodes.')
        paid_turns: dict[tuple[Turn, float], Turn] = {}

        def paid(item: Any, rewards: str, value: float) -> Any:
            if not math.isfinite(value):
                raise InfrastructureError(f'The reward "{name}" is {value}. It must be a finite number.')
            part = rewards if weight else "scores"
            return replace(item, **{part: {**getattr(item, part), name: float(value) * (weight or 1)}})

        episodes = []
        for episode, value in zip(self.episodes, values, strict=True):
            if not hasattr(value, "__len__"):
                episodes.append(paid(episode, "outcome_rewards", value))
                continue
            if len(value) != len(episode.turns):
                raise ConfigError(f'The reward "{name}" has {len(value)} values for {len(episode.turns)} turns.')
            pairs = zip(episode.turns, value, strict=True)
            turns = [paid_turns.setdefault((turn, each), paid(turn, "rewards", each)) for turn, each in pairs]
            episodes.append(replace(episode, turns=tuple(turns)))
        return replace(self, episodes=tuple(episodes))

    def with_notes(self, name: str, values: Sequence[Any]) -> "Tree":
        """The tree with one more note on each episode whose value is not None."""
        pairs = zip(self.episodes, values, strict=True)
        episodes = [each if note is None else replace(each, notes={**each.notes, name: note}) for each, note in pairs]
        return replace(self, episodes=tuple(episodes))

    def nodes(self) -> list[Node]:
        """Each node once, parents first, in an order that does not depend on timing."""
        ordered: dict[Node, None] = {}
        for episode in self.episodes:
            drafts = [turn.observation or turn.action for turn in episode.drafts]
            for last in [*drafts, *episode.nodes(), *episode.rewrites]:
                fresh: list[Node] = []
                node: Node | None = last
                while node is not None and node not in ordered:
                    fresh.append(node)
                    node = node.parent
                ordered.update(dict.fromkeys(reversed(fresh)))
        return list(ordered)
