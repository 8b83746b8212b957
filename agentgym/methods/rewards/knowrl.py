import math
import re
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

from pydantic import PositiveInt

from agentgym.methods.judging import ask, json_objects
from agentgym.methods.rewards.reasoning import task_text
from agentgym.methods.rewards.unpaid import unpaid
from agentgym.methods.steps import taken_turns
from agentgym.seams import (
    ConfigError,
    Episode,
    ModelOption,
    RunContext,
    Task,
    Tree,
    gather,
    load_async_function,
    quoted,
)

_SPLIT = (
    "List the atomic facts about the world that this reasoning states, each as a sentence that stands alone. Reply "
    'with a JSON object like {"facts": [the sentences]}. The list may be empty.'
)
_CHECK = 'Do the passages support the fact? Reply with {"supported": true} or {"supported": false}.'
_GRADE = (
    'Compare the answer with the reference. Reply with {"grade": "right"} or {"grade": "wrong"}, or with '
    '{"grade": "abstains"} if it says that it does not know.'
)
_GRADES = {"right": 2.0, "abstains": 1.0, "wrong": -1.0}
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_ANSWER = re.compile(r"\s*<answer>((?:(?!</?answer>).)*)</answer>\s*", re.DOTALL)


class _Reply(NamedTuple):
    reasoning: str
    answer: str
    is_well_formed: bool


@dataclass(frozen=True)
class KnowRL:
    """KnowRL pays for reasoning whose facts are supported by passages, and more for abstaining than for being wrong.

        f = the share of the n facts that are supported, times exp(1 - 10 / n) if n <= 10
        R = (2 if right, 1 if it abstains, -1 if wrong) + f + (1 if well formed, else -1)

    The judge splits the last reply's reasoning into facts, checks each against passages, and grades the answer against
    the task's `answer`. A well-formed reply has reasoning, in `<think>` tags or the model's own, and then only
    `<answer>...</answer>`, so the environment's prompt must ask for that. An episode with no turn counts as wrong.

    Source: arXiv 2506.19807.

    Provenance: the authors' code.

    Checked against: cases worked out from a description of that code.

    Where we differ: in their code f counts only for a wrong answer, and by default we always add it. With no facts,
    our f is 0. The prompts, the default retrieval and the number of passages are ours.

    Args:
        judge: The model that splits, checks and grades.
        retriever: "file.py:name" of a function `name(fact, task)`, which may be async and returns a list of passages,
            best first. By default they are those of the task's field `passages` that share most words with the fact.
        passages: How many passages each fact is checked against.
        facts_count: "always", or "if_wrong" as in their code.
        max_tokens: The most tokens in each of the judge's replies.
        keep_rewards: Whether the environment's rewards still count. Otherwise they move to `scores`.
    """

    judge: ModelOption = "judge"
    retriever: str | None = None
    passages: PositiveInt = 5
    facts_count: Literal["always", "if_wrong"] = "always"
    max_tokens: PositiveInt = 2048
    keep_rewards: bool = False

    def __post_init__(self) -> None:
        if self.retriever is not None:
            load_async_function(self.retriever)

    async def __call__(self, tree: Tree, run: RunContext) -> Tree:
        task = run.task(tree.task)
        if task.get("answer") is None:
            raise ConfigError(f'rewards.knowrl grades against "answer", and task {task.id} has none. Add that field.')
        if self.retriever is None and not task.get("passages"):
            raise ConfigError(f'Task {task.id} has no "passages". Add that field, or set rewards.knowrl.retriever.')
        replies = [_last_reply(episode) for episode in tree.episodes]
        distinct = list(dict.fromkeys(replies))
        question = task_text(tree.episodes[0])
        judged = dict(
            zip(distinct, await gather([self._judge(each, question, task) for each in distinct]), strict=True)
        )
        if not self.keep_rewards:
            tree = unpaid(tree)
        tree = tree.with_rewards("knowrl_answer", [judged[reply][0] for reply in replies])
        tree = tree.with_rewards("knowrl_facts", [judged[reply][1] for reply in replies])
        return tree.with_rewards("knowrl_format", [1.0 if reply.is_well_formed else -1.0 for reply in replies])

    async def _judge(self, reply: _Reply, question: str, task: Task) -> tuple[float, float]:
        """The rewards for the answer and for the facts."""
        grade = "wrong"
        if reply.answer:
            request = "\n".join([question, quoted("reference", task["answer"]), quoted("answer", reply.answer), _GRADE])
            grade = await ask(self.judge, request, _read_grade, max_tokens=self.max_tokens)
        facts_count = self.facts_count == "always" or grade == "wrong"
        return _GRADES[grade], await self._factuality(reply.reasoning, task) if facts_count else 0.0

    async def _factuality(self, reasoning: str, task: Task) -> float:
        if not reasoning:
            return 0.0
        request = f"{quoted('reasoning', reasoning)}\n{_SPLIT}"
        facts = await ask(self.judge, request, _read_facts, max_tokens=self.max_tokens)
        if not facts:
            return 0.0
        share = fmean(await gather([self._is_supported(fact, task) for fact in facts]))
        return share * min(1.0, math.exp(1 - 10 / len(facts)))

    async def _is_supported(self, fact: str, task: Task) -> bool:
        passages = (await self._retrieve(fact, task))[: self.passages]
        if not passages:
            return False
        request = "\n".join([*(quoted("passage", each) for each in passages), quoted("fact", fact), _CHECK])
        return await ask(self.judge, request, _read_support, max_tokens=self.max_tokens)

    async def _retrieve(self, fact: str, task: Task) -> list[str]:
        found = await load_async_function(self.retriever)(fact, task) if self.retriever else task["passages"]
        passages = [found] if isinstance(found, str) else found
        if not (isinstance(passages, list | tuple) and all(isinstance(each, str) for each in passages)):
            raise ConfigError(f"The passages for task {task.id} are {found!r:.60}. Give a list of texts.")
        if self.retriever:
            return list(passages)
        return sorted(passages, key=lambda passage: -len(_words(passage) & _words(fact)))


def _last_reply(episode: Episode) -> _Reply:
    moves = taken_turns(episode)
    if not moves:
        return _Reply("", "", is_well_formed=False)
    [message] = moves[-1].action.messages
    thought = _THOUGHT.match(message.content)
    reasoning = (thought[1] if thought else message.reasoning).strip()
    rest = message.text[thought.end() :] if thought else message.text
    answer = _ANSWER.fullmatch(rest)
    return _Reply(reasoning, (answer[1] if answer else rest).strip(), is_well_formed=bool(reasoning and answer))


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def _last_value(reply: str, key: str) -> object:
    return next((each[key] for each in reversed(json_objects(reply)) if key in each), None)


def _read_grade(reply: str) -> str | None:
    grade = str(_last_value(reply, "grade")).lower()
    return grade if grade in _GRADES else None


def _read_facts(reply: str) -> list[str] | None:
    """A fact that is repeated counts once."""
    facts = _last_value(reply, "facts")
    if not (isinstance(facts, list) and all(isinstance(fact, str) for fact in facts)):
        return None
    return list(dict.fromkeys(facts))


def _read_support(reply: str) -> bool | None:
    supported = _last_value(reply, "supported")
    return supported if isinstance(supported, bool) else None
