"""Checks the options that the environments for questions have in common."""

from agentgym.base.errors import ConfigError
from agentgym.base.validation import validate, whole_number
from agentgym.envs.search.world import MAX_HOPS

MAX_HITS = 100


def made_up_hops(difficulty: int | None) -> int:
    hops: int = validate("difficulty", 2 if difficulty is None else difficulty, whole_number(1, MAX_HOPS))
    return hops


def refuse_without_data(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise ConfigError(f'{name} goes with a file of questions. Pass data="questions.jsonl" too.')


def refuse_with_data(difficulty: int | None) -> None:
    if difficulty is not None:
        raise ConfigError("difficulty is for the made-up world. Leave out either it or data.")


def refuse_two_corpora(corpus: object, server: object) -> None:
    if corpus is not None and server is not None:
        raise ConfigError("A server has its own corpus. Leave out either corpus or server.")
