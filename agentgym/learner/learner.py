"""Everything that is done to the weights. Under torchrun, all ranks carry out these methods together."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import torch
from safetensors.torch import load_file
from torch import Tensor

from agentgym.agents.roles.role import Role
from agentgym.base.errors import warn_once
from agentgym.base.seeds import derive_seed
from agentgym.chat.chat import Chat
from agentgym.core.tree import Tree
from agentgym.learner.copies import Copies
from agentgym.learner.gradient import Gradient
from agentgym.learner.objective import Objective
from agentgym.learner.optimizer import Optimizer, Parts, schedule_factor
from agentgym.learner.ranks import Ranks
from agentgym.learner.rows import Row
from agentgym.learner.settings import UpdateSettings
from agentgym.learner.streaming import StreamingGradient
from agentgym.learner.tally import merge_models, summarise_updates
from agentgym.models.local.language_model import LanguageModel
from agentgym.models.local.scoring.logprobs import reply_logprobs
from agentgym.models.local.weights.head import Head
from agentgym.models.token_rows import bundles_of

T = TypeVar("T")
P = ParamSpec("P")


def _on_every_rank(method: Callable[Concatenate["Learner", P], T]) -> Callable[Concatenate["Learner", P], T]:
    """When the first rank calls the method, the others, which wait in `follow`, call it too."""

    @functools.wraps(method)
    def call(self: "Learner", /, *args: P.args, **kwargs: P.kwargs) -> T:
        if self.ranks.rank or self.ranks.size == 1:
            return method(self, *args, **kwargs)
        # Nodes go first, each after its parent, or pickling a long episode would recurse once for every turn.
        trees = [item for arg in args if isinstance(arg, list) for item in arg if isinstance(item, Tree)]
        nodes = [tree.nodes() for tree in trees]
        with self.ranks.together((nodes, method.__name__, args, kwargs)):
            return method(self, *args, **kwargs)

    return call


@dataclass(frozen=True)
class Plan:
    """How the weights are trained in one stage of a run."""

    settings: UpdateSettings
    objective: Objective
    temperature: float = 1.0
    """The one that actions are scored at."""
    streams: bool = False
    """Whether `add` will be given a step's trees as they finish."""
    steps: int = 1
    """The steps over which the learning rate decays."""
    label: str = ""
    keeping_state: Callable[[], AbstractContextManager[None]] = nullcontext
    """Puts this rank's plug-ins back as they were, after a block in which they see what is held out."""


@dataclass(frozen=True)
class _Trainee:
    role: str
    """It is empty for the policy."""
    gradient: Gradient
    optimizer: Optimizer

    @property
    def plays(self) -> bool:
        """Whether it is a second policy, which has episodes of its own."""
        return self.gradient.objective.player is not None

    @property
    def prefix(self) -> str:
        """What the names of its parts of a checkpoint begin with."""
        return f"optimizer.{self.role}." if self.role else ""


