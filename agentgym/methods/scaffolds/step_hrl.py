import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypedDict

from pydantic import NonNegativeInt, PositiveInt

from agentgym.methods.judging import ask, json_objects, transcript
from agentgym.methods.steps import taken_turns
from agentgym.seams import (
    Attempt,
    Episode,
    InfrastructureError,
    Message,
    ModelOption,
    Needs,
    Node,
    RunContext,
    StepResult,
    Tree,
    Turn,
    derive_seed,
    gather,
)

ROLE = "step_hrl_role"
"""The key under which a turn's notes name its role."""
ROLES = ("planner", "actor", "summariser")

_PLAN = "You are the planner. Reply with the next subtask, in one short sentence."
_ACT = (
    "You are the actor. Reply with the next action for this subtask. Before any tool call, also write the line "
    '"Subtask done: yes" if that action finishes the subtask, or else "Subtask done: no".'
)
_SUMMARISE = (
    "You are the summariser. Reply with the new progress note, in at most 60 words: what has been done and found for "
    "this subtask."
)
_SPLIT = (
    "Split these {count} turns into subtasks, each of one or more turns in a row. Word each as an instruction that "
    "uses only what was known before its first turn. Reply with a JSON list that has an object for each, in order, "
    'like {{"subtask": one short sentence, "last_turn": its number}}.'
)
_DONE = re.compile(r"subtask done:\s*(yes|no)\b\.?", re.IGNORECASE)


@dataclass(frozen=True)
class StepHRL:
    """STEP-HRL has one model play three roles, each from a short prompt with no history.

        planner:    task, subtasks so far, last note, observation -> the next subtask
        actor:      subtask, note, observation                    -> an action, and whether the subtask is done
        summariser: subtask, note, action, its result             -> the new note

    A subtask starts with an empty note. The planner's and the summariser's replies are turns with `summary` set, which
    the environment never sees. It gets the actor's reply without the line "Subtask done". A model must be large, or
    be trained with the preset `step-hrl`, to follow this.

    Source: the repository TonyStark042/STEP-HRL.

    Provenance: the authors' code.

    Checked against: cases worked out from a description of that code.

    Where we differ: the wording of the prompts is ours, and the planner and the actor also see the environment's system
    prompt. A reply that does not say whether the subtask is done leaves it open.

    Args:
        note_tokens: The most tokens in a note or a subtask.
    """

    note_tokens: PositiveInt = 150

    async def __call__(self, attempt: Attempt) -> StepResult:
        assert attempt.prompt is not None
        progress = _Progress.after(attempt.prompt, attempt.turns)
        if progress.action is not None:
            progress.note = await self._think(attempt, "summariser", progress.for_summariser())
        if progress.is_done:
            progress.begin(await self._think(attempt, "planner", progress.for_planner()))
        turn = await attempt.ask(progress.for_actor(), attempt.env.tools)
        return await attempt.step(_in_role(turn, "actor"))

    async def _think(self, attempt: Attempt, role: str, messages: Sequence[Message]) -> str:
        turn = await attempt.ask(messages, max_tokens=self.note_tokens)
        attempt.turns.append(_in_role(turn, role))
        return _said(turn)


class _Label(TypedDict):
    """What the annotator adds to one of the expert's turns."""

    subtask: str
    is_done: bool
    note: str


