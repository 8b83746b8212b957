"""Makes a search environment from its options."""

import dataclasses
import functools
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field

from agentgym.base.errors import ConfigError, suggest
from agentgym.base.validation import Number, validate, whole_number
from agentgym.core.messages import Message
from agentgym.core.observations import MIN_OBSERVATION_CHARS
from agentgym.core.tasks import Data
from agentgym.envs.options import DefaultFloat, warn_of_unused
from agentgym.envs.search.index import Index
from agentgym.envs.search.library import index_of, library_of, made_up_library
from agentgym.envs.search.metrics import METRICS
from agentgym.envs.search.options import (
    MAX_HITS,
    made_up_hops,
    refuse_two_corpora,
    refuse_with_data,
    refuse_without_data,
)
from agentgym.envs.search.research import Rules
from agentgym.envs.search.search_r1 import SearchR1, SearchR1V1
from agentgym.envs.search.tags import FormatReward
from agentgym.envs.search.tool_calls import ToolSearch, ToolSearchV1, worked_example
from agentgym.envs.turn_rewards import check_total
from agentgym.gym.env import Env

_SERVER_SECONDS = DefaultFloat(60)
_SEARCHES = 4  # Search-R1's default
_ServerSeconds = Annotated[
    float, Field(gt=0, description="a number of seconds above 0, or a server that hangs would go unnoticed")
]


