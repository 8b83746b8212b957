import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal, TypeAlias

from pydantic import PositiveInt

from agentgym.methods.judging import ask, json_objects, transcript
from agentgym.methods.tasks.order import weighted_parts
from agentgym.methods.tasks.shuffled import shuffled
from agentgym.seams import (
    Assignment,
    ConfigError,
    InfrastructureError,
    ModelOption,
    Needs,
    Share,
    Task,
    Tree,
    gather,
    quoted,
)

_log = logging.getLogger("agentgym")

_Mode: TypeAlias = Literal["prune", "expand", "revise", "compress"]

_ADDITIONS: dict[_Mode, int] = {"prune": 0, "expand": 2, "revise": 1, "compress": 0}
_GOALS: dict[_Mode, str] = {
    "prune": "There are too many cards. Delete or shorten some, and add none.",
    "expand": "The agent mostly fails. You may add up to 2 cards.",
    "revise": "The agent sometimes fails. Improve the cards. You may add 1.",
    "compress": "The agent mostly succeeds. Delete or shorten the cards that it no longer needs, and add none.",
}
_MOST_EDITS = 4
_TASKS_FOR_AN_EDIT = 2
_CHARS_IN_A_TOKEN = 4
_MOST_FAILURES = 5


@dataclass
class PATS:
    """PATS shows guidance cards in training prompts, and has a model add or remove cards as the policy improves.

        m = (1 - rate) * m + rate * the mean success of the type's groups in this step

    Each type of task has a bank of cards, and an m that starts at 0. Between steps the editor reads the type's latest
    groups and proposes up to 4 edits, each of which must cite 2 tasks. It may add 2 cards while m is below `low`, and 1
    up to `high`. Above that, or if the bank is too large, it may add none, and its edits are taken only if they make
    the bank shorter. The policy is trained on the prompt with its cards, and evaluation shows none.

    Episodes that were shown cards count in `guided/success_rate`, and m measures success with that help. If the editor
    fails, the bank stays as it is and there is a warning. Five failures in a row stop the run.

    Source: arXiv 2607.21419.

    Provenance: third-party notes, and the numbers are those of one adaptation of the repository shi-yipeng/PATS.

    Checked against: cases worked out from those notes.

    Where we differ: there is no supervised warm-up with cards. The wording of the request and the form and amount of
    the evidence are ours, and a token is taken to be four characters.

    Args:
        editor: The model that edits the cards.
        type_field: The field that holds a task's type. By default each part of a mix is a type, and any other
            environment has only one.
        rate: How far m moves in a step.
        low: The m below which the bank grows fastest.
        high: The m above which the bank must shrink.
        max_cards: A bank with more cards than this must shrink.
        max_bank_tokens: So must a bank with more tokens than this.
        evidence: How many of a type's latest groups the editor reads.
        max_episode_chars: It reads this much of the end of one success and one failure from each group.
        max_tokens: The most tokens in its reply.
    """

    editor: ModelOption = "judge"
    type_field: str | None = None
    rate: Share = 0.1
    low: Share = 0.3
    high: Share = 0.85
    max_cards: PositiveInt = 30
    max_bank_tokens: PositiveInt = 2000
    evidence: PositiveInt = 8
    max_episode_chars: PositiveInt = 1500
    max_tokens: PositiveInt = 1024

    def __post_init__(self) -> None:
        if self.low > self.high:
            raise ConfigError("task_sampler.low is above task_sampler.high. Lower it.")
        if self.evidence < _TASKS_FOR_AN_EDIT:
            raise ConfigError("An edit must cite two tasks, so task_sampler.evidence must be at least 2. Raise it.")
        self.state: dict[str, dict[str, Any]] = {}  # by type
        self._types: dict[str, str] = {}  # by task

    @property
    def needs(self) -> Needs:
        return Needs(state=True, observe=self.observe, check_tasks=self._find_types)

    async def __call__(self, tasks: Sequence[Task], count: int, step: int, seed: int) -> list[Assignment]:
        if not self._types:
            self._find_types(tasks)
        await gather([self._edit(name, bank) for name, bank in self.state.items() if bank["is_due"]])
        return [Assignment(task, self._guidance(task)) for task in shuffled(tasks, count, step, seed)]

    def observe(self, trees: Sequence[Tree]) -> None:
        by_type: dict[str, list[Tree]] = defaultdict(list)
        for tree in trees:
            if tree.scored and tree.task in self._types:
                by_type[self._types[tree.task]].append(tree)
        for name, groups in by_type.items():
            bank = self.state.setdefault(name, {"cards": [], "mastery": 0.0, "evidence": [], "failures": 0})
            success = fmean(fmean(episode.success for episode in tree.scored) for tree in groups)
            bank["mastery"] += self.rate * (success - bank["mastery"])
            bank["evidence"] = [*bank["evidence"], *map(self._evidence, groups)][-self.evidence :]
            bank["is_due"] = True

    def _find_types(self, tasks: Sequence[Task]) -> None:
        parts = {task.id: name for name, own in weighted_parts(tasks).items() for task in own}
        for task in tasks:
            if self.type_field and self.type_field not in task:
                raise ConfigError(f'Task {task.id} has no "{self.type_field}" field. Change task_sampler.type_field.')
            self._types[task.id] = str(task[self.type_field]) if self.type_field else parts.get(task.id, "all")

    def _guidance(self, task: Task) -> str:
        cards = self.state.get(self._types[task.id], {}).get("cards")
        return "\n".join(["Guidance:", *(f"- {card}" for card in cards)]) if cards else ""

    def _evidence(self, tree: Tree) -> dict[str, str]:
        wins = [episode for episode in tree.scored if episode.success]
        losses = [episode for episode in tree.scored if not episode.success]
        parts = [quoted("task_id", tree.task), f"{len(wins)} of {len(tree.scored)} attempts succeeded."]
        for tag, episodes in (("success", wins), ("failure", losses)):
            if episodes:
                parts.append(f"<{tag}>\n{transcript(episodes[0])[-self.max_episode_chars :]}\n</{tag}>")
        return {"task": tree.task, "text": "\n".join(["<group>", *parts, "</group>"])}

    def _mode(self, bank: dict[str, Any]) -> _Mode:
        cards = bank["cards"]
        if len(cards) > self.max_cards or _size(cards) > self.max_bank_tokens * _CHARS_IN_A_TOKEN:
            return "prune"
        if bank["mastery"] < self.low:
            return "expand"
        return "revise" if bank["mastery"] <= self.high else "compress"

    async def _edit(self, name: str, bank: dict[str, Any]) -> None:
        bank["is_due"] = False  # a step that draws tasks again must get the same cards
        mode = self._mode(bank)
        known = {each["task"] for each in bank["evidence"]}
        if len(known) < _TASKS_FOR_AN_EDIT or not (bank["cards"] or _ADDITIONS[mode]):
            return
        try:
            edits = await ask(self.editor, _request(bank, mode), _read_edits, max_tokens=self.max_tokens)
        except InfrastructureError as error:
            bank["failures"] += 1
            if bank["failures"] >= _MOST_FAILURES:
                raise InfrastructureError(f"The editor of the cards failed in five steps in a row. {error}") from error
            _log.warning('The cards of the type "%s" stay as they are, since their editor failed. %s', name, error)
            return
        bank["failures"] = 0
        backed = [edit for edit in edits if len(known & set(map(str, edit["tasks"]))) >= _TASKS_FOR_AN_EDIT]
        cards = _edited(bank["cards"], backed, _ADDITIONS[mode])
        if _ADDITIONS[mode] or _size(cards) < _size(bank["cards"]):
            bank["cards"] = cards


