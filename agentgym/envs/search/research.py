"""One episode's searches, whichever protocol asks for them."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from agentgym.base.seeds import derive_seed
from agentgym.core.tasks import Task
from agentgym.envs.search.documents import Document, printable
from agentgym.envs.search.index import Index
from agentgym.envs.search.library import Library
from agentgym.envs.search.metrics import f1, substring
from agentgym.envs.search.questions import Evidence

MAX_QUERY_CHARS = 1000
_DRAWS_PER_DISTRACTOR = 20  # a tiny corpus may have too few documents left over


@dataclass(frozen=True, eq=False)
class Rules:
    """How searches are answered and rewarded. Forks share it."""

    library: Library
    top_k: int
    evidence_reward: float
    distractors: int
    distractor_index: Index | None
    notes: bool = False
    """Whether each turn's `info` has `turn_notes`."""

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def random_move(self, rng: np.random.Generator) -> tuple[bool, str]:
        """Whether to search or answer, and with what: some task's question, or some task's answer."""
        task = self.library.tasks[int(rng.integers(len(self.library.tasks)))]
        return (True, task.prompt) if rng.random() < 2 / 3 else (False, task["answers"][0])


def _is_evidence(document: Document, piece: Evidence) -> bool:
    return piece.name in (document.id, document.title)


def _id_of(document: Document) -> str:
    """A title will not do, since several passages may share one."""
    return document.id or f"{derive_seed(document.contents):016x}"


class Research:
    def __init__(self, rules: Rules, task: Task) -> None:
        self._rules = rules
        self._question = task.prompt
        self._evidence = rules.library.evidence[task.id]
        self._missing = list(self._evidence)
        self._asked: set[str] = set()
        self._accepted = task["answers"]
        self._seen: list[Document] = []
        self._evidence_seen: list[Document] = []
        self._shown_this_turn: list[Document] | None = None  # None until the turn searches

    async def search(self, query: str, rng: np.random.Generator) -> tuple[list[Document], float]:
        """The documents to show, and the reward for the evidence among them that is new."""
        rules = self._rules
        query = _as_sent(query)
        self._asked.add(query)
        self._shown_this_turn = self._shown_this_turn or []
        if not query:
            return [], 0.0
        hits = await rules.library.retriever.retrieve(query, rules.top_k)
        found = [piece for piece in self._missing if any(_is_evidence(hit, piece) for hit in hits)]
        self._missing = [piece for piece in self._missing if piece not in found]
        self._evidence_seen += [hit for hit in hits if any(_is_evidence(hit, piece) for piece in self._evidence)]
        for distractor in await self._distractors(query, hits, rng):
            hits.insert(int(rng.integers(len(hits) + 1)), distractor)
        reward = rules.evidence_reward * len(found) / len(self._evidence) if found else 0.0
        self._seen += hits
        self._shown_this_turn += hits
        return hits, reward

    def end_turn(self) -> dict[str, Any]:
        """The notes on a turn: the ids of the passages that it was shown, or None if it did not search."""
        shown = self._shown_this_turn
        self._shown_this_turn = None
        return {"passages": None if shown is None else [_id_of(document) for document in shown]}

    def result(self, answer: str | None, *, well_formed: bool) -> dict[str, Any]:
        """The further notes on the last turn."""
        return {
            "answer": answer,
            "well_formed": well_formed,
            "f1": f1(answer, self._accepted) if answer else 0.0,
            "answer_retrieved": any(substring(document.contents, self._accepted) for document in self._seen),
            "evidence": [document.contents for document in dict.fromkeys(self._evidence_seen)],
            "evidence_missing": len(self._missing),
        }

    async def _distractors(self, query: str, hits: list[Document], rng: np.random.Generator) -> list[Document]:
        """A file's best matches, made up to the number with random ones; with no file, random documents."""
        wanted = self._rules.distractors
        index = self._rules.distractor_index
        if not wanted:
            return []
        pool = index.documents if index else self._rules.library.documents
        drawn = [pool[i] for i in rng.integers(len(pool), size=wanted * _DRAWS_PER_DISTRACTOR)]
        if index:  # these may pose as evidence, under its very title
            drawn[:0] = await index.retrieve(query, wanted)
        else:
            drawn = [
                document for document in drawn if not any(_is_evidence(document, piece) for piece in self._evidence)
            ]
        return [document for document in dict.fromkeys(drawn) if document not in hits][:wanted]

    def next_query(self) -> str | None:
        """The oracle's search: for each missing piece of evidence once, or for the question if none is known."""
        queries = [piece.query or f"{piece.name} {self._question}" for piece in self._missing]
        queries = queries if self._evidence else [self._question]
        return next((query for query in map(_as_sent, queries) if query not in self._asked), None)


def _as_sent(query: str) -> str:
    """Nothing that the agent writes may be a reason for a server to fail."""
    return " ".join(printable(query.strip()[:MAX_QUERY_CHARS]).replace("\0", " ").split())
