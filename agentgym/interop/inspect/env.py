"""`agentgym.InspectEnv`: each request that an Inspect task makes of its model is an observation."""

import math
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from agentgym.agents.roles import active
from agentgym.agents.roles.model import Model, ModelSource
from agentgym.base.errors import ConfigError, describe, install_line, require_extra
from agentgym.base.readings import read_once
from agentgym.base.validation import Seconds, Share, Switch, validate
from agentgym.core.messages import Action, Message
from agentgym.core.task_files.sources import AsGiven
from agentgym.core.tasks import DEFAULT_HELDOUT
from agentgym.gym.env import Env, Info, Start, Step, not_running
from agentgym.gym.grading import is_solved
from agentgym.interop.proxy.chat_history import History
from agentgym.interop.proxy.protocol import as_sent

if TYPE_CHECKING:
    import inspect_ai
    from inspect_ai.log import EvalSample

    from agentgym.interop.inspect.running import RunningSample, Waiting


class InspectEnv(Env):
    """Runs an Inspect AI task, with its own solvers, tools and scorers. Its id is `Inspect-v0`.

    Each sample is a task, and each request that the solver makes of its model is a turn. A scorer that asks a model
    gets the role `grader`, and never the policy. This class needs the `inspect` extra.

    Args:
        task: `"file.py@name"` or `"package/name"`, as for `inspect eval`. It may also be a task or its function.
        task_args: Keywords for the task's function.
        reward: The name of the score that is the reward, or a dict of weights by name. The default is the first
            score, or the one that the task's `headline_metric` names. A key of a dict is named `"scorer/key"`.
        model_roles: A model for each of Inspect's roles, in any form that `agentgym.Model` takes. A role that is
            not listed gets the run's model of the same name.
        sandbox: The provider of sandboxes, in place of the task's own. `"local"` runs only if it is named here.
        heldout: The share of samples to hold out.
        replayable: Whether the same replies always make the task do the same, and running it again is harmless.
            Tree samplers need this.
        reward_timeout: Seconds before a scorer counts as failed, or None.
    """

    forkable = False
    """A running solver cannot be copied. Set `replayable` to let samplers branch."""
    blocking = False
    """Steps only wait for Inspect, which has a thread of its own."""
    reads_reasoning = True
    """The task gets the model's reasoning, as `ContentReasoning`."""
    _fork_advice = "An Inspect task cannot be copied while it runs. If it can be run again, pass replayable=True."

    def __init__(
        self,
        task: "str | os.PathLike[str] | inspect_ai.Task | Callable[..., inspect_ai.Task]",
        *,
        task_args: Mapping[str, Any] | None = None,
        reward: str | Mapping[str, float] | None = None,
        model_roles: Mapping[str, ModelSource] | None = None,
        sandbox: str | None = None,
        heldout: float = DEFAULT_HELDOUT,
        replayable: bool = False,
        reward_timeout: float | None = 600.0,
    ) -> None:
        _require_inspect()
        from agentgym.interop.inspect.loading import load
        from agentgym.interop.inspect.scores import check_headline, read_weights

        arguments = _table("task_args", task_args)
        sandbox = validate("sandbox", sandbox, str | None)
        heldout = validate("heldout", heldout, Share)
        self.replayable = validate("replayable", replayable, Switch)
        self.reward_timeout = validate("reward_timeout", reward_timeout, Seconds)
        self._models = {role: _model(role, source) for role, source in _table("model_roles", model_roles).items()}
        key = ("inspect", AsGiven(task), AsGiven([arguments]), sandbox, heldout)
        self._loaded = read_once(key, lambda: load(task, arguments, sandbox, heldout, self._all_roles()))
        for role in self._loaded.roles_needed():
            self._models.setdefault(role, Model(role))  # so that a run without it is refused at the start
        self._weights = read_weights(reward, self._loaded.scorers)
        if not self._weights:
            check_headline(self._loaded.task.headline_metric, self._loaded.scorers)
        self.tasks = self._loaded.tasks
        self.shows_images = self._loaded.shows_images
        self._sample: RunningSample | None = None
        self._waiting: Waiting | None = None

    async def areset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        """Start a sample, and return its first request as the observation."""
        from agentgym.interop.inspect.running import RunningSample, Waiting

        await self.aclose()
        _, info = await super().areset(seed=seed, options=options)
        self._history = History()
        sample = self._loaded.samples[self.task.id]
        roles_seed = int(self.np_random.integers(2**62))
        self._sample = RunningSample(self._loaded, sample, self._all_roles(), roles_seed, self.reward_timeout)
        event = await self._sample.start()
        if not isinstance(event, Waiting):
            raise ConfigError(
                f"Sample {self.task.id} of the Inspect task ended before it asked the model anything. {_why(event)}"
            )
        observation, asked = self._observe(event)
        return observation, info | asked

    async def astep(self, action: Action) -> Step:
        """Give the solver the action as its model's reply, and wait for its next request or the scores."""
        from agentgym.interop.inspect.running import Waiting

        message = Message.from_action(action)
        waiting, self._waiting = self._waiting, None
        if waiting is None or self._sample is None:
            raise not_running()
        reply = self._history.add(waiting.asked.request, as_sent(message, waiting.asked))
        event = await self._sample.reply(waiting, reply)
        if not isinstance(event, Waiting):
            return self._last_step(event)
        observation, info = self._observe(event)
        return observation, 0.0, False, False, info

    async def aclose(self) -> None:
        """Cancel the sample if it still runs, and wait for its clean-up and for its sandboxes to be removed."""
        self._waiting = None
        sample, self._sample = self._sample, None
        if sample is not None:
            await sample.stop()

    @property
    def _grading(self) -> bool:  # type: ignore[override]
        return self._sample is not None and self._sample.grading

    @property
    def _gym_seconds_waited(self) -> float:
        return self._sample.seconds_waited if self._sample else 0.0

    def _all_roles(self) -> dict[str, Model]:
        return {name: Model._of(role) for name, role in active.present().items()} | self._models

    def _observe(self, waiting: "Waiting") -> tuple[str, Info]:
        self._waiting = waiting
        self.tools = waiting.asked.request.tools
        return self._history.observe(waiting.asked.request)

    def _last_step(self, sample: "EvalSample") -> Step:
        """A sample that reaches one of the task's limits is still scored, and counts as truncated."""
        from agentgym.interop.inspect.scores import SampleScores

        scores = SampleScores(sample.scores or {}, self._loaded.scorers)
        weights = self._weights or {scores.headline(self._loaded.task.headline_metric): 1.0}
        outcome = {name: weight * scores.reward(name) for name, weight in weights.items()}
        info = {"outcome_rewards": outcome, "episode_scores": scores.numbers(), "success": is_solved(outcome)}
        truncated = sample.limit is not None
        return "", math.fsum(outcome.values()), not truncated, truncated, info


def _require_inspect() -> None:
    require_extra("inspect", "Running an Inspect task", "inspect_ai")
    try:
        import agentgym.interop.inspect.running  # noqa: F401
    except ImportError as error:
        raise ConfigError(
            f"agentgym cannot use this version of inspect-ai ({describe(error)}). {install_line('inspect')}"
        ) from error


def _why(sample: "EvalSample") -> str:
    """Why a sample ended before its first request."""
    if sample.error:
        return sample.error.message
    if sample.limit:
        return f"It reached its {sample.limit.type} limit."
    return "Its solver must call generate(), or the model that get_model() gives with no name."


def _table(option: str, table: object) -> dict[str, Any]:
    if not isinstance(table, Mapping | None):
        raise ConfigError(f"{option} must be a table of names and values, as in {option}.NAME=VALUE.")
    return dict(table or {})


def _model(role: str, source: Model | ModelSource) -> Model:
    return source if isinstance(source, Model) else Model._labelled(role, source)
