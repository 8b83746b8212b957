"""An episode as the steps of a decision process: what was seen before each action, and what it earned."""

import numpy as np

from agentgym.core.messages import text_and_images
from agentgym.seams import Episode, FloatArray, Turn


def taken_turns(episode: Episode) -> list[Turn]:
    """The turns that the environment saw."""
    return [turn for turn in episode.turns if not turn.summary]


def step_rewards(episode: Episode) -> FloatArray:
    """Each turn's reward. The outcome belongs to the last."""
    rewards = np.array([turn.reward for turn in episode.turns], dtype=np.float64)
    rewards[-1:] += episode.outcome
    return rewards


def returns(episode: Episode, gamma: float) -> FloatArray:
    """The discounted reward from each turn on. A summary is no step of the environment, so it discounts nothing."""
    values = step_rewards(episode)
    for turn in reversed(range(len(values) - 1)):
        discount = 1.0 if episode.turns[turn].summary else gamma
        values[turn] += discount * values[turn + 1]
    return values


def what_was_seen(episode: Episode) -> list[str]:
    """The first observation, then the reply to each turn. After a summary the observation before it still stands."""
    seen = [text_and_images(episode.prompt.messages[-1:]) if episode.prompt else ""]
    for turn in episode.turns:
        reply = text_and_images(turn.observation.messages) if turn.observation else ""
        seen.append(seen[-1] if turn.summary else reply)
    return seen
