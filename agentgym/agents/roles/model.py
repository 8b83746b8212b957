"""`agentgym.Model`: a model that an environment or a plug-in can ask things of."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from agentgym.agents.roles import active
from agentgym.agents.roles.backend import ChatSettings
from agentgym.agents.roles.role import Role
from agentgym.agents.roles.settings import POLICY, is_role_name, read_role
from agentgym.agents.scripted import AgentFunction
from agentgym.base.errors import ConfigError
from agentgym.core.batch import FloatArray
from agentgym.core.messages import ChatReply, Message, Schema
from agentgym.core.tree import Node
from agentgym.models.token_rows import TokenRow, node_row

ModelSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | AgentFunction
Messages: TypeAlias = str | Sequence[Message | Mapping[str, Any]]


class Model:
    """A model beside the policy, such as a judge or a teacher. All its methods are async.

    A model that fails raises `InfrastructureError`, which makes an episode an error and never a 0. Asking it for
    something that it cannot do raises `ConfigError`. Messages are `Message`s or dicts in OpenAI's form, and plain
    text stands for one message from the user.

    Args:
        source: The name of a role in the run's `models`, a model's name or folder, a table of its settings or of an
            endpoint's, or a function `(messages, tools)` that returns a reply.
    """

    _any_names_a_role = False
    """Whether this process has made a model from the name of a role."""

    def __init__(self, source: ModelSource) -> None:
        self._set_up("model", source)

    @classmethod
    def _labelled(cls, label: str, source: ModelSource) -> Self:
        """A model that messages and metrics call `label`, unless it is a role."""
        model = cls.__new__(cls)
        model._set_up(label, source)
        return model

    def _set_up(self, label: str, source: ModelSource) -> None:
        if source == POLICY and not is_role_name(source):
            source = f"./{POLICY}"  # a model's folder, and not a copy of the policy
        self._source = source
        self._role: Role | None = None
        self._own: Role | None = None
        if is_role_name(source):
            Model._any_names_a_role = True
        else:
            self._own = Role(label, read_role(label, source))

    @classmethod
    def _of(cls, role: Role) -> Self:
        """The handle of one run's role."""
        model = cls.__new__(cls)
        vars(model).update(_source=role.name, _role=role, _own=None)
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process finds the role by its name, or loads the model itself."""
        return _rebuilt, (self._source, self._own.name if self._own else None)

    def __repr__(self) -> str:
        return f"Model({self._source!r})"

    def __deepcopy__(self, memo: object) -> Self:
        return self  # forks share the model

    @property
    def player(self) -> str | None:
        """The `player` of the episodes that it learns from, or None unless its role has `train` set."""
        return self._learning_role()

    async def chat(
        self,
        messages: Messages,
        tools: Sequence[Schema] = (),
        *,
        temperature: float = 0.0,
        max_tokens: int = 1024,
        seed: int = 0,
    ) -> ChatReply:
        """The model's reply, as a message with its calls parsed. Its `cut_short` says whether it is unfinished."""
        reply: ChatReply = await self._ask("chat", _read(messages), tools, ChatSettings(temperature, max_tokens, seed))
        return reply

    async def score(self, nodes: Sequence[Node], *, temperature: float = 1.0) -> list[FloatArray]:
        """The log-prob of each token of each action or observation, in its own context.

        The model must have the tokenizer that made the nodes. What their contexts share is computed once.
        """
        if not all(node.parent and node.parent.length for node in nodes):
            raise ConfigError("score() takes actions and observations that have tokens, as a local model's have.")
        return await self._score_rows([node_row(node) for node in nodes], temperature)

    async def entropy(self, nodes: Sequence[Node], *, temperature: float = 1.0) -> list[FloatArray]:
        """Like `score`, but the entropy of the whole distribution at each token. The model must be local."""
        if not all(node.parent and node.parent.length for node in nodes):
            raise ConfigError("entropy() takes actions and observations that have tokens, as a local model's have.")
        entropies: list[FloatArray] = await self._ask("entropy", [node_row(node) for node in nodes], temperature)
        return entropies

    async def tokenize(
        self, messages: Messages, tools: Sequence[Schema] = (), *, after: Node | None = None
    ) -> list[Node]:
        """A conversation up to its last reply, as nodes in a local model's tokens. `score` takes its replies.

        Args:
            after: A prompt or an observation that the messages go on from. They then begin with a reply.
        """
        nodes: list[Node] = await self._find_role()._call("nodes", _read(messages), tools, after)
        return nodes

    async def weigh(self, messages: Messages, labels: Sequence[str]) -> FloatArray:
        """How likely the reply is to begin with each label, such as "Yes" and "No". The numbers sum to 1."""
        if isinstance(labels, str) or len(labels) < 2 or not all(labels):
            raise ConfigError(f'weigh() needs two or more labels, such as ["Yes", "No"], and got {labels!r:.60}.')
        logprobs = await self._ask("weigh", _read(messages), labels)
        weights: FloatArray = np.exp(logprobs - np.logaddexp.reduce(logprobs))
        return weights

    async def scalar(self, messages: Messages, tools: Sequence[Schema] = ()) -> float:
        """A reward model's number for a conversation, which it reads up to the end of the last reply."""
        conversation = _read(messages)
        if not any(message.role == "assistant" for message in conversation[1:]):
            raise ConfigError("scalar() rates a conversation, and this one has no reply. Add the assistant's message.")
        return float(await self._ask("scalar", conversation, tools))

    async def embed(self, texts: Sequence[str]) -> FloatArray:
        """A vector of length 1 for each text, as an array [texts, width]."""
        if isinstance(texts, str) or not texts or not all(texts):
            raise ConfigError(f"embed() takes a list of texts that are not empty, and got {texts!r:.60}.")
        vectors = await self._ask("embed", texts)
        scaled: FloatArray = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        return scaled

    async def _score_rows(self, rows: Sequence[TokenRow], temperature: float) -> list[FloatArray]:
        logprobs: list[FloatArray] = await self._ask("score", rows, temperature)
        return logprobs

    def _find_role(self) -> Role:
        if self._own and self._own.settings.function:
            return self._own  # each episode may make a new function, and there is nothing to load or count
        if self._own:
            return active.joined(self._own)
        return self._role or active.find_role(str(self._source))

    def _name(self) -> str:
        """What results call it."""
        return self._find_role().model_name

    def _learning_role(self) -> str | None:
        """Its role, if it is a second policy that the present run trains."""
        role = self._find_role()
        return role.name if role.settings.train and role.trained else None

    async def _ask(self, method: str, *arguments: Any) -> Any:
        return (await self._find_role().ask(method, *arguments)).value


def _rebuilt(source: ModelSource, own_name: str | None) -> Model:
    model = Model.__new__(Model)
    own = Role(own_name, read_role(own_name, source)) if own_name else None
    vars(model).update(_source=source, _role=None, _own=own)
    return model


def _read(messages: Messages) -> list[Message]:
    return [Message("user", messages)] if isinstance(messages, str) else list(map(Message.from_dict, messages))
