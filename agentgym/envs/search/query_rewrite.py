"""Write the searches for a question, which another model then answers from their results."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from agentgym.base.validation import validate, whole_number
from agentgym.core.messages import Action, Message
from agentgym.core.replies import marked_answers
from agentgym.core.tasks import Data, Task
from agentgym.envs.search import world
from agentgym.envs.search.documents import Document, fit
from agentgym.envs.search.index import Index
from agentgym.envs.search.library import library_of, made_up_library
from agentgym.envs.search.metrics import exact_match, f1, substring
from agentgym.envs.search.options import MAX_HITS, refuse_two_corpora, refuse_without_data
from agentgym.envs.search.research import Research, Rules
from agentgym.gym.env import Env, Info, Start, Step, not_running
from agentgym.gym.players.speaker import ChatModel, chat_model

_SERVER_SECONDS = 60.0
_READER_TOKENS = 64
_FOR_THE_READER = "Answer the question in as few words as possible, and write nothing else."


class QueryRewrite(Env):
    """Rewrite-Retrieve-Read (arXiv 2305.14283). The agent writes only the queries, and a frozen reader answers.

        R = exact match + F1 + hit

    The hit is 1 if the results hold an accepted answer, and otherwise -1.

    Args:
        data: Questions, as for the search environment. Without it, wordy questions about its made-up world.
        reader: The model that answers: a role, a model's name or folder, an endpoint's table, or a function.
            Without one, the hit alone is the reward and decides success.
        closed_book: Whether the reader also answers with no results. That is logged, and is no part of the reward.
        corpus: A file of documents to search, in place of the paragraphs that come with the questions.
        server: The URL of a Search-R1 retrieval server to ask instead.
        max_queries: How many of the agent's queries are run.
        top_k: Documents that each query returns.
        max_results_chars: The longest documents lose their ends to fit.
    """

    blocking = False
    reward_floors = {"list answers": "A query that has the right name among others is still a good search."}  # noqa: RUF012

    def __init__(
        self,
        data: Data | None = None,
        *,
        reader: Any = None,
        closed_book: bool = True,
        heldout: float | Data | None = None,
        prompt_field: str | None = None,
        corpus: str | os.PathLike[str] | None = None,
        server: str | None = None,
        max_queries: int = 3,
        top_k: int = 3,
        max_results_chars: int = 6000,
    ) -> None:
        if data is None:
            refuse_without_data(heldout=heldout, prompt_field=prompt_field, corpus=corpus, server=server)
            library = replace(made_up_library(1), tasks=world.wordy_questions())
        else:
            refuse_two_corpora(corpus, server)
            served = None if server is None else (str(server), _SERVER_SECONDS)
            library = library_of(data, heldout, prompt_field, corpus, served)
        self.tasks = library.tasks
        self._rules = Rules(library, validate("top_k", top_k, whole_number(1, MAX_HITS)), 0.0, 0, None)
        self._max_queries = validate("max_queries", max_queries, whole_number(1))
        self._max_results_chars = validate("max_results_chars", max_results_chars, whole_number(1))
        self._reader = None if reader is None else chat_model("reader", reader)
        self._closed_book = validate("closed_book", closed_book, bool)
        self._running = False
        self.system_prompt = (
            f"Write up to {max_queries} short search queries that will find the answer to the question. "
            "Put a semicolon between them, and write nothing else."
        )
        if isinstance(library.retriever, Index):
            self._data_digests = {"corpus": library.retriever.digest}

    async def areset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        start = await super().areset(seed=seed, options=options)
        self._running = True
        return start

    async def astep(self, action: Action) -> Step:
        message = Message.from_action(action)
        if not self._running:
            raise not_running()
        self._running = False
        accepted = self.task["answers"]
        results = fit([document.contents for document in await self._search(message.content)], self._max_results_chars)
        is_hit = bool(substring(results, accepted))
        rewards = {"hit": 1.0 if is_hit else -1.0}
        info: Info = {"messages": [], "success": is_hit, "unseen": results}
        if self._reader is not None:
            answer = await self._read(self._reader, results)
            rewards |= {"exact_match": exact_match(answer, accepted), "f1": f1(answer, accepted)}
            info |= {"success": bool(rewards["exact_match"]), "unseen": f"{results}\n\nThe reader: {answer}"}
            if self._closed_book:
                info["episode_scores"] = {"closed_book": exact_match(await self._read(self._reader, ""), accepted)}
        return "", sum(rewards.values()), True, False, info | {"outcome_rewards": rewards}

    async def _search(self, reply: str) -> list[Document]:
        queries = [query for query in re.split(r"[;\n]", reply) if query.strip()]
        research = Research(self._rules, self.task)
        found: list[Document] = []
        for query in queries[: self._max_queries]:
            hits, _ = await research.search(query, self.np_random)
            found += hits
        return list(dict.fromkeys(found))

    async def _read(self, reader: ChatModel, results: str) -> str:
        """The reader gets the task's own question, so that the agent can tell it nothing but through the results."""
        request = f"{results}\n\nQuestion: {self.task.prompt}".strip()
        messages = [Message("system", _FOR_THE_READER), Message("user", request)]
        reply = await reader.chat(messages, (), temperature=0.0, max_tokens=_READER_TOKENS, seed=0)
        return [reply.content, *marked_answers(reply.content)][-1]

    def oracle(self) -> Action:
        """The last pieces of evidence come first, since the answer is at the end of a chain."""
        evidence = self._rules.library.evidence[self.task.id]
        queries = [piece.query or piece.name for piece in reversed(evidence)] or [self.task.prompt]
        return "; ".join(re.sub(r"[;\n]", " ", query) for query in queries[: self._max_queries])

    def random_action(self, rng: np.random.Generator) -> Action:
        return self.tasks[int(rng.integers(len(self.tasks)))].prompt

    def _evaluation_notes(self, tasks: Sequence[Task]) -> dict[str, str]:
        return {"reader": self._reader._name()} if self._reader else {}
