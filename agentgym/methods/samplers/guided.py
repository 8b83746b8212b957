import logging
from dataclasses import dataclass, replace

from pydantic import PositiveInt

from agentgym.methods.samplers.helping import check_oracle, under_prompt
from agentgym.methods.steps import what_was_seen
from agentgym.seams import ConfigError, Env, Episode, Needs, Runner, gather, load_async_function

_log = logging.getLogger("agentgym")


@dataclass(frozen=True)
class Guided:
    """Agent-RLVR's guidance gives a second chance to a task that every episode failed.

    The retries are played with guidance added to the first observation. They join the group under the plain prompt,
    so that the model learns to do without it. What was really sampled is in each episode's `drafts`. Guided episodes
    are kept out of `success_rate` and `reward`, and have a `guided/success_rate` of their own.

    Source: arXiv 2506.11425.

    Provenance: the paper.

    Checked against: cases worked out from the paper.

    Where we differ: the paper runs offline DPO, and here the retries join the group.

    Args:
        samples: The ordinary episodes for each task.
        retries: The guided episodes for a task that all the others failed.
        guide: Where the guidance comes from. "oracle" gives the oracle's actions on this task, "field" gives the
            task's `guidance` field, and "feedback" gives the last observation of a failed episode. "file.py:name"
            gives what `name(task, failed_episode)` returns. That function may be async, and may ask a teacher model.
    """

    samples: PositiveInt = 8
    retries: PositiveInt = 2
    guide: str = "oracle"

    def __post_init__(self) -> None:
        if ":" in self.guide:
            load_async_function(self.guide)
        elif self.guide not in ("oracle", "field", "feedback"):
            raise ConfigError(
                f'sampler.guide: there is no "{self.guide}". '
                'Choose "oracle", "field" or "feedback", or name a function as "file.py:name".'
            )

    @property
    def needs(self) -> Needs:
        check_env = _check_oracle if self.guide == "oracle" else None
        return Needs(group_size=self.samples + self.retries, check_env=check_env)

    async def __call__(self, runner: Runner) -> list[Episode]:
        episodes = await gather([runner.run(str(index), subtree=index) for index in range(self.samples)])
        failed = next((episode for episode in episodes if episode.error is None and episode.turns), None)
        if failed is None or any(episode.success for episode in episodes):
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
        guide = load_async_function(self.guide)
        return str(await guide(task, failed) or "")


def _check_oracle(env: Env) -> None:
    check_oracle(env, 'Set sampler.guide to "feedback" or "field".')
