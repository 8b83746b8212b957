import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from agentgym.core.tasks import prompt_as_text
from agentgym.methods.baselines import is_flat
from agentgym.methods.tasks.order import at_most, repeated
from agentgym.methods.tasks.surveys import success_rates
from agentgym.seams import (
    ConfigError,
    FloatArray,
    ModelOption,
    Needs,
    RunContext,
    Share,
    Task,
    derive_seed,
    load_async_function,
)

_log = logging.getLogger("agentgym")
_TEXTS_AT_ONCE = 256


@dataclass
class DOTS:
    """DOTS measures the success rate of a few tasks, and plays those whose prompts suggest a rate near one half.

        d = sum over j of softmax(e . e[j] / sqrt(h)) * s[j]
        p = softmax(-abs(d - target) / tau)

    Here e is a prompt's embedding and h its width, and s[j] is the measured rate of the surveyed task j. Tasks are
    drawn from p without replacement. Prompts from one template embed alike, so a warning says when the predictions do
    not follow the measured rates.

    The preset adds the paper's rollout replay: 8 remembered groups join each step, with the log-probs that they were
    sampled with. For the paper's even split, keep `memory.replay_groups` equal to `tasks_per_step`.

    Source: arXiv 2506.05316.

    Provenance: the authors' code.

    Checked against: the authors' code, without its trained layers.

    Where we differ: the authors train a projection of the embeddings and a calibration of d. We layer-norm a model's
    mean hidden states. The bound on candidates is ours. The preset replays from the last 512 tasks that were played,
    and not from the last 512 that had a mixed group.

    Args:
        target: The success rate that is wanted.
        tau: The temperature of the draw.
        survey: How many tasks a survey plays.
        samples: The episodes for each of those.
        every: How many sets of tasks are drawn from one survey.
        candidates: The most tasks that are embedded and drawn from after a survey.
        model: The model that embeds the prompts.
        embed: A function "file.py:name" to use in place of the model. It takes a list of tasks and returns a vector
            for each, which is used as it is. It may be async.
    """

    target: Share = 0.5
    tau: PositiveFloat = 1e-3
    survey: PositiveInt = 256
    samples: PositiveInt = 8
    every: PositiveInt = 2
    candidates: PositiveInt = 4096
    model: ModelOption = "policy"
    embed: str | None = None
    state: list[str] = field(default_factory=list, init=False)
    """The ids of the tasks that have been drawn and not yet played."""

    def __post_init__(self) -> None:
        if self.embed:
            load_async_function(self.embed)

    @property
    def needs(self) -> Needs:
        return Needs(state=True, check_tasks=None if self.embed else _check_prompts)

    async def __call__(self, tasks: Sequence[Task], count: int, step: int, seed: int, run: RunContext) -> list[Task]:
        if len(self.state) < count:
            ranked = await self._ranked(tasks, derive_seed(seed, step), run)
            self.state = [task.id for task in repeated(ranked, self.every * count)]
        chosen = self.state[:count]
        self.state = self.state[count:]
        return [run.task(id) for id in chosen]

    def logits(self, predicted: FloatArray) -> FloatArray:
        """The log of each task's chance of being drawn first, up to a constant."""
        return -np.abs(predicted - self.target) / self.tau

    async def _ranked(self, tasks: Sequence[Task], seed: int, run: RunContext) -> list[Task]:
        """The candidates in the order in which they are drawn."""
        pool = at_most(tasks, max(self.candidates, self.survey), seed)
        rates = await success_rates(run, pool[: self.survey], self.samples, seed)
        if not rates:
            _log.warning("Every episode of the survey had an error, so dots draws these tasks at random.")
            return pool
        embeddings = await self._embeddings(pool)
        surveyed = [index for index, task in enumerate(pool) if task.id in rates]
        measured = np.array([rates[pool[index].id] for index in surveyed])
        _report_fit(embeddings[surveyed], measured)
        predicted = predicted_rates(embeddings[: self.candidates], embeddings[surveyed], measured)
        # Sorting by logit plus Gumbel noise is a draw without replacement.
        keys = self.logits(predicted) + np.random.default_rng(seed).gumbel(size=len(predicted))
        return [pool[index] for index in np.argsort(-keys)]

    async def _embeddings(self, tasks: Sequence[Task]) -> FloatArray:
        if self.embed:
            vectors = np.asarray(await load_async_function(self.embed)(list(tasks)), dtype=np.float64)
            if vectors.ndim != 2 or len(vectors) != len(tasks) or not np.isfinite(vectors).all():
                raise ConfigError("task_sampler.embed must return a vector of finite numbers for each task.")
            return vectors
        texts = [prompt_as_text(task) for task in tasks]
        starts = range(0, len(texts), _TEXTS_AT_ONCE)
        vectors = np.concatenate([await self.model.embed(texts[start : start + _TEXTS_AT_ONCE]) for start in starts])
        normed: FloatArray = (vectors - vectors.mean(1, keepdims=True)) / (vectors.std(1, keepdims=True) + 1e-8)
        return normed


def predicted_rates(embeddings: FloatArray, surveyed: FloatArray, measured: FloatArray) -> FloatArray:
    """Each embedding's attention over the surveyed ones, applied to their measured rates."""
    scores = embeddings @ surveyed.T / math.sqrt(embeddings.shape[1])
    attention = np.exp(scores - scores.max(1, keepdims=True))
    rates: FloatArray = attention @ measured / attention.sum(1)
    return rates


def _report_fit(surveyed: FloatArray, measured: FloatArray) -> None:
    """Say how well one half of the survey predicts the other."""
    if len(measured) < 8:
        return
    predicted = predicted_rates(surveyed[::2], surveyed[1::2], measured[1::2])
    if is_flat(measured[::2]):
        return
    correlation = 0.0 if is_flat(predicted.round(9)) else np.corrcoef(predicted, measured[::2])[0, 1]
    if correlation > 0:
        _log.info("The rates that dots predicts have a correlation of %.2f with the measured ones.", correlation)
    else:
        _log.warning(
            "The rates that dots predicts have a correlation of %.2f with the measured ones, so it chooses no better "
            "than chance. Set task_sampler.model or task_sampler.embed.",
            correlation,
        )


def _check_prompts(tasks: Sequence[Task]) -> None:
    prompts = {prompt_as_text(task) for task in tasks}
    if len(prompts) < 2 or "" in prompts:
        raise ConfigError(
            "dots tells tasks apart by their prompts, and these are empty or all alike. "
            "Use an environment whose tasks have prompts, or set task_sampler.embed."
        )