@dataclass
class StepHRLRoles:
    """STEP-HRL's first stage rewrites an expert's episodes as turns of the planner, the actor and the summariser.

    An annotator splits each episode into subtasks, and answers the summariser's prompt after each action. Every turn
    is then written under the very prompt that the scaffold `step_hrl` gives it, ready to be imitated. No reward
    changes. An episode that was played under that scaffold stays as it is.

    Source: the repository TonyStark042/STEP-HRL.

    Provenance: the authors' code.

    Checked against: cases worked out from a description of that code.

    Where we differ: they annotate their data beforehand, and we do so as it is first drawn. The prompts are ours.

    Args:
        annotator: The model that writes the subtasks and the notes. A whole episode must fit in its context.
        failures: Whether episodes that failed are rewritten too. Otherwise their turns get the weight 0.
        max_tokens: The most tokens in each of the annotator's replies.
        remembered: For how many episodes the annotations are kept, so that later epochs need not ask again.
    """

    annotator: ModelOption = "annotator"
    failures: bool = False
    max_tokens: PositiveInt = 1024
    remembered: NonNegativeInt = 10_000
    state: dict[str, list[_Label]] = field(init=False, default_factory=dict)

    @property
    def needs(self) -> Needs:
        return Needs(state=True)

    async def __call__(self, tree: Tree, run: RunContext) -> Tree:
        flat = [each for each in tree.episodes if _moves(each) and ROLE not in each.turns[0].notes]
        keys = {each: str(derive_seed(transcript(each))) for each in flat if each.success or self.failures}
        distinct = {key: episode for episode, key in keys.items()}
        for key in distinct:  # places are taken before any waiting, so they do not depend on timing
            if len(self.state) < self.remembered:
                self.state.setdefault(key, [])
        labels = dict(zip(distinct, await gather([self._labels(*each) for each in distinct.items()]), strict=True))
        episodes = []
        for episode in tree.episodes:
            if episode in keys:
                episodes.append(await _rewritten(episode, labels[keys[episode]], run))
            else:
                episodes.append(episode if episode.success or self.failures else _not_imitated(episode))
        return replace(tree, episodes=tuple(episodes))

    async def _labels(self, key: str, episode: Episode) -> list[_Label]:
        labels = self.state.get(key) or await self._annotate(episode)
        if key in self.state:
            self.state[key] = labels
        return labels

    async def _annotate(self, episode: Episode) -> list[_Label]:
        assert episode.prompt is not None
        moves = _moves(episode)
        request = f"{transcript(episode, moves)}\n\n{_SPLIT.format(count=len(moves))}"
        by_last_turn = await ask(
            self.annotator, request, lambda reply: _read_subtasks(reply, len(moves)), max_tokens=self.max_tokens
        )
        progress = _Progress.after(episode.prompt, ())
        subtasks = iter(by_last_turn.values())
        labels = []
        for number, move in enumerate(moves, 1):
            if progress.is_done:
                progress.begin(next(subtasks))
            progress.take(move, is_done=number in by_last_turn)
            progress.note = await self._note(progress) if number < len(moves) else ""
            labels.append(_Label(subtask=progress.subtasks[-1], is_done=progress.is_done, note=progress.note))
        return labels

    async def _note(self, progress: "_Progress") -> str:
        reply = await self.annotator.chat(progress.for_summariser(), max_tokens=self.max_tokens)
        if reply.cut_short or not reply.content.strip():
            raise InfrastructureError("The annotator's note is empty or was cut short. Raise the option max_tokens.")
        return str(reply.content.strip())


@dataclass
class _Progress:
    """All that the three roles are told of an episode."""

    system: list[Message]
    task: list[Message]
    observation: Sequence[Message]
    subtasks: list[str] = field(default_factory=list)
    note: str = ""
    action: str | None = None
    is_done: bool = True
    """Whether the planner is due."""

    @classmethod
    def after(cls, prompt: Node, turns: Sequence[Turn]) -> "_Progress":
        system = [message for message in prompt.messages if message.role == "system"]
        task = [message for message in prompt.messages if message.role != "system"]
        progress = cls(system, task, prompt.messages[-1:])
        for turn in turns:
            if turn.notes[ROLE] == "planner":
                progress.begin(_said(turn))
            elif turn.notes[ROLE] == "summariser":
                progress.note = _said(turn)
            else:
                verdicts = _DONE.findall(_said(turn)) or ["no"]
                progress.take(turn, is_done=verdicts[-1].lower() == "yes")
        return progress

    def begin(self, subtask: str) -> None:
        self.subtasks.append(subtask)
        self.note = ""

    def take(self, move: Turn, *, is_done: bool) -> None:
        self.action = replace(move.action.messages[0], content=_without_verdict(move)).text
        self.observation = move.observation.messages if move.observation else ()
        self.is_done = is_done

    def for_planner(self) -> list[Message]:
        parts = {"Task": _text(self.task), "Subtasks so far": "\n".join(self.subtasks), "Note": self.note}
        if self.action is None:  # the task is the first observation
            return [*self.system, _request(parts, _PLAN, self.task)]
        parts["Observation"] = _text(self.observation)
        return [*self.system, _request(parts, _PLAN, [*self.task, *self.observation])]

    def for_actor(self) -> list[Message]:
        parts = {"Subtask": self.subtasks[-1], "Note": self.note, "Observation": _text(self.observation)}
        return [*self.system, _request(parts, _ACT, self.observation)]

    def for_summariser(self) -> list[Message]:
        parts = {"Subtask": self.subtasks[-1], "Note": self.note, "Action": self.action or ""}
        parts["Result"] = _text(self.observation)
        return [_request(parts, _SUMMARISE, self.observation)]