class Learner:
    """Trains the policy, and any second models, on trees that have advantages.

    Args:
        plans: One for each stage.
        chat: The model's chat format, which a teacher and the copies of the policy need.
        roles: The run's named models.
        stage: The index of the plan to start with.
    """

    def __init__(
        self,
        model: LanguageModel,
        plans: Sequence[Plan],
        chat: Chat | None = None,
        ranks: Ranks | None = None,
        roles: Mapping[str, Role] | None = None,
        stage: int = 0,
    ) -> None:
        self.model = model
        self.ranks = ranks or Ranks()
        self._plans = plans
        self._chat = chat
        self.is_mid_step = False
        """Whether a training step has changed some weights and has not ended, or a stage has half begun."""
        self._copies = Copies(model, chat, roles or {})
        self._use(plans[stage])

    def _use(self, plan: Plan) -> None:
        self._plan = plan
        kind = StreamingGradient if plan.streams else Gradient
        self._gradient = kind(self.model, plan.settings, plan.objective, plan.temperature, self._chat, self.ranks)
        self._trainees = [_trainee("", self._gradient, None)] if plan.objective.trains_policy else []
        for role, gradient in self._gradient.second.items():
            self._trainees.append(_trainee(role.name, gradient, role.settings.learning_rate))

    def follow(self) -> None:
        """Do what the first rank does, until it has finished."""
        self.ranks.in_step = False
        while order := self.ranks.broadcast():
            _, name, args, kwargs = order
            getattr(self, name)(*args, **kwargs)
        self.ranks.in_step = True

    @_on_every_rank
    def begin_stage(self, stage: int) -> None:
        """Go on to another plan, with new optimisers. The present weights become the reference."""
        self.is_mid_step = True
        del self._gradient, self._trainees  # so that two stages' copies of the weights never exist together
        earlier = self._plans[:stage]
        trained = {role for plan in earlier for role in plan.objective.second}
        self._copies.retake([plan.label for plan in earlier], trained)
        self._use(self._plans[stage])
        self.is_mid_step = False

    @property
    def streams(self) -> bool:
        """Whether `add` is of use. It stops being so if the method turns out to need a whole step at once."""
        return isinstance(self._gradient, StreamingGradient) and self._gradient.works

    def add(self, trees: Sequence[Tree], step: int) -> None:
        """Begin on some of the trees that `update` will be given."""
        assert isinstance(self._gradient, StreamingGradient)
        self._gradient.add(trees, step)

    @_on_every_rank
    def update(self, trees: list[Tree], step: int = 1) -> dict[str, float]:
        """Take a training step's optimiser steps. A gradient that is not finite changes nothing.

        Args:
            step: Its number in the stage.
        """
        settings = self._plan.settings
        rows, before = self._gradient.prepare(trees, step)
        factor = schedule_factor(settings, step, self._plan.steps)
        first_model = self._trainees[0].gradient.model
        first_version = first_model.version
        if settings.reset_optimizer:
            for trainee in self._trainees:
                trainee.optimizer.reset()
        sharing = [trainee for trainee in self._trainees if not trainee.plays]
        tries = [
            merge_models({trainee.role: self._step(trainee, minibatch, step, factor) for trainee in sharing})
            for minibatch in _minibatches(rows, settings, step)
        ]
        for trainee in self._trainees:
            if trainee.plays:
                before |= self._update_second_policy(trainee, trees, step, factor)
        updates = first_model.version - first_version
        self.end_step(step, updated=updates > 0)
        metrics = summarise_updates(tries) | before | {"updates": updates, "update_skipped": int(not updates)}
        if settings.warmup_steps or settings.schedule != "constant":
            metrics["learning_rate"] = settings.learning_rate * factor
        return _finite(metrics)

    def end_step(self, step: int, *, updated: bool) -> None:
        """Have the models that follow the policy do so, if its weights have changed."""
        if updated:
            self._copies.follow(step)
        if updated and self._gradient.teacher:
            self._gradient.teacher.follow()
        self.is_mid_step = False

    def _update_second_policy(self, trainee: _Trainee, trees: list[Tree], step: int, factor: float) -> dict[str, float]:
        if not any(episode.player == trainee.role for tree in trees for episode in tree.episodes):
            warn_once(f"models.{trainee.role}.train is set, and that model played no seat. Name it as env.opponent.")
        rows, before = trainee.gradient.prepare(trees, step)
        tries = [self._step(trainee, batch, step, factor) for batch in _minibatches(rows, self._plan.settings, step)]
        return {f"{trainee.role}/{name}": value for name, value in (summarise_updates(tries) | before).items()}

    def _step(self, trainee: _Trainee, rows: list[Row], step: int, factor: float) -> dict[str, float]:
        metrics = self._backward(trainee, rows, step)
        norm = trainee.optimizer.clip()
        if math.isfinite(norm) and metrics["tokens/computed"]:
            # First, so that weights that a failure left half changed are known as changed.
            trainee.gradient.model.version += 1
            self.is_mid_step = True
            trainee.optimizer.step(factor)
        trainee.optimizer.zero_grad()
        return metrics | {"grad_norm": norm}

    def _backward(self, trainee: _Trainee, rows: list[Row], step: int) -> dict[str, float]:
        """Sharded weights add up their gradients by themselves. Those that every rank holds are added up here."""
        model = trainee.gradient.model
        metrics = trainee.gradient.backward(rows, step)
        weights = model.trained_with_head if trainee.gradient.objective.head else model.trained
        sharded = {} if trainee.role else model.trained
        self.ranks.add_gradients([weight for name, weight in weights.items() if name not in sharded])
        return metrics

    def backward(self, trees: Sequence[Tree], step: int = 1) -> dict[str, float]:
        """Add the gradient of all the episodes to the weights' `grad`, and take no step."""
        rows, before = self._gradient.prepare(trees, step)
        by_model = {
            trainee.role: self._backward(trainee, rows, step) for trainee in self._trainees if not trainee.plays
        }
        return summarise_updates([merge_models(by_model)]) | before

    @_on_every_rank
    @torch.no_grad()
    def measure(self, trees: list[Tree], step: int) -> dict[str, float]:
        """The losses on some trees, and what they report, with no gradient."""
        with self._plan.keeping_state():
            rows, _ = self._gradient.prepare(trees, step)
            by_model = {
                each.role: Gradient.backward(each.gradient, rows, step) for each in self._trainees if not each.plays
            }
        return _finite(merge_models(by_model))

    @_on_every_rank
    @torch.no_grad()
    def logprobs(self, context: Sequence[int], reply: Sequence[int], temperature: float) -> list[float]:
        return reply_logprobs(self.model, context, reply, temperature).tolist()

    @_on_every_rank
    def gathered(self) -> LanguageModel:
        """A model whose trained weights can be saved or copied."""
        return self.model.gathered()

    @_on_every_rank
    def copy_for_sampling(self) -> LanguageModel:
        return self.model.whole_snapshot(first_rank_only=True)

    def state(self) -> Parts:
        """What a checkpoint needs beside the policy: in each part, a tensor for each weight by name."""
        parts = {part: model.trained for part, model in self._own_copies().items()}
        for role, model in self._copies.to_save().items():
            parts[f"models.{role}"] = model.trained | (model.head.state_dict(prefix="head.") if model.head else {})
        for trainee in self._trainees:
            parts |= {trainee.prefix + part: tensors for part, tensors in trainee.optimizer.state().items()}
        return parts

    @_on_every_rank
    def gathered_state(self, part: str) -> dict[str, Tensor]:
        """One part of `state`, whole and on the CPU."""
        return self.model.on_host(self.state()[part])

    @_on_every_rank
    @torch.no_grad()
    def restore(self, files: Mapping[str, Path]) -> None:
        """Load the parts of `state`, each from a file."""
        parts = {part: load_file(file) for part, file in files.items()}
        for part, model in self._own_copies().items():
            model.assign(parts.pop(part))
        for role, model in self._copies.to_save().items():
            weights = parts.pop(f"models.{role}")
            model.assign(weights)
            model.version += 1
            if head := {name.removeprefix("head."): weights[name] for name in weights.keys() - model.trained.keys()}:
                model.add_head(Head.from_weights(head).shape).load_state_dict(head)
            else:
                model.head = None  # a copy was made of the resumed policy, which may have gained one since
        for trainee in self._trainees:
            names = {part: part.removeprefix(trainee.prefix) for part in parts if part.startswith(trainee.prefix)}
            trainee.optimizer.restore({name: parts[part] for part, name in names.items() if "." not in name})

    def _own_copies(self) -> dict[str, LanguageModel]:
        """The copies of weights that this stage's losses asked for, by their part of a checkpoint."""
        teacher = self._gradient.teacher
        copies = {"reference": self._gradient.reference, "teacher": teacher.average if teacher else None}
        copies |= {f"reference.{role.name}": second.reference for role, second in self._gradient.second.items()}
        return {part: model for part, model in copies.items() if model}


def _trainee(role: str, gradient: Gradient, learning_rate: float | None) -> _Trainee:
    settings = gradient.settings
    if learning_rate is not None:
        settings = settings.model_copy(update={"learning_rate": learning_rate})
    head = gradient.objective.head
    return _Trainee(role, gradient, Optimizer(gradient.model, settings, head.learning_rate if head else None))


def _finite(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def _minibatches(rows: list[Row], settings: UpdateSettings, step: int) -> Iterator[list[Row]]:
    """A task's episodes stay side by side, so that a minibatch still shares their tokens. No bundle is split."""
    bundles = [[rows[index] for index in bundle] for bundle in bundles_of(rows)]
    count = min(settings.minibatches, max(len(bundles), 1))
    task_numbers = {id(row.group): index for index, row in enumerate(rows)}
    for epoch in range(settings.epochs):
        if count > 1:
            bundles.sort(key=lambda bundle: derive_seed(step, epoch, task_numbers[id(bundle[0].group)]))
        for part in range(count):
            own = bundles[part * len(bundles) // count : (part + 1) * len(bundles) // count]
            yield [row for bundle in own for row in bundle]
