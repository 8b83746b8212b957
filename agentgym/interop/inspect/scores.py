"""Turns a sample's Inspect scores into numbers by name, and those into a reward."""

import math
from collections.abc import Collection, Mapping, Sequence

from inspect_ai.log import HeadlineMetric
from inspect_ai.scorer import CORRECT, INCORRECT, NOANSWER, PARTIAL, Score, value_to_float

from agentgym.base.errors import ConfigError, InfrastructureError, suggest, warn_once
from agentgym.base.validation import Number, validate

_to_float = value_to_float()


def read_weights(reward: object, scorers: Collection[str]) -> dict[str, float]:
    """The option `reward` as a weight for each score that it names."""
    if reward is None:
        return {}
    weights = {reward: 1.0} if isinstance(reward, str) else reward
    if not isinstance(weights, Mapping) or not weights:
        raise ConfigError(f"reward must be a score's name, or a table of weights by name, not {reward!r:.60}.")
    for name in map(str, weights):
        if scorers and not any(_belongs(name, scorer) for scorer in scorers):
            raise ConfigError(
                f'reward: the Inspect task has no scorer "{name}". {suggest(name, scorers)} '
                'A key of a scorer\'s dict is written "scorer/key".'
            )
    return {name: validate(f"reward.{name}", weight, Number) for name, weight in weights.items()}


def check_headline(declared: HeadlineMetric | None, scorers: Collection[str]) -> None:
    """Inspect would report another score in place of one that is not there. That must not become the reward."""
    if declared and declared.scorer and scorers and declared.scorer not in scorers:
        raise ConfigError(
            f'The Inspect task\'s headline_metric names "{declared.scorer}", and it has no such scorer. '
            f"{suggest(declared.scorer, scorers)} Correct that, or name a score as reward."
        )


class SampleScores:
    """A scorer that gives a dict or a list has a score for each key or place, named "scorer/key"."""

    def __init__(self, scores: Mapping[str, Score], scorers: Collection[str]) -> None:
        self._scores = scores
        self._values: dict[str, object] = {}
        self._scorers = list(dict.fromkeys([*scorers, *scores]))  # a solver may add scores of its own
        for name in self._scorers:
            value = scores[name].value if name in scores else None
            if value in ({}, []):
                self._values[name] = None
            elif isinstance(value, Sequence) and not isinstance(value, str):
                self._values |= {f"{name}/{place}": item for place, item in enumerate(value)}
            elif isinstance(value, Mapping):
                self._values |= {f"{name}/{key}": item for key, item in value.items()}
            else:
                self._values[name] = value

    def numbers(self) -> dict[str, float]:
        """The scores that are numbers. Inspect's metrics also leave out one that is missing."""
        numbers = {}
        for name, value in self._values.items():
            number = _number(value)
            if number is None:
                warn_once(f'The Inspect score "{name}" has values that are not numbers, and those are not recorded.')
            elif math.isfinite(number):
                numbers[name] = number
        return numbers

    def headline(self, declared: HeadlineMetric | None) -> str:
        """The name of the first score, or the one in the task's `headline_metric`, even if that is missing."""
        if not self._values:
            raise ConfigError("The Inspect task gave no score, so there is no reward. Give it a scorer.")
        declared = declared or HeadlineMetric()
        for name in self._values:
            is_of_scorer = declared.scorer is None or _belongs(name, declared.scorer)
            has_key = declared.score in (None, name.rpartition("/")[2])
            if is_of_scorer and has_key:
                return name
        scorer = declared.scorer or self._scorers[0]
        return f"{scorer}/{declared.score}" if declared.score else scorer

    def reward(self, name: str) -> float:
        """A score that must be a number. One that is missing is the scorer's failure, and not the agent's."""
        found = name if name in self._values else name.rpartition("/")[0]  # an unscored dict has no keys
        number = _number(self._values[found]) if found in self._values else None
        if number is not None and not math.isfinite(number):
            score = self._scores.get(found.partition("/")[0])
            reason = f" It says: {score.explanation!r:.200}" if score and score.explanation else ""
            raise InfrastructureError(f'The Inspect scorer left "{name}" unscored.{reason}')
        if name not in self._values:
            raise ConfigError(f'reward: the Inspect task gave no score "{name}". {suggest(name, self._values)}')
        if number is None:
            raise ConfigError(
                f'The Inspect score "{name}" is {self._values[name]!r:.40}, which is not a number or one of C, I, P '
                "and N. Name another score as reward, or add a scorer that gives a number."
            )
        return number


def _belongs(name: str, scorer: str) -> bool:
    return name == scorer or name.startswith(f"{scorer}/")


def _number(value: object) -> float | None:
    """As Inspect's metrics read it, but None where they would put 0 for text that they do not know."""
    if value is None:
        return math.nan
    if isinstance(value, int | float):
        return float(value)
    text = str(value)
    if text in (CORRECT, INCORRECT, PARTIAL, NOANSWER) or text.lower() in ("yes", "no", "true", "false"):
        return _to_float(text)
    try:
        return float(text)
    except ValueError:
        return None
