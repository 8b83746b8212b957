"""One named model: its settings, its loaded form and the count of its work."""

import threading
from collections import Counter
from typing import TYPE_CHECKING, Any

from agentgym.agents.roles.backend import Answer, Backend, FunctionBackend
from agentgym.agents.roles.served_backends import EndpointBackend, VllmBackend
from agentgym.agents.roles.settings import RoleSettings
from agentgym.base.concurrency import in_thread, run_sync
from agentgym.base.errors import ConfigError, InfrastructureError, UnusableModel, describe, require_extra
from agentgym.core.tree import Usage
from agentgym.models.local.cpu.process import import_torch
from agentgym.models.served.endpoint import Endpoint

if TYPE_CHECKING:
    from agentgym.models.local.loading import LocalModel


class Role:
    """The model is loaded once, when it is first needed."""

    def __init__(self, name: str, settings: RoleSettings) -> None:
        self.name = name
        self.settings = settings
        self.trained = False
        """Whether a loss trains it. This must be set before it loads."""
        self.load_options: dict[str, Any] = {}
        """The seed and the device that a run loads its models with."""
        self._backend: Backend | None = None
        self._counts: Counter[str] = Counter()
        self._loading = threading.Lock()
        self._counting = threading.Lock()

    @property
    def model_name(self) -> str:
        """What results call the model that fills it."""
        settings = self.settings
        if settings.local:
            return settings.local.name
        if settings.served:
            return str(settings.served.get("model") or Endpoint(settings.served).url)
        if settings.function:
            return f"the function {getattr(settings.function, '__name__', type(settings.function).__name__)}"
        return "a copy of the policy" if settings.copy else self.name

    @property
    def scores_tokens(self) -> bool:
        return bool(self.settings.local or self.settings.copy or self.settings.is_vllm)

    def differs_in_tokens(self, policy: str) -> str | None:
        """How its tokens differ from those of the model of that name, or None if they do not. No weights are loaded."""
        from agentgym.models.local.weights import vocabulary

        if self.settings.is_vllm:
            return vocabulary.difference_on_a_text(lambda text: run_sync(self._call("tokenize", text)), policy)
        return vocabulary.difference_in_tokens(self.settings.local.name, policy) if self.settings.local else None

    async def ask(self, method: str, *arguments: Any) -> Answer[Any]:
        """Call a method of its backend, and count the work."""
        answer: Answer[Any] = await self._call(method, *arguments)
        self.count(answer.usage, cached_tokens=answer.cached_tokens)
        return answer

    async def _call(self, method: str, *arguments: Any) -> Any:
        try:
            backend = self._backend or await in_thread(self.backend)
            return await getattr(backend, method)(*arguments)
        except ConfigError as error:
            raise UnusableModel(f'The model "{self.name}" cannot be used: {error}') from error
        except Exception as error:
            raise InfrastructureError(f'The model "{self.name}" failed: {describe(error)}') from error

    def backend(self) -> Backend:
        with self._loading:
            if self._backend is None:
                self._backend = self._load()
            return self._backend

    def local(self) -> "LocalModel | None":
        """The language model itself, or None if it is on a server."""
        backend = self.backend()
        if self.settings.local and backend.local is None:
            raise ConfigError(f'The model "{self.name}" is {backend.kind}. Name a language model for this role.')
        return backend.local

    def provide(self, backend: Backend) -> None:
        """For the policy and its copies, which the trainer makes."""
        self._backend = backend

    def count(self, usage: Usage, calls: int = 1, cached_tokens: int = 0) -> None:
        with self._counting:
            self._counts.update(calls=calls, input_tokens=usage.input_tokens, output_tokens=usage.output_tokens)
            if cached_tokens:
                self._counts["cached_tokens"] += cached_tokens

    def take_counts(self) -> dict[str, int]:
        """What it has done since the last call of this."""
        with self._counting:
            counts = dict(self._counts)
            self._counts.clear()
        return counts

    def _load(self) -> Backend:
        settings = self.settings
        if settings.function:
            return FunctionBackend(settings.function)
        if settings.served:
            return (VllmBackend if settings.is_vllm else EndpointBackend)(settings.served)
        if settings.local is None:
            raise ConfigError("It stands for the policy or a copy of it, which exist only in training. Name a model.")
        require_extra("train", "Running a model", "torch", "transformers")
        import_torch()
        from agentgym.agents.roles.encoder_backend import load_encoder
        from agentgym.agents.roles.local_backend import LocalBackend
        from agentgym.models.local.loading import load_local_model

        model = settings.local
        if model.device == "auto":
            model = model.model_copy(update={"device": self.load_options.get("device", "auto")})
        if encoder := load_encoder(model):
            return encoder
        return LocalBackend(load_local_model(model, seed=self.load_options.get("seed", 0), training=self.trained))
