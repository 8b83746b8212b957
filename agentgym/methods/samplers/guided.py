import logging
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import PositiveInt

from agentgym.methods.judging import ask, transcript
from agentgym.methods.samplers.helping import check_oracle, under_prompt
from agentgym.methods.steps import what_was_seen
from agentgym.seams import (
    ConfigError,
    Env,
    Episode,
    InfrastructureError,
    ModelOption,
    Needs,
    Runner,
    gather,
    load_async_function,
    quoted,
)

_log = logging.getLogger("agentgym")

_REQUEST = (
    "The agent failed this task, and will try it again from the start. Write it a short hint in three parts: a plan, "
    "what went wrong in this attempt, and where to act. Draw on the reference solution, but do not copy it out."
)


@dataclass(frozen=True)
class Guided:
    """Agent-RLVR's guidance gives a second chance to a task that every episode failed.

    The retries are played with guidance added to the first observation. They join the group under the plain prompt,
    so that the model learns to do without it. What was really sampled is in each episode's `drafts`. Guided episodes
    are kept out of `success_rate` and `reward`, and have a `guided/success_rate` of their own.

    Source: arXiv 2506.11425.

    Provenance: the paper.

    Checked against: cases worked out from the paper.

    Where we differ: the paper runs offline DPO, and here the retries join the group. The preset `agent-rlvr` is nearer
    to it. One hint is written for a task, from its first failure, and the wording of the request is ours.

    Args:
        samples: The ordinary episodes for each task.
        retries: The guided episodes for a task that gets guidance.
        guide: Where the guidance comes from. "oracle" gives the oracle's actions on this task, "field" gives the
            task's `guidance` field, and "feedback" gives the last observation of a failed episode. "file.py:name"
            gives what `name(task, failed_episode)` returns. That function may be async, and may ask a teacher model.
            "teacher" has the model `teacher` write a hint from a failed episode and a reference solution, which is the
            task's `reference` field or else the oracle's actions.
        teacher: The model that writes the hints.
        when: Whether a task gets guidance only if all its episodes failed, or if any did.
        max_tokens: The most tokens in a teacher's hint.
    """

    samples: PositiveInt = 8
    retries: PositiveInt = 2
    guide: str = "oracle"
    teacher: ModelOption = None
    when: Literal["all_failed", "any_failed"] = "all_failed"
    max_tokens: PositiveInt = 1024

    def __post_init__(self) -> None:
        if ":" in self.guide:
            load_async_function(self.guide)
        elif self.guide not in ("oracle", "field", "feedback", "teacher"):
            raise ConfigError(
                f'sampler.guide: there is no "{self.guide}". '
                'Choose "oracle", "field", "feedback" or "teacher", or name a function as "file.py:name".'
            )
        if (self.guide == "teacher") != (self.teacher is not None):
            raise ConfigError('sampler.guide="teacher" and sampler.teacher=MODEL go together. Set both, or neither.')

    @property
    def needs(self) -> Needs:
        check_env = {"oracle": _check_oracle, "teacher": check_reference}.get(self.guide)
        return Needs(group_size=self.samples + self.retries, check_env=check_env)

    async def __call__(self, runner: Runner) -> list[Episode]:
        episodes = await gather([runner.run(str(index), subtree=index) for index in range(self.samples)])
        failed = next((each for each in episodes if each.error is None and each.turns and not each.success), None)
        if failed is None or (self.when == "all_failed" and any(episode.success for episode in episodes)):
            return episodes
        try:
            guidance = await self._guidance(runner, failed)
        except ConfigError:
            raise
        except Exception as error:  # the unguided episodes still stand
            _log.debug("The guide failed on task %s", runner.task, exc_info=True)
            problem = f"The guide failed: {type(error).__name__}: {error}"
            return [*episodes, Episode(None, (), ending="error", error=problem, guided=True)]
        if not guidance:
            return episodes
        retried = await gather(
            [runner.run(f"guided.{n}", subtree=self.samples + n, guidance=guidance) for n in range(self.retries)]
        )
        assert failed.prompt is not None
        return episodes + [replace(under_prompt(each, failed.prompt), drafts=each.turns) for each in retried]

    async def _guidance(self, runner: Runner, failed: Episode) -> str:
        task = runner.fields
        assert task is not None
        if self.guide == "feedback":
            last = what_was_seen(failed)[-1]
            return f"An earlier attempt failed. It ended with:\n{last}" if last else ""
        if self.guide == "field":
            if "guidance" not in task:
                raise ConfigError(f'Task {task.id} has no "guidance" field. Add one, or choose another sampler.guide.')
            return str(task["guidance"] or "")
        if self.guide == "oracle":
            solution = await runner.run_oracle()
            actions = "\n".join(turn.action.text for turn in solution.turns)
            return f"Hint: these replies, one a turn, solve the task.\n{actions}" if solution.success else ""
        if self.guide == "teacher":
            return await self._ask_teacher(runner, failed)
        guide = load_async_function(self.guide)
        return str(await guide(task, failed) or "")

    async def _ask_teacher(self, runner: Runner, failed: Episode) -> str:
        reference = await reference_solution(runner)
        if not reference:
            return ""
        request = f"{transcript(failed)}\n\n{quoted('reference_solution', reference)}\n\n{_REQUEST}"
        hint = await ask(self.teacher, request, lambda reply: reply.strip() or None, max_tokens=self.max_tokens)
        return f"Hint: {hint}"


async def reference_solution(runner: Runner) -> str:
    """The task's `reference` field, or else the oracle's actions. It is empty if the oracle does not succeed."""
    task = runner.fields
    assert task is not None
    if "reference" in task:
        return str(task["reference"] or "")
    solution = await runner.run_oracle()
    if solution.error is not None:
        raise InfrastructureError(f"The oracle failed: {solution.error}")
    return "\n".join(turn.action.text for turn in solution.turns) if solution.success else ""


def check_reference(env: Env) -> None:
    env.reset(seed=0)
    if "reference" not in env.task:
        check_oracle(env, 'Give it one, or give each task a reference solution in the field "reference".')


def _check_oracle(env: Env) -> None:
    check_oracle(env, 'Set sampler.guide to "feedback" or "field".')
