"""The models that an Inspect task is given. Each hands its requests to the episode in which it is called."""

import contextvars
import math
from collections.abc import Iterable
from typing import Any, Protocol

from inspect_ai.model import ChatMessage, GenerateConfig, Model, ModelAPI, ModelOutput, modelapi
from inspect_ai.tool import ToolChoice, ToolInfo

from agentgym.base.errors import ConfigError, warn_once

GRADER = "grader"
"""The role that Inspect's model-graded scorers ask for."""
UNDER_TEST = "model under test"
"""The name of the task's default model, which no role can have."""

_CHARACTERS_PER_TOKEN = 4
_MOST_CONNECTIONS = 1_000_000  # rollout.concurrency is the limit


class Answerer(Protocol):
    async def answer(
        self, model: str, messages: list[ChatMessage], tools: list[ToolInfo], choice: ToolChoice, config: GenerateConfig
    ) -> ModelOutput: ...


answerer: contextvars.ContextVar[Answerer] = contextvars.ContextVar("answerer")
"""A model cannot belong to one episode, since a task may keep the first that it gets."""
scoring = contextvars.ContextVar("scoring", default=False)
"""Whether the code that is running is a scorer's."""


@modelapi(name="agentgym")
class _Provider(ModelAPI):
    async def generate(
        self, input: list[ChatMessage], tools: list[ToolInfo], tool_choice: ToolChoice, config: GenerateConfig
    ) -> ModelOutput:
        episode = answerer.get(None)
        if episode is None:
            raise ConfigError("The Inspect task asks a model outside any sample. Do that in a solver or a scorer.")
        return await episode.answer(self.model_name, input, tools, tool_choice, config)

    async def count_text_tokens(self, text: str) -> int:
        """An estimate, which compaction uses. Inspect's own would download a vocabulary."""
        return math.ceil(len(text) / _CHARACTERS_PER_TOKEN)

    def collapse_system_messages(self) -> bool:
        return True  # many chat templates take only one

    def tool_result_images(self) -> bool:
        return True


class _UncachedModel(Model):
    """A reply from Inspect's cache would be another model's, and a task's `max_connections` is about a server."""

    async def generate(
        self,
        input: str | list[ChatMessage],
        tools: Any = (),
        tool_choice: ToolChoice | None = None,
        config: GenerateConfig | None = None,
        cache: object = None,
        on_stream: Any = None,
    ) -> ModelOutput:
        config = (config or GenerateConfig()).merge(GenerateConfig(max_connections=_MOST_CONNECTIONS))
        return await super().generate(input, tools, tool_choice, config, cache=False, on_stream=on_stream)


def model_named(name: str) -> Model:
    """The model under test, or that of a role."""
    return _UncachedModel(_Provider(name), GenerateConfig())


class RoleTable(dict[str, Model | list[Model]]):
    """Inspect's models by role. It gives a role that is not here to the model under test, so that is warned of."""

    def __init__(self, tasks_own: dict[str, Model | list[Model]] | None, ours: Iterable[str]) -> None:
        super().__init__(tasks_own or {})
        self.update({name: model_named(name) for name in ours})

    def get(self, name: str, default: Any = None, /) -> Any:
        if name not in self and not (name == GRADER and scoring.get()):
            stand_in = f'the role "{GRADER}"' if scoring.get() else "the policy, whose replies there are trained,"
            warn_once(
                f'The Inspect task asks for the role "{name}", which has no model. Unless the task names a default, '
                f"{stand_in} takes its place. Give it a model with models.{name}=NAME in a recipe, or "
                f"--models {name}=NAME on other commands."
            )
        return super().get(name, default)
