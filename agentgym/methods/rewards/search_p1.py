from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, ValidationError

from agentgym.methods.judging import ask, json_objects
from agentgym.methods.rewards.unpaid import unpaid
from agentgym.methods.searching import evidence_names, result_of, searches, texts_in
from agentgym.methods.steps import taken_turns
from agentgym.seams import Episode, ModelOption, RunContext, Task, Tree, gather, quoted, quoted_messages

_FORM = """Reply with one JSON object that has these keys.
"plan": from 0 to 1, how well the plan in the agent's first turn would answer the question. It is 0 if there is none.
"planned": the number of steps in that plan.
"done": how many of those steps its searches carried out, in any order.
"covered": how many of the reference steps its searches carried out, in any order.
"partial": 1 if its answer means the same as an accepted one, 0.5 if it is partly right, and otherwise 0.
"reasoning": 1 if its reasoning is sound, 0.8 if it has small faults, 0.5 if it has large ones, and otherwise 0."""


class _Verdict(BaseModel):
    model_config = ConfigDict(strict=True)

    plan: Annotated[float, Field(ge=0, le=1)]
    planned: NonNegativeInt
    done: NonNegativeInt
    covered: NonNegativeInt
    partial: Annotated[float, Field(ge=0, le=1)]
    reasoning: Annotated[float, Field(ge=0, le=1)]


@dataclass(frozen=True)
class SearchP1:
    """Search-P1 pays for carrying out a plan in few searches, and gives a wrong answer partial credit.

        own = plan * (done / planned) * (done / n)
        reference = (covered / reference steps) * (covered / n)
        outcome = 1 if right, and else 0.8 * partial + 0.2 * reasoning
        R = path_weight * max(own, reference) + outcome_weight * outcome + format_weight * format

    n is the number of searches. A judge rates the plan of the first turn, counts its steps that were done and the
    reference steps that were covered, and scores a wrong answer and its reasoning. R replaces the environment's
    rewards. The search environment needs `notes=true`, and a system prompt that asks for a plan.

    Source: arXiv 2602.22576.

    Provenance: third-party notes.

    Checked against: cases worked out from the formula.

    Where we differ: these are our own: the plan's scale of 0 to 1, a format of 1 for good form and else 0, the judge's
    prompt, and that each ratio is at most 1 and is 0 if its divisor is. The paper has a strong model write the
    reference steps beforehand. We read them from the task, or else take one step for each piece of its evidence.

    Args:
        judge: The model that judges.
        steps_field: The task's field that lists its reference steps.
        path_weight: The factor on the better of the two scores of the path.
        outcome_weight: The factor on the outcome.
        format_weight: The factor on the format.
        max_tokens: The most tokens in the judge's reply.
    """

    judge: ModelOption = "judge"
    steps_field: str = "reference_steps"
    path_weight: NonNegativeFloat = 0.3
    outcome_weight: NonNegativeFloat = 0.6
    format_weight: NonNegativeFloat = 0.1
    max_tokens: PositiveInt = 1024

    async def __call__(self, tree: Tree, run: RunContext) -> Tree:
        task = run.task(tree.task)
        formats = [float(result_of(episode).well_formed) for episode in tree.episodes]
        steps = texts_in(task, self.steps_field) or [f"Look up {name}." for name in evidence_names(task)]
        scores = await gather([self._path_and_outcome(episode, task, steps) for episode in tree.episodes])
        tree = unpaid(tree).with_rewards("path", [path for path, _ in scores], self.path_weight)
        tree = tree.with_rewards("answer", [outcome for _, outcome in scores], self.outcome_weight)
        return tree.with_rewards("format", formats, self.format_weight)

    async def _path_and_outcome(self, episode: Episode, task: Task, steps: Sequence[str]) -> tuple[float, float]:
        if not taken_turns(episode):
            return 0.0, 0.0
        verdict = await ask(self.judge, _request(episode, task, steps), _read_verdict, max_tokens=self.max_tokens)
        count = len(searches(episode))
        # A judge may count a step once for each search that served it, which would pay for repeats.
        done = min(verdict.done, verdict.planned)
        covered = min(verdict.covered, len(steps))
        own = verdict.plan * _ratio(done, verdict.planned) * _ratio(done, count)
        reference = _ratio(covered, len(steps)) * _ratio(covered, count)
        outcome = 1.0 if episode.success else 0.8 * verdict.partial + 0.2 * verdict.reasoning
        return max(own, reference), outcome


def _ratio(part: int, whole: int) -> float:
    return min(part / whole, 1.0) if whole else 0.0


def _request(episode: Episode, task: Task, steps: Sequence[str]) -> str:
    parts = [
        quoted("question", task.prompt),
        quoted("accepted_answers", "\n".join(task["answers"])),
        quoted("reference_steps", "\n".join(steps)),
    ]
    for number, turn in enumerate(taken_turns(episode), 1):
        [said] = turn.action.messages
        if said.reasoning:  # where a model that thinks writes its plan
            parts.append(quoted(f"thoughts_{number}", said.reasoning))
        replies = turn.observation.messages if turn.observation else ()
        parts.append(quoted_messages(f"turn_{number}", [said, *replies]))
    return "\n".join([*parts, "", _FORM])


def _read_verdict(reply: str) -> _Verdict | None:
    for candidate in reversed(json_objects(reply)):
        try:
            return _Verdict.model_validate(candidate)
        except ValidationError:
            continue
    return None
