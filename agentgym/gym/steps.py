"""Reads what `step` returned, filling in what a plain environment may leave out."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from agentgym.base.errors import ConfigError, InfrastructureError
from agentgym.core.images.image import is_image
from agentgym.core.messages import ChatRequest, Message, as_one, as_shown, observation_messages
from agentgym.gym.env import Step
from agentgym.gym.grading import finite, is_solved, yes_or_no

_INFO = (dict, Mapping)  # dict comes first because testing for it is much quicker


@dataclass(slots=True)
class StepResult:
    """A checked step, with its observation as messages and its reward split by name."""

    messages: tuple[Message, ...]
    """The observation."""
    turn_rewards: dict[str, float]
    """This turn's rewards by name."""
    outcome_rewards: dict[str, float]
    """The episode's outcome by name. It is empty until the last step."""
    terminated: bool
    """Whether the episode reached an end of its own."""
    truncated: bool
    """Whether the environment cut the episode short."""
    success: bool
    """Whether the episode ended solved."""
    request: ChatRequest | None = None
    """The next context, from an environment that keeps the history itself."""
    scores: dict[str, float] = field(default_factory=dict)
    """Numbers by name that describe the episode, and are no part of its reward."""
    unseen: str = ""
    """What happened in this step out of the agent's sight."""
    tools_changed: bool = False
    """Whether the agent is to be shown the environment's tools anew."""
    notes: Mapping[str, Any] = field(default_factory=dict)
    """What the environment records of this turn for methods to read."""

    @property
    def ended(self) -> bool:
        """Whether it terminated or was truncated."""
        return self.terminated or self.truncated


def read_request(info: Mapping[str, Any]) -> ChatRequest | None:
    request = info.get("request")
    return request if isinstance(request, ChatRequest) else None


def _is_observation(value: object) -> bool:
    parts = value if isinstance(value, list | tuple) else [value]
    return isinstance(value, str | Message) or any(map(is_image, parts))


def _messages(observation: Any, info: Mapping[str, Any]) -> tuple[Message, ...]:
    try:
        if isinstance(observation, str):
            return observation_messages(observation, info)
        shown = as_shown(observation)
    except ConfigError as error:
        raise InfrastructureError(f"The environment gave a picture that cannot be used: {error}") from None
    if shown is None or shown.role not in ("user", "tool"):
        raise InfrastructureError(f"An observation holds text and pictures for the agent, not {observation!r:.80}.")
    return (shown,)


def read_start(observation: Any, info: Any) -> Message:
    """What `reset` returned, as the user's message."""
    if not _is_observation(observation):
        raise ConfigError(f"reset() must return (text, info), and its observation is {observation!r:.60}.")
    if isinstance(observation, str) and not (isinstance(info, _INFO) and "images" in info):
        return Message("user", observation)
    return replace(as_one(_messages(observation, info)), role="user", call_id=None)


def read_step(step: Step) -> StepResult:
    """Reward that `info` does not name is the outcome on the last step, and a turn reward before it."""
    if not (isinstance(step, tuple) and len(step) == 5 and _is_observation(step[0]) and isinstance(step[4], _INFO)):
        raise InfrastructureError(
            f"step() must return (text, reward, terminated, truncated, info), and returned {step!r:.80}."
        )
    observation, reward, terminated, truncated, info = step
    terminated = yes_or_no("step()'s terminated", terminated)
    truncated = yes_or_no("step()'s truncated", truncated)
    ended = terminated or truncated
    turn = {name: finite(name, value) for name, value in info.get("turn_rewards", {}).items()}
    outcome: dict[str, float] = {}
    if given := info.get("outcome_rewards"):
        if not ended:
            raise InfrastructureError('info["outcome_rewards"] belongs on the last step. Use "turn_rewards" before it.')
        outcome = {name: finite(name, value) for name, value in given.items()}
    reward = finite("step", reward)
    named = math.fsum([*turn.values(), *outcome.values()])
    if not math.isclose(reward, named, abs_tol=1e-9):
        unnamed = reward - named
        if ended:
            outcome["outcome"] = outcome.get("outcome", 0.0) + unnamed
        else:
            turn["turn"] = turn.get("turn", 0.0) + unnamed
    success = ended and yes_or_no('info["success"]', info.get("success", is_solved(outcome)))
    messages = _messages(observation, info)
    if not messages and not ended:
        messages = (Message("user", ""),)  # the agent is owed a turn even if there is nothing to say
    result = StepResult(messages, turn, outcome, terminated, truncated, success, read_request(info))
    if ended and "episode_scores" in info:
        result.scores = {name: finite(name, value) for name, value in info["episode_scores"].items()}
    if isinstance(unseen := info.get("unseen"), str):
        result.unseen = unseen
    result.tools_changed = info.get("tools_changed") is True
    if "turn_notes" in info:
        result.notes = _as_stored(info["turn_notes"])
    return result


def _as_stored(notes: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(notes, allow_nan=False)))
    except (TypeError, ValueError):
        raise InfrastructureError(f'info["turn_notes"] must be a dict that JSON can hold, not {notes!r:.80}.') from None
