import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import NonNegativeFloat, PositiveInt

from agentgym.core.replies import marked_answers
from agentgym.methods.samplers.helping import check_oracle, written_solution
from agentgym.seams import Attempt, Episode, Message, Needs, Runner, StepResult, derive_fraction, gather


@dataclass(frozen=True)
class ReverseCurriculum:
    """The reverse curriculum, R3, starts episodes part of the way through a demonstration.

        mixed:   k is drawn uniformly from 0 to n - 1
        staged:  k = min(n - 1, int(n * (1 - (step - 1) / steps))), and 0 after `steps`

    The first k of the demonstration's n steps are context, and the policy does the rest. They are never trained on,
    and their rewards do not count. A whole group has the same k. Only groups with k = 0 count in `success_rate`, and
    evaluation always starts from the beginning.

    Source: arXiv 2402.05808.

    Provenance: the authors' code.

    Checked against: cases worked out from the specification of that code.

    Where we differ: the authors use PPO after supervised training, and the preset uses GRPO. The oracle's turns as
    steps, and the pace of the staged mode, are ours.

    Args:
        samples: The episodes for each task.
        mode: "mixed" is as in the authors' data, and "staged" is as in their abstract.
        steps: In the staged mode, the step of the run by which k has come down to 0.
        solution: With "oracle", the steps are the oracle's turns. Anything else names a field of the task, whose lines
            are the steps and begin the first reply. Use that for tasks that take one turn.
    """

    samples: PositiveInt = 8
    mode: Literal["mixed", "staged"] = "mixed"
    steps: PositiveInt = 100
    solution: str = "oracle"

    @property
    def needs(self) -> Needs:
        check = functools.partial(check_oracle, remedy="Name a field of the tasks as sampler.solution.")
        return Needs(group_size=self.samples, check_env=check if self.solution == "oracle" else None)

    async def __call__(self, runner: Runner) -> list[Episode]:
        if self.solution == "oracle":
            take_turn = functools.partial(_after_actions, await self._first_actions(runner))
        else:
            take_turn = functools.partial(self._after_lines, runner)
        numbers = range(self.samples)
        episodes = await gather([runner.run(str(number), subtree=number, take_turn=take_turn) for number in numbers])
        # An environment that does not repeat itself may end before the policy has had a turn.
        return [replace(each, set_aside="unused") if each.turns and each.turns[-1].given else each for each in episodes]

    def _given_steps(self, count: int, runner: Runner) -> int:
        if self.mode == "mixed":
            return int(count * derive_fraction(runner.seed, "start"))
        left = self.steps - (runner.step - 1)
        return max(min(count - 1, count * left // self.steps), 0)

    async def _first_actions(self, runner: Runner) -> list[Message]:
        played = await runner.run_oracle()
        actions = [turn.action.messages[0] for turn in played.turns] if played.success else []
        return actions[: self._given_steps(len(actions), runner)]

    async def _after_lines(self, runner: Runner, attempt: Attempt) -> StepResult:
        lines = [line for line in written_solution(runner, self.solution).splitlines(keepends=True) if line.strip()]
        beginning = "" if attempt.turns else "".join(lines[: self._given_steps(len(lines), runner)])
        return await attempt.step(await attempt.complete(beginning) if beginning else await attempt.act())


async def _after_actions(actions: Sequence[Message], attempt: Attempt) -> StepResult:
    taken = sum(not turn.summary for turn in attempt.turns)
    turn = attempt.write(actions[taken], given=True) if taken < len(actions) else await attempt.act()
    return await attempt.step(turn)


def readable_answer(episode: Episode, *, amount: NonNegativeFloat = 0.2) -> Episode:
    """Pays a little for a wrong answer that can at least be read, as the reverse curriculum does.

        R = R + amount, if the episode failed and its last reply marks an answer

    Source: arXiv 2402.05808.

    Provenance: the authors' code.

    Checked against: cases worked out from the specification of that code.

    Where we differ: an answer is marked by a box, answer tags, "####" or "the answer is".

    Args:
        amount: What such an answer earns.
    """
    has_answered = episode.ending == "terminated" and bool(episode.turns)
    is_readable = has_answered and any(marked_answers(episode.turns[-1].action.messages[0].content))
    paid = amount if is_readable and not episode.success else 0.0
    return replace(episode, outcome_rewards={**episode.outcome_rewards, "readable_answer": paid})
