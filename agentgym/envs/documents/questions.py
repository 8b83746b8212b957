"""Reads questions that come with a context, or makes them from the search environment's made-up world.

A task has `documents`, which are texts, the accepted `answers`, an `answer_type`, and the `searches` of its oracle.
"""

import functools
from random import Random
from string import ascii_uppercase

from agentgym.base.seeds import derive_seed
from agentgym.core.tasks import Data, Layout, Task, Tasks, load_laid_out
from agentgym.envs.documents.scoring import SCORES, letters
from agentgym.envs.search import world
from agentgym.envs.search.documents import Document, printable
from agentgym.envs.search.questions import read_question

_MADE_UP_DOCUMENTS = 20


def load_questions(data: Data, heldout: float | Data | None, prompt_field: str | None, context_field: str) -> Tasks:
    return load_laid_out(data, heldout, _layout(prompt_field, context_field))


@functools.cache
def _layout(prompt_field: str | None, context_field: str) -> Layout:
    prompt_fields = (prompt_field,) if prompt_field else ("question", "prompt")
    return Layout(prompt_fields, functools.partial(_question, context_field=context_field))


def _question(row: Task, context_field: str) -> Task:
    question = read_question(row)
    documents = [_written(document) for document in question["documents"]] or _documents(row[context_field])
    if not any(map(str.strip, documents)):
        raise ValueError(f'"{context_field}" is empty')
    choices = row.get("choices") or []
    if not isinstance(choices, list) or len(choices) > len(ascii_uppercase):
        raise ValueError(f'"choices" must be a list of at most 26 texts, and is {choices!r:.40}')
    options = [f"{letter}. {choice}" for letter, choice in zip(ascii_uppercase, choices, strict=False)]
    answers = question["answers"]
    fields = {
        "documents": documents,
        "answers": answers,
        "answer_type": _answer_type(row.get("answer_type"), answers, bool(choices)),
        "searches": [evidence.title for evidence in question["evidence"] if evidence.title],
    }
    if "split" in row:
        fields["split"] = row["split"]
    return Task(question.id, "\n".join([question.prompt, *options]), fields, row.split)


def _answer_type(given: object, answers: list[str], has_choices: bool) -> str:
    named = set().union(*map(letters, answers))
    usual = "open" if not has_choices else "choice" if len(named) < 2 else "choices"
    answer_type = str(given or usual)
    if answer_type not in SCORES:
        raise ValueError(f'"answer_type" is "{answer_type:.40}", and must be one of {", ".join(SCORES)}')
    if answer_type != "open" and not all(map(letters, answers)):
        raise ValueError(f'the answer to a question with choices must be letters such as "B", and is {answers!r:.40}')
    return answer_type


def _documents(context: object) -> list[str]:
    """A context is one text, or a list of texts or of objects with `title` and `text`."""
    parts = context if isinstance(context, list) else [context]
    return [printable(part) if isinstance(part, str) else _written(Document.from_row(part)) for part in parts]


def _written(document: Document) -> str:
    return f"{document.title}\n{document.text}".strip()


@functools.cache
def made_up_questions(hops: int) -> Tasks:
    """Each question has the pages that lead to its answer, among others of the same split."""
    pages = {page.title: _written(page) for page in world.pages()}
    questions = world.questions(hops)
    people = {split: [task.id for task in questions.split(split)] for split in ("train", "heldout")}
    tasks = []
    for task in questions:
        needed = [evidence.title for evidence in task["evidence"]]
        others = Random(derive_seed("Documents", task.id)).sample(people[task.split], _MADE_UP_DOCUMENTS)
        names = list(dict.fromkeys([*needed, *others]))[:_MADE_UP_DOCUMENTS]
        documents = [pages[name] for name in names]
        fields = {"documents": documents, "answers": task["answers"], "answer_type": "open", "searches": needed}
        tasks.append(Task(task.id, task.prompt, fields, task.split))
    return Tasks(tasks)
