"""What samples during training, and how new weights reach it."""

import copy
import math
import secrets
import shutil
from collections.abc import Coroutine, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

from agentgym.base.concurrency import in_thread, run_sync
from agentgym.base.errors import ConfigError
from agentgym.chat.images.processor import ImageProcessor
from agentgym.core.completion import Completion
from agentgym.core.images.tokens import has_images, model_inputs
from agentgym.core.messages import Message
from agentgym.learner.learner import Learner
from agentgym.models.gate import Gate
from agentgym.models.local.language_model import LanguageModel
from agentgym.models.local.loading import LocalModel, local_policy
from agentgym.models.local.scoring.walk import Scorer, Wanted
from agentgym.models.local.weights.lora import adapts_experts
from agentgym.models.local.weights.saving import is_adapted, save_for_vllm
from agentgym.models.policy import Policy, Request
from agentgym.models.served.pictures import probe_picture
from agentgym.models.served.vllm_check import Score, ServerCheck
from agentgym.models.served.vllm_pictures import PictureWriter
from agentgym.models.served.vllm_policy import VllmPolicy
from agentgym.models.served.vllm_server import Weights
from agentgym.models.token_rows import continuation_row
from agentgym.trainers.recipes.recipe import Recipe

T = TypeVar("T")


class Engine(Protocol):
    """What a training run samples from."""

    @property
    def policy(self) -> Policy: ...

    @property
    def local(self) -> LocalModel:
        """The policy as this process can run it, for plug-ins that ask the role "policy" to score or embed."""

    @property
    def context_length(self) -> int | None: ...

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine that samples, from sync code."""

    def publish(self, learner: Learner) -> None:
        """Sample from the learner's present weights from now on."""

    def close(self) -> None: ...


class SharedEngine:
    """Samples from the very weights that are trained, between updates."""

    def __init__(self, local: LocalModel, recipe: Recipe) -> None:
        self.policy = local_policy(local.model, local.chat, recipe.model, solo=recipe.deterministic)
        self.local = replace(local, policy=self.policy)
        self.context_length = local.model.context_length

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self.policy.run(coroutine)

    def publish(self, learner: Learner) -> None:
        pass

    def close(self) -> None:
        pass


class CopyEngine:
    """Samples from a copy of the trained weights, for when those are being updated meanwhile or are sharded."""

    def __init__(self, local: LocalModel, recipe: Recipe, learner: Learner) -> None:
        self._model = learner.copy_for_sampling()
        self._gate = Gate()
        self._overlaps = recipe.overlaps
        self._sampler = local_policy(self._model, local.chat, recipe.model, solo=recipe.deterministic)
        self.policy = self
        self.local = LocalModel(self._model, local.chat, self._sampler)
        self.context_length = local.model.context_length

    async def generate(self, request: Request) -> Completion:
        async with self._gate.passing():
            return await self._sampler.generate(request)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return run_sync(coroutine) if self._overlaps else self._sampler.run(coroutine)

    def publish(self, learner: Learner) -> None:
        if self._model.version != learner.model.version:
            run_sync(self._take(learner.gathered(), learner.model.version))

    async def _take(self, source: LanguageModel, version: int) -> None:
        async with self._gate.shut():
            await in_thread(self._model.assign, source.trained)
            self._model.head = copy.deepcopy(source.head)
            self._model.version = version

    def close(self) -> None:
        pass


class VllmEngine:
    """Weights go over as files, in a folder that the servers can read."""

    def __init__(self, local: LocalModel, recipe: Recipe, folder: Path) -> None:
        self.local = local
        self._recipe = recipe
        self._folder = folder.resolve()
        self._name = f"agentgym-{secrets.token_hex(4)}"
        chat = local.chat
        pictures = None
        if isinstance(chat.images, ImageProcessor):
            pictures = PictureWriter(chat.images, chat.template.tokenizer)
        self._has_vision = pictures is not None
        self.policy = VllmPolicy(recipe.engine, chat.template.decode, pictures)
        self._check = self._check_with(Message("user", "Tell me about a city."))
        self._own_limit = local.model.context_length
        self._version = -1

    @property
    def context_length(self) -> int | None:
        limits = [self._own_limit, *(server.context_length for server in self.policy.servers)]
        return min(filter(None, limits), default=None)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return run_sync(coroutine)

    def check(self, learner: Learner, shows_images: bool = False) -> None:
        """Refuse a server that samples from another distribution than the trainer's. Leaves them all up to date.

        If the run is known to show pictures, the servers must agree on one as well, now and after updates.
        """
        recipe = self._recipe
        for server in self.policy.servers:
            try:
                run_sync(self.policy.with_retries(server.identify, min(recipe.engine.retries, 3)))
            except ConfigError:
                raise
            except Exception as error:
                raise ConfigError(f"{error} Start vLLM there first, or correct engine.urls.") from error
            # Another name may be the same model by another path. Weights sent to another model could bring it down.
            if not recipe.model.lora_rank and server.source != recipe.model.name and not learner.model.version:
                self._check.at_start(server, None, _scorer(learner))
        weights = self._send(learner)
        for server in self.policy.servers:
            self._check.at_start(server, weights, _scorer(learner))
        is_sharded = learner.ranks.size > 1  # then this rank cannot score a picture by itself
        if self._has_vision and (shows_images or recipe.model.image_options) and not is_sharded:
            self._check = self._check_with(Message("user", "What is in this picture?", images=[probe_picture()]))
            for server in self.policy.servers:
                self._check.at_start(server, weights, _scorer(learner))

    def _check_with(self, question: Message) -> ServerCheck:
        recipe = self._recipe
        prompt = model_inputs(self.local.chat.prompt([question], []))
        return ServerCheck(self.policy, prompt, recipe.rollout.temperature, recipe.engine.max_gap, recipe.model.name)

    def publish(self, learner: Learner) -> None:
        if learner.model.version != self._version:
            self._check.after_update(self._send(learner), _scorer(learner))

    def _send(self, learner: Learner) -> Weights:
        version = learner.model.version
        name = f"{self._name}-{version}"
        module = learner.gathered().module
        weights = Weights(
            name, version, self._folder / name, is_adapted(module), adapts_experts(module), self._has_vision
        )
        save_for_vllm(module, weights.folder)
        for old in run_sync(self.policy.publish(weights)):
            shutil.rmtree(old.folder, ignore_errors=True)
        self._version = version
        return weights

    def close(self) -> None:
        run_sync(self.policy.aclose())
        shutil.rmtree(self._folder, ignore_errors=True)


def _scorer(learner: Learner) -> Score:
    def score(prompt: Sequence[int], reply: Sequence[int], temperature: float) -> list[float]:
        if max(reply) >= learner.model.vocabulary:
            return [-math.inf] * len(reply)
        if not has_images(prompt):
            return learner.logprobs(prompt, reply, temperature)
        scorer = Scorer(temperature)
        packs = scorer.pack(learner.model, [continuation_row(list(prompt), list(reply))])
        [(_, scores)] = scorer.scores(learner.model, packs, Wanted())
        return scores.logp[0, : len(reply)].tolist()

    return score
