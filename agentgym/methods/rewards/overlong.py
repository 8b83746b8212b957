from dataclasses import dataclass, replace

from pydantic import NonNegativeFloat, PositiveInt

from agentgym.seams import ConfigError, Episode


@dataclass(frozen=True)
class Overlong:
    """DAPO's penalty on long episodes.

        penalty = penalty_factor * max(0, n - max_len + buffer_len) / buffer_len

    Here n counts the episode's sampled tokens. The defaults are the paper's lengths, which the default context never
    reaches, so lower them to suit your task.

    Source: arXiv 2503.14476.

    Provenance: the authors' code.

    Checked against: the authors' code.

    Args:
        max_len: The length at which the penalty reaches `penalty_factor`.
        buffer_len: The penalty starts this many tokens before `max_len`.
        penalty_factor: The penalty at `max_len`.
    """

    max_len: PositiveInt = 20480
    buffer_len: PositiveInt = 4096
    penalty_factor: NonNegativeFloat = 1.0

    def __post_init__(self) -> None:
        if self.buffer_len > self.max_len:
            raise ConfigError(
                f"The overlong buffer_len ({self.buffer_len}) is over max_len ({self.max_len}), so even an empty "
                "episode would be penalised. Lower buffer_len."
            )

    def __call__(self, episode: Episode) -> Episode:
        length = sum(len(turn.action.tokens) for turn in episode.turns)
        excess = length - (self.max_len - self.buffer_len)
        penalty = self.penalty_factor * max(excess, 0) / self.buffer_len
        return replace(episode, outcome_rewards={**episode.outcome_rewards, "overlong": 0.0 - penalty})
