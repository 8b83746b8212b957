"""Answer a question from passages, most of which are what a search agent met on its way and did not need."""

import functools
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from agentgym.base.errors import ConfigError
from agentgym.base.readings import read_once
from agentgym.base.seeds import derive_seed
from agentgym.base.validation import validate, whole_number
from agentgym.core.messages import Action, Message
from agentgym.core.replies import marked_answers
from agentgym.core.tasks import Data, Task
from agentgym.core.tree_files import read_trees
from agentgym.envs.search import tags
from agentgym.envs.search.documents import Document
from agentgym.envs.search.index import Index
from agentgym.envs.search.library import Library, library_of, made_up_library
from agentgym.envs.search.metrics import exact_match
from agentgym.envs.search.options import MAX_HITS, made_up_hops, refuse_with_data, refuse_without_data
from agentgym.envs.search.research import MAX_QUERY_CHARS
from agentgym.gym.tool_env import ToolEnv

_HITS_PER_ONE_READ = 4


class _Traces(NamedTuple):
    queries: Mapping[str, Sequence[str]]
    """By task id."""
    digest: str


def _queries_in(message: Message) -> list[str]:
    """The searches of a reply, in either protocol."""
    queries = [str(call.arguments.get("query", "")) for call in message.tool_calls if call.name == "search"]
    tagged = tags.read_reply(message.content)
    return [*queries, tagged.argument] if tagged.action == "search" else queries


def _read_traces(path: str | os.PathLike[str]) -> _Traces:
    by_task: dict[str, set[str]] = defaultdict(set)
    for tree in read_trees(path):
        for turn in (turn for episode in tree.scored for turn in episode.turns if not turn.summary):
            by_task[tree.task].update(query[:MAX_QUERY_CHARS] for query in _queries_in(turn.action.messages[0]))
    queries = {task: sorted(own) for task, own in sorted(by_task.items()) if own}
    return _Traces(queries, f"{derive_seed(repr(queries)):016x}")


@functools.lru_cache(maxsize=16)
def _gold_passages(library: Library) -> dict[str, list[Document]]:
    """By task id."""
    named: dict[str, list[Document]] = defaultdict(list)
    for document in library.documents:
        for name in {document.id, document.title}:
            named[name].append(document)
    gold = {}
    for task, evidence in library.evidence.items():
        if not evidence:
            raise ConfigError(f'Task {task} has no "evidence". List the ids or titles of the passages that it needs.')
        for piece in evidence:
            if piece.name not in named:
                raise ConfigError(f'Task {task}: its evidence "{piece.name}" is not in the corpus. Add that passage.')
        gold[task] = list(dict.fromkeys(document for piece in evidence for document in named[piece.name]))
    return gold


class LongContext(ToolEnv):
    """The prompt has a question's evidence among distractors, as in LongTraceRL (arXiv 2605.31584).

    The distractors come from the searches that were made for the question. The hardest are taken first, which are the
    hits that the searcher was shown. Then come hits that ranked too low to be shown, and last random documents.

    Args:
        data: Questions with their evidence, as for the search environment. Without it, its made-up world.
        corpus: A file of documents, in place of the paragraphs that come with the questions.
        difficulty: Pages on the way to an answer in the made-up world, from 1 to 5. By default 2.
        traces: A run folder or a file of trees from the search environment, on the same questions. A question that it
            has no search for is given the oracle's searches, and one for the question itself.
        distractors: How many passages stand beside the evidence.
        top_k: How many hits of each search the searcher was shown.
    """

    system_prompt = (
        "Answer the question from the passages. First name each step that leads to the answer. "
        "Then write it in as few words as possible, like this: <answer>Oslo</answer>"
    )
    blocking = False
    replayable = True
    shared = ("_gold", "_traces", "_index")

    def __init__(
        self,
        data: Data | None = None,
        *,
        heldout: float | Data | None = None,
        prompt_field: str | None = None,
        corpus: str | os.PathLike[str] | None = None,
        difficulty: int | None = None,
        traces: str | os.PathLike[str] | None = None,
        distractors: int = 16,
        top_k: int = 3,
        system_prompt: str | None = None,
    ) -> None:
        super().__init__(max_turns=1, system_prompt=system_prompt)
        if data is None:
            refuse_without_data(heldout=heldout, prompt_field=prompt_field, corpus=corpus)
            library = made_up_library(made_up_hops(difficulty))
        else:
            refuse_with_data(difficulty)
            library = library_of(data, heldout, prompt_field, corpus, None)
        assert isinstance(library.retriever, Index)
        self.tasks = library.tasks
        self._library = library
        self._index = library.retriever
        self._gold = _gold_passages(library)
        self._distractors = validate("distractors", distractors, whole_number(0))
        self._top_k = validate("top_k", top_k, whole_number(1, MAX_HITS))
        self._traces: Mapping[str, Sequence[str]] = {}
        digests = {"corpus": self._index.digest}
        if traces is not None:
            self._traces, digests["traces"] = read_once(("traces", str(traces)), lambda: _read_traces(traces))
            if self._traces.keys().isdisjoint(self._gold):
                raise ConfigError(
                    f"traces={traces} has no search for these questions. Play Search-v1 on the same data."
                )
        self._data_digests = digests

    async def setup(self, task: Task) -> str:
        gold = self._gold[task.id]
        candidates = dict.fromkeys(await self._candidates(task, spare=len(gold)))
        distractors = [document for document in candidates if document not in gold][: self._distractors]
        passages = self._shuffled([*gold, *distractors])
        listed = [": ".join(filter(None, [passage.title, passage.text])) for passage in passages]
        return "\n\n".join([*listed, f"Question: {task.prompt}"])

    async def _candidates(self, task: Task, spare: int) -> list[Document]:
        """Documents that may serve as distractors, with the hardest first."""
        oracles = [piece.query or piece.name for piece in self._library.evidence[task.id]]
        read: list[Document] = []
        unread: list[Document] = []
        for query in self._traces.get(task.id) or [*oracles, task.prompt]:
            hits = await self._index.retrieve(query, self._top_k * _HITS_PER_ONE_READ)
            read += hits[: self._top_k]
            unread += hits[self._top_k :]
        documents = self._library.documents
        count = min(self._distractors + spare, len(documents))
        drawn = [documents[index] for index in self.np_random.choice(len(documents), count, replace=False)]
        return [*self._shuffled(read), *self._shuffled(unread), *drawn]

    def _shuffled(self, documents: Sequence[Document]) -> list[Document]:
        return [documents[index] for index in self.np_random.permutation(len(documents))]

    async def grade(self, answer: str) -> float:
        return exact_match([answer, *marked_answers(answer)][-1], self.task["answers"])

    def oracle(self) -> Action:
        steps = ", then ".join(dict.fromkeys(passage.title for passage in self._gold[self.task.id]))
        return f"I read about {steps}. <answer>{self.task['answers'][0]}</answer>"

    def random_action(self, rng: np.random.Generator) -> Action:
        return f"<answer>{self.tasks[int(rng.integers(len(self.tasks)))]['answers'][0]}</answer>"
