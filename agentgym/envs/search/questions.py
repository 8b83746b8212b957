"""Reads questions in the layouts of HotpotQA and MuSiQue, or a user's own.

Every task gets three fields: `answers`, the accepted ones; `documents`, the paragraphs that came with it;
and `evidence`, the documents that its answer rests on.
"""

import contextlib
import functools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from agentgym.base.seeds import derive_seed
from agentgym.core.tasks import Data, Layout, Task, Tasks, load_laid_out
from agentgym.envs.search.documents import Document, printable

_ANSWER_LISTS = ("answers", "golden_answers", "answer_aliases", "aliases", "possible_answers")
_QUERY_WORDS = 20


@dataclass(frozen=True, slots=True)
class Evidence:
    name: str
    """The id or title of a document."""
    title: str = ""
    """What it is known by in a corpus that did not come with the question, if it came with one."""
    query: str = ""
    """A search that should find it."""

    @classmethod
    def of(cls, name: str, document: Document) -> "Evidence":
        return cls(name, document.title, " ".join([document.title, *document.text.split()[:_QUERY_WORDS]]))


def load_questions(data: Data, heldout: float | Data | None, prompt_field: str | None) -> Tasks:
    return load_laid_out(data, heldout, _layout(prompt_field))


@functools.cache
def _layout(prompt_field: str | None) -> Layout:
    return Layout((prompt_field,) if prompt_field else ("question", "prompt"), read_question)


def read_question(task: Task) -> Task:
    answers = _texts("answer", _listed(task.get("answer")))
    answers += [answer for name in _ANSWER_LISTS for answer in _texts(name, _unpacked(task.get(name)))]
    if not answers:
        raise ValueError(f'no "answer" or "golden_answers" to grade by (found: {", ".join(task)[:200]})')
    if task.get("answerable") is False:
        raise ValueError("the question is marked as unanswerable, which only MuSiQue-Full has")
    if isinstance(task.get("paragraphs"), list):
        documents, evidence = _musique(task["paragraphs"])
    elif task.get("supporting_facts") is not None:
        documents, evidence = _hotpotqa(_unpacked(task.get("context")) or [], _unpacked(task["supporting_facts"]))
    else:
        documents = []
        evidence = [Evidence(name) for name in _texts("evidence", _unpacked(task.get("evidence")))]
    fields = {"answers": answers, "documents": documents, "evidence": list(dict.fromkeys(evidence))}
    return Task(task.get("_id") or task.id, printable(task.prompt), {**task, **fields}, task.split)


def _unpacked(value: Any) -> Any:
    """A CSV cell holds a list as JSON."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise ValueError(f'{value!r:.40} is not a JSON list such as ["one", "two"]') from None


def _listed(answer: Any) -> Any:
    """An answer may be a JSON list in a CSV cell, but may also just begin with a bracket."""
    with contextlib.suppress(ValueError):
        unpacked = _unpacked(answer)
        if isinstance(unpacked, list) and all(isinstance(item, str) for item in unpacked):
            return unpacked
    return answer


def _texts(name: str, value: object) -> list[str]:
    values = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str | int | float | None) for item in values):
        raise ValueError(f'"{name}" must be text or a list of texts, and is {value!r:.40}')
    return list(filter(None, map(_text, values)))


def _text(value: object) -> str:
    """pandas stores a column of whole numbers as floats if a cell is empty, and that cell as NaN."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(value).removesuffix(".0") if isinstance(value, float) else printable(str(value)).strip()


def _pairs(name: str, table: Any, first: str, second: str) -> list[tuple[str, Any]]:
    """The official files have a list of pairs where Hugging Face has a pair of lists."""
    pairs = list(zip(table[first], table[second], strict=True)) if isinstance(table, Mapping) else table
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(f'"{name}" must hold [{first}, {second}] pairs, and is {table!r:.40}')
    return [(" ".join(str(title).split()), value) for title, value in pairs]


def _hotpotqa(context: Any, facts: Any) -> tuple[list[Document], list[Evidence]]:
    paragraphs = _pairs("context", context, "title", "sentences")
    by_title = {title: Document.titled(title, "".join(sentences)) for title, sentences in paragraphs}
    titles = [title for title, _ in _pairs("supporting_facts", facts, "title", "sent_id")]
    # In the full-wiki setting a supporting paragraph need not be among those given.
    evidence = [Evidence.of(title, by_title.get(title) or Document.titled(title, "")) for title in titles]
    return list(by_title.values()), evidence


def _musique(paragraphs: list[Any]) -> tuple[list[Document], list[Evidence]]:
    """Several paragraphs can share a title, so each is named by its content."""
    documents = []
    evidence = []
    for paragraph in paragraphs:
        title = str(paragraph["title"])
        text = str(paragraph["paragraph_text"])
        document = Document.titled(title, text, f"{derive_seed(title, text):016x}")
        documents.append(document)
        if paragraph.get("is_supporting"):
            evidence.append(Evidence.of(document.id, document))
    return documents, evidence