def search(
    version: int,
    /,
    data: Data | None = None,
    *,
    heldout: float | Data | None = None,
    prompt_field: str | None = None,
    corpus: str | os.PathLike[str] | None = None,
    server: str | None = None,
    server_timeout: float = _SERVER_SECONDS,
    difficulty: int | None = None,
    protocol: str = "tools",
    metric: str = "exact_match",
    format_reward: bool | Mapping[str, float] = False,
    evidence_reward: float | None = None,
    top_k: int = 3,
    distractors: int = 0,
    distractor_corpus: str | os.PathLike[str] | None = None,
    max_turns: int | None = None,
    max_observation_chars: int = 2000,
    system_prompt: str | None = None,
    examples: Sequence[Message | Mapping[str, Any]] | None = None,
    notes: bool = False,
) -> Env:
    """Answer a question by searching.

    Args:
        version: 0 or 1. In version 1, every right answer earns the same.
        data: HotpotQA, MuSiQue, or rows with `question`, `answer` and perhaps `evidence`. Without it, a made-up world.
        heldout: The share of questions to hold out, or a second file of them.
        prompt_field: The column that holds the question, if not `question` or `prompt`.
        corpus: A file of documents to search, in place of the paragraphs that come with the questions.
        server: The URL of a Search-R1 retrieval server to ask instead.
        server_timeout: Seconds to wait for it in each try.
        difficulty: Pages on the way to an answer in the made-up world, from 1 to 5. By default 2.
        protocol: "tools", or "search-r1" for tags in plain text.
        metric: The outcome reward: "exact_match", "f1" or "substring", or a published one as its authors compute it:
            "hotpotqa_em", "hotpotqa_f1", "search_r1_em" or "search_r1_subem". Success is always an exact match.
        format_reward: Search-R1's: true, or a table of `structure`, `final` and `retrieval`.
        evidence_reward: Shared among a question's pieces of evidence. By default 0.2, and 0 for "search-r1".
        top_k: Documents that a search returns.
        distractors: Further documents mixed into every result.
        distractor_corpus: A file to take those from, best matches first. Without it they are drawn at random.
        max_turns: By default enough for four searches, or one to spare in the made-up world, and the answer.
            As in Search-R1's code, "search-r1" allows one more turn than this, for the answer.
        max_observation_chars: The longest documents lose their ends to fit.
        system_prompt: Replaces the instructions.
        examples: Worked turns shown before the task. The made-up world has one by default for "tools".
        notes: Whether each turn records what it found, and the last its answer, for methods to read.
    """
    uses_tools = _check_choice("protocol", protocol, ("tools", "search-r1")) == "tools"
    score = METRICS[_check_choice("metric", metric, METRICS)]
    weights = _format_reward(format_reward)
    if weights and (uses_tools or metric not in ("exact_match", "search_r1_em")):
        raise ConfigError('format_reward is for protocol="search-r1" with metric="exact_match" or "search_r1_em".')
    if weights and version > 0 and weights.most_for_wrong_answer > 1:
        raise ConfigError(
            f"format_reward would pay a wrong answer {weights.most_for_wrong_answer:g}, and a right one earns 1. "
            "Keep final, and structure plus retrieval, at 1 or less."
        )
    validate("top_k", top_k, whole_number(1, MAX_HITS))
    validate("distractors", distractors, whole_number(0, MAX_HITS))
    validate("max_observation_chars", max_observation_chars, whole_number(MIN_OBSERVATION_CHARS))
    validate("notes", notes, bool)
    if evidence_reward is None:
        evidence_reward = 0.2 if uses_tools else 0.0
    check_total("evidence_reward", evidence_reward, allow_negative=version == 0)
    if distractor_corpus is not None and not distractors:
        raise ConfigError("distractor_corpus has no effect alone. Say how many to show, such as distractors=1.")
    if server is None:
        warn_of_unused("server", server_timeout=server_timeout)

    hops = 0
    if data is None:
        refuse_without_data(heldout=heldout, prompt_field=prompt_field, corpus=corpus, server=server)
        hops = made_up_hops(difficulty)
        library = made_up_library(hops)
        if examples is None and uses_tools:
            examples = worked_example(hops)
    else:
        refuse_with_data(difficulty)
        refuse_two_corpora(corpus, server)
        seconds = validate("server_timeout", server_timeout, _ServerSeconds)
        library = library_of(data, heldout, prompt_field, corpus, None if server is None else (str(server), seconds))

    distractor_index = None if distractor_corpus is None else index_of("distractor_corpus", distractor_corpus)
    if distractors and not (distractor_index or library.documents):
        raise ConfigError("Distractors cannot be drawn from a server. Pass a file of them as distractor_corpus.")
    answer_turns = 1 if uses_tools else 0  # Search-R1's turn for the answer is not counted in max_turns
    if max_turns is None:
        max_turns = (hops + 1 if hops else _SEARCHES) + answer_turns
    validate("max_turns", max_turns, whole_number(1))
    if max_turns < hops + answer_turns:
        raise ConfigError(f"difficulty={hops} needs max_turns={hops + answer_turns} or more, and it is {max_turns}.")
    rules = Rules(library, top_k, evidence_reward, distractors, distractor_index, notes)
    options: dict[str, Any] = {
        "max_turns": max_turns,
        "max_observation_chars": max_observation_chars,
        "system_prompt": system_prompt,
        "examples": examples,
    }
    env: Env
    if uses_tools:
        env = (ToolSearch, ToolSearchV1)[version](rules, score, **options)
    else:
        env = (SearchR1, SearchR1V1)[version](rules, score, weights, **options)
    corpora = {"corpus": library.retriever, "distractor_corpus": distractor_index}
    env._data_digests = {name: index.digest for name, index in corpora.items() if isinstance(index, Index)}
    return env


search_v0 = functools.partial(search, 0)
search_v1 = functools.partial(search, 1)


def _check_choice(name: str, value: object, known: Collection[str]) -> str:
    if not isinstance(value, str) or value not in known:
        raise ConfigError(f'There is no {name} "{value}". {suggest(str(value), known)}')
    return value


def _format_reward(option: object) -> FormatReward | None:
    if isinstance(option, bool):
        return FormatReward() if option else None
    if not isinstance(option, Mapping):
        raise ConfigError(f"format_reward={option!r}: give true, false, or a table such as {{structure = 0.2}}.")
    known = [field.name for field in dataclasses.fields(FormatReward)]
    for name, value in option.items():
        _check_choice("format_reward weight", name, known)
        validate(f"format_reward.{name}", value, Number)
    return FormatReward(**option)
