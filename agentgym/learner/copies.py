"""The named models whose weights come from training: copies of the policy, and second models that a loss trains."""

from collections.abc import Mapping

import torch

from agentgym.agents.roles.local_backend import LocalBackend
from agentgym.agents.roles.role import Role
from agentgym.agents.roles.settings import CopySettings
from agentgym.chat.chat import Chat
from agentgym.models.local.language_model import LanguageModel
from agentgym.models.local.loading import LocalModel
from agentgym.models.local.policy import LocalPolicy


@torch.no_grad()
def move_towards(model: LanguageModel, source: LanguageModel, rate: float) -> None:
    """Move a whole model's trained weights that share of the way to those of another, which may be sharded."""
    latest = source.trained
    for name, own in model.trained.items():
        own.lerp_(source.whole(latest[name]), rate)
    model.version += 1


def model_of(role: Role) -> LanguageModel:
    local = role.local()
    assert local is not None
    return local.model


class Copies:
    """Keeps each copy of the policy up to date. Every rank holds all of each."""

    def __init__(self, policy: LanguageModel, chat: Chat | None, roles: Mapping[str, Role]) -> None:
        self._policy = policy
        self._roles = dict(roles)
        self._copies: dict[Role, CopySettings] = {}
        for role in roles.values():
            if role.settings.copy:
                assert chat is not None
                self._copies[role] = role.settings.copy
                model = policy.whole_snapshot()
                role.provide(LocalBackend(LocalModel(model, chat, LocalPolicy(model, chat.template.decode))))

    def retake(self, stages_before: list[str], trained_before: set[Role]) -> None:
        """Take the copies anew at the start of a stage, apart from those that are to stay as they are."""
        for role, settings in self._copies.items():
            if settings.stage not in stages_before and role not in trained_before:
                self._move(role, 1.0)

    def follow(self, step: int) -> None:
        for role, settings in self._copies.items():
            if settings.every and step % settings.every == 0:
                self._move(role, 1.0)
            elif settings.rate:
                self._move(role, settings.rate)

    @torch.no_grad()
    def _move(self, role: Role, rate: float) -> None:
        model = model_of(role)
        move_towards(model, self._policy, rate)
        if head := self._policy.head:
            for own, latest in zip(model.add_head(head.shape).parameters(), head.parameters(), strict=True):
                own.lerp_(latest, rate)

    def to_save(self) -> dict[str, LanguageModel]:
        """The models that a checkpoint must hold, by role."""
        return {name: model_of(role) for name, role in self._roles.items() if role.trained or role.settings.copy}