def _size(cards: Sequence[str]) -> int:
    return sum(map(len, cards))


def _request(bank: dict[str, Any], mode: _Mode) -> str:
    cards = [quoted(f"card_{number}", card) for number, card in enumerate(bank["cards"], 1)]
    instructions = (
        "The agent is shown the cards with every task of this type. A card is a sentence or two of general advice, and "
        f"never one task's answer. {_GOALS[mode]} Reply with a JSON object like "
        '{"edits": [{"do": "add", "update" or "delete", "card": its number unless it is new, "text": its new text, '
        f'"tasks": the ids of two or more tasks that show the need}}]}}, with at most {_MOST_EDITS} edits.'
    )
    evidence = [each["text"] for each in bank["evidence"]]
    return "\n\n".join([*(cards or ["There are no cards yet."]), *evidence, instructions])


def _read_edits(reply: str) -> list[dict[str, Any]] | None:
    for found in json_objects(reply):
        if isinstance(edits := found.get("edits"), list):
            return [edit for edit in edits if isinstance(edit, dict) and isinstance(edit.get("tasks"), list)]
    return None


def _edited(cards: Sequence[str], edits: Sequence[dict[str, Any]], additions: int) -> list[str]:
    """The cards after the first edits that are allowed. Numbers mean the cards as the editor saw them."""
    numbered = {str(number): card for number, card in enumerate(cards, 1)}
    added: list[str] = []
    made = 0
    for edit in edits:
        number = str(edit.get("card"))
        text = " ".join(edit["text"].split()) if isinstance(edit.get("text"), str) else ""
        is_new = bool(text) and text not in (*numbered.values(), *added)
        match edit.get("do"):
            case "add" if is_new and len(added) < additions:
                added.append(text)
            case "update" if is_new and number in numbered:
                numbered[number] = text
            case "delete" if number in numbered:
                del numbered[number]
            case _:
                continue
        made += 1
        if made == _MOST_EDITS:
            break
    return [*numbered.values(), *added]