async def _rewritten(episode: Episode, labels: Sequence[_Label], run: RunContext) -> Episode:
    """The turns that the scaffold would have recorded, had the policy replied as the expert and the annotator did."""
    assert episode.prompt is not None
    policy = run.models["policy"]
    progress = _Progress.after(episode.prompt, ())
    turns: list[Turn] = []

    async def think(role: str, request: Sequence[Message], reply: str) -> None:
        nodes = await policy.tokenize([*request, Message("assistant", reply)])
        turns.append(_in_role(Turn(nodes[-1]), role))

    for move, label in zip(_moves(episode), labels, strict=True):
        if progress.is_done:
            await think("planner", progress.for_planner(), label["subtask"])
            progress.begin(label["subtask"])
        verdict = "yes" if label["is_done"] else "no"
        reply = replace(move.action.messages[0], content=f"{_said(move)}\nSubtask done: {verdict}".strip())
        *_, action = await policy.tokenize([*progress.for_actor(), reply], episode.prompt.tools)
        seen = move.observation and Node(action, "observation", move.observation.messages, move.observation.text)
        turns.append(_in_role(replace(move, action=action, observation=seen), "actor"))
        progress.take(move, is_done=label["is_done"])
        if label["note"]:  # none follows the last action
            await think("summariser", progress.for_summariser(), label["note"])
            progress.note = label["note"]
    return replace(episode, turns=tuple(turns))


def _read_subtasks(reply: str, count: int) -> dict[int, str] | None:
    """The subtasks by their last turn, or None unless they are in order and cover every turn."""
    found = [each for each in json_objects(reply) if {"subtask", "last_turn"} <= each.keys()]
    ends = [each["last_turn"] for each in found]
    if not all(isinstance(each["subtask"], str) and each["subtask"].strip() for each in found):
        return None
    if not found or any(type(end) is not int for end in ends):
        return None
    if ends != sorted(set(ends)) or ends[0] < 1 or ends[-1] != count:
        return None
    return {each["last_turn"]: each["subtask"].strip() for each in found}


def _request(parts: dict[str, str], instruction: str, with_pictures: Sequence[Message]) -> Message:
    sections = [f"{heading}:\n{text or '(none)'}" for heading, text in parts.items()]
    pictures = tuple(image for message in with_pictures for image in message.images)
    return Message("user", "\n\n".join([*sections, instruction]), images=pictures)


def _in_role(turn: Turn, role: str) -> Turn:
    turn = replace(turn, notes={**turn.notes, ROLE: role})
    return replace(turn, sent=_without_verdict(turn)) if role == "actor" else replace(turn, summary=True)


def _not_imitated(episode: Episode) -> Episode:
    return replace(episode, turns=tuple(replace(turn, scores={**turn.scores, "weight": 0.0}) for turn in episode.turns))


def _without_verdict(turn: Turn) -> str:
    return _DONE.sub("", _said(turn)).strip()


def _moves(episode: Episode) -> list[Turn]:
    return taken_turns(episode)


def _said(turn: Turn) -> str:
    return turn.action.messages[0].content.strip()


def _text(messages: Sequence[Message]) -> str:
    return "\n".join(message.text for message in messages)
