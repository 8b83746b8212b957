"""Checks that a vLLM server samples from the trainer's weights: at the start, and again once they have moved.

A new adapter changes nothing, so only a later check can show that a server ignores it. But one update often moves the
log-probs by less than the server's rounding does. The later checks therefore send the same seeded requests again, and
go by the tokens whose log-probs the trainer has moved by far more than that.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from statistics import fmean
from typing import NamedTuple, TypeAlias

from agentgym.base.concurrency import run_sync
from agentgym.base.errors import ConfigError, InfrastructureError
from agentgym.core.completion import Completion
from agentgym.core.images.tokens import has_images
from agentgym.models.policy import Request
from agentgym.models.served.vllm_pictures import SAME_OPTIONS
from agentgym.models.served.vllm_policy import VllmPolicy
from agentgym.models.served.vllm_server import EXPERT_FLAGS, VllmServer, Weights

Score: TypeAlias = Callable[[Sequence[int], Sequence[int], float], list[float]]
"""Takes a prompt, a reply and a temperature, and gives the trainer's log-prob for each token of the reply."""

_REPLIES = 8
_REPLY_TOKENS = 8
_NOISE_FACTOR = 4
"""A log-prob has moved if it has changed by this many times the mean gap between the server and the trainer."""
_LEAST_MOVE = 1e-3
_ENOUGH_TOKENS = 16
_STALE_SHARE = 0.9
_TOWER_FLAGS = 'With model.vision="trained", an adapter also needs --enable-tower-connector-lora.'


class Token(NamedTuple):
    id: int
    served: float
    """Its log-prob on the server."""
    trained: float
    """Its log-prob in the trainer."""


@dataclass(frozen=True)
class Probe:
    """A server's replies to the seeded requests."""

    replies: list[list[Token]]

    @property
    def gap(self) -> float:
        return fmean(abs(token.served - token.trained) for reply in self.replies for token in reply)

    def shared_with(self, earlier: "Probe") -> list[tuple[Token, Token]]:
        """Each token that was sampled both times in the same context, as it was then and as it is now."""
        pairs = (zip(then, now, strict=False) for then, now in zip(earlier.replies, self.replies, strict=True))
        return [pair for reply in pairs for pair in takewhile(lambda pair: pair[0].id == pair[1].id, reply)]


def follows_update(earlier: Probe, latest: Probe) -> bool | None:
    """Whether the server has changed with the trainer. None if the trainer has not moved far enough to tell."""
    shared = latest.shared_with(earlier)
    if len(shared) < _ENOUGH_TOKENS:
        return True  # on the same weights, the same seeds would give much the same replies
    least = max(_NOISE_FACTOR * earlier.gap, _LEAST_MOVE)
    moved = [(then, now) for then, now in shared if abs(now.trained - then.trained) > least]
    if len(moved) < _ENOUGH_TOKENS:
        return None
    nearer_the_old = [abs(now.served - then.trained) < abs(now.served - now.trained) for then, now in moved]
    return fmean(nearer_the_old) < _STALE_SHARE


class ServerCheck:
    """Raises a `ConfigError` for a server that would spoil the run. `model` is the name of the trainer's model."""

    def __init__(
        self, policy: VllmPolicy, prompt: Sequence[int], temperature: float, max_gap: float, model: str
    ) -> None:
        self._policy = policy
        self._prompt = prompt
        # Far from 1, so that log-probs from before the temperature cannot pass for rounding.
        self._temperature = 1.0 if temperature == 1 else 2.0
        self._max_gap = max_gap
        self._model = model
        self._agreed: dict[VllmServer, Probe] = {}
        """For each server, the last probe in which it was known to have the trainer's weights."""
        self._first_gaps: dict[VllmServer, float] = {}
        self._updates = 0
        self._due: set[VllmServer] = set()

    def at_start(self, server: VllmServer, weights: Weights | None, score: Score) -> None:
        replies = self._sample(server, weights, retries=3)
        probe = self._scored(replies, score, self._temperature)
        if probe.gap <= self._max_gap:
            self._agreed[server] = probe
            self._first_gaps[server] = probe.gap
            return
        are_logits = any(logprob > 0 for reply in replies for logprob in reply.logprobs)
        if has_images(self._prompt):  # it has passed with text
            cause = f"They agree on text, so it reads a picture in another way. {SAME_OPTIONS}"
            if weights and weights.adapter:
                cause += f" {_TOWER_FLAGS}"
        elif are_logits or self._scored(replies, score, 1.0).gap <= self._max_gap:
            cause = "It does not report them after temperature. Start it with --logprobs-mode processed_logprobs."
        else:
            cause = (
                f"It serves {server.source}, and the trainer has {self._model}. Start it afresh with that "
                "model, as a run without LoRA leaves its own weights there. If it is quantised, raise engine.max_gap."
            )
            if weights and weights.adapter:
                cause += f" Or else the adapter is the cause. {_remedy(weights)}"
        raise ConfigError(
            f"The log-probs of {server.url} differ from the trainer's by {probe.gap:.2g} a token. {cause}"
        )

    def after_update(self, weights: Weights, score: Score) -> None:
        """Check after updates 1, 2, 4, 8 and so on. A server that does not answer is checked after the next."""
        self._updates += 1
        if self._updates.bit_count() == 1:
            self._due = set(self._policy.servers)
        for server in self._due.intersection(self._policy.present):
            with contextlib.suppress(InfrastructureError):
                replies = self._sample(server, weights, retries=0)
                self._due.remove(server)
                self._judge(server, weights, self._scored(replies, score, self._temperature))

    def _judge(self, server: VllmServer, weights: Weights, probe: Probe) -> None:
        follows = follows_update(self._agreed[server], probe)
        if follows is False:
            problem = "still samples from the old weights, although it accepted the new ones"
        elif probe.gap > self._max_gap + _NOISE_FACTOR * self._first_gaps[server]:
            problem = f"has not taken all of the new weights: its log-probs are off by {probe.gap:.2g} a token"
        else:
            if follows:
                self._agreed[server] = probe
            return
        raise ConfigError(f"{server.url} {problem}. {_remedy(weights)}")

    def _sample(self, server: VllmServer, weights: Weights | None, retries: int) -> list[Completion]:
        """One at a time, so that the replies do not depend on how they were batched."""
        requests = [Request(self._prompt, _REPLY_TOKENS, seed, self._temperature) for seed in range(_REPLIES)]
        tries = [partial(server.complete, request, weights) for request in requests]
        return [run_sync(self._policy.with_retries(one_try, retries)) for one_try in tries]

    def _scored(self, replies: list[Completion], score: Score, temperature: float) -> Probe:
        def tokens(reply: Completion) -> list[Token]:
            return list(map(Token, reply.tokens, reply.logprobs, score(self._prompt, reply.tokens, temperature)))

        return Probe([tokens(reply) for reply in replies])


def _remedy(weights: Weights) -> str:
    if not weights.adapter:
        return "Look in its log for weights that it did not load. Upgrade vLLM, or sample with engine=local."
    remedy = (
        "vLLM skips the parts of an adapter that it does not support. Upgrade it, leave those layers out of "
        "model.lora_targets, or train without model.lora_rank."
    )
    if weights.has_vision:
        remedy = f"{remedy} {_TOWER_FLAGS}"
    return f"{remedy} {EXPERT_FLAGS}" if weights.stacked_experts else remedy
