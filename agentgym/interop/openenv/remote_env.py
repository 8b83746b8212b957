"""`agentgym.RemoteEnv`: an OpenEnv server as an environment."""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from agentgym.base.concurrency import client_loop, finish_anyway
from agentgym.base.errors import ConfigError, ForkError, InfrastructureError, require_extra
from agentgym.base.seeds import derive_seed
from agentgym.base.validation import Number, Seconds, Switch, validate, whole_number
from agentgym.core.images.content import Content
from agentgym.core.messages import Action, Message, observation_info, with_content
from agentgym.core.observations import MIN_OBSERVATION_CHARS
from agentgym.core.tasks import Data, Task, load_tasks, question_of
from agentgym.gym.env import Env, Start, Step, not_running
from agentgym.interop.address import Address
from agentgym.interop.foreign_tools import joined
from agentgym.interop.openenv import wire
from agentgym.interop.openenv.client import Connection, describe_server
from agentgym.interop.openenv.foreign_env import ForeignSettings, Translator
from agentgym.interop.openenv.wire import Json, Refused


class RemoteEnv(Env):
    """An environment that runs on an OpenEnv server, with a session for each episode. It needs the `serve` extra.

    A server started with `agentgym serve` brings its own tasks, tools and limits, and can fork. The options from
    `data` on are for any other server, which cannot fork. A server that is lost or silent makes the episode an error.

    Pictures in observations are shown to a model that sees. For those of any other server, a text-only model reads a
    note.

    Args:
        url: The server's base URL.
        token_env: The name of the environment variable that holds its token. No token is sent unless it is named.
        timeout: Seconds to wait for a reply or for a free session, or None for no limit.
        data: The tasks, whose prompts come before the first observation. By default each seed is a task.
        heldout: The share of tasks to hold out, or a second task file.
        system_prompt: Instructions for the agent.
        reset: Keywords for the server's reset. A task's own `reset` field adds to them.
        observation: The one field of an observation to show. By default all are shown.
        success_reward: An episode is a success if its last reward is at least this. The default is 1.
        max_turns: The episode is truncated after this many turns. The default is 50.
        max_observation_chars: Longer observations lose their middle. The default is 4000.
        replayable: Whether a seed and the actions determine an episode, so that samplers may branch by replay.

    Raises:
        ConfigError: If the URL is not that of an OpenEnv server, or the server refuses access.
        InfrastructureError: If the server cannot be reached.
    """

    shared = ("_translator", "_connection")
    _fork_advice = ""

    def __init__(
        self,
        url: str,
        *,
        token_env: str | None = None,
        timeout: float | None = 600.0,
        data: Data | None = None,
        heldout: float | Data | None = None,
        system_prompt: str | None = None,
        reset: Mapping[str, Any] | None = None,
        observation: str | None = None,
        success_reward: float | None = None,
        max_turns: int | None = None,
        max_observation_chars: int | None = None,
        replayable: bool | None = None,
    ) -> None:
        require_extra("serve", "RemoteEnv", "websockets")
        self._address = Address.read(url, token_env)
        self._timeout = validate("timeout", timeout, Seconds)
        self._running = False
        self._turn = 0
        self._translator: Translator | None = None
        self._new_connection()
        limits = _given(
            success_reward=success_reward,
            max_turns=max_turns,
            observation=observation,
            max_observation_chars=max_observation_chars,
        )
        server = describe_server(self._address)
        if server.setting is not None and server.tasks is not None:
            others = _given(data=data, heldout=heldout, system_prompt=system_prompt, reset=reset, replayable=replayable)
            for name in limits | others:
                raise ConfigError(f"{self._address} is an agentgym server, so {name} is its own. Set it there.")
            self.tasks = server.tasks
            self._data_digests = {"server": server.setting.get("content_digest") or server.setting["tasks_digest"]}
            wire.read_setting(self, server.setting)
            self.shows_images = server.setting.get("shows_images", False)
            return
        self._translator = Translator(server, _checked(ForeignSettings(**limits)))
        self.tools = self._translator.tools
        self.system_prompt = system_prompt or ""
        self.forkable = False
        self.replayable = validate("replayable", replayable or False, Switch)
        self._fork_advice = "If a seed and the actions determine this server's episodes, pass replayable=True."
        self._reset = _keywords("reset", reset)
        if data is not None:
            self.tasks = load_tasks(data, heldout=heldout)

    def _new_connection(self) -> None:
        connection = self._connection = Connection(self._address, self._timeout)
        loop = client_loop()
        if_dropped = weakref.finalize(self, lambda: loop.submit(connection.close()))
        if_dropped.atexit = False

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        """A server's refusals as the errors that a local environment would raise."""
        try:
            yield
        except Refused as error:
            if error.kind == "no_oracle":
                raise NotImplementedError(str(error)) from None
            cls = wire.ERROR_KINDS.get(str(error.kind), InfrastructureError)
            raise cls(f"The OpenEnv server at {self._address} says: {error!s:.1000}") from None

    async def areset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        """Start an episode on the server. If all its sessions are taken, this waits up to `timeout` for one."""
        prompt, _ = await super().areset(seed=seed, options=options)
        self._running = False
        self._turn = 0
        self._gave_up = False
        if self._translator is None:
            text, pictures = await self._reset_own_server(seed, options or {})
        else:
            text, pictures = await self._reset_foreign_server(self._translator, prompt)
        self._running = True
        return text, {"task": self.task.id, **pictures}

    async def _reset_own_server(self, seed: int | None, options: dict[str, Any]) -> Start:
        request = {key: value.id if isinstance(value, Task) else value for key, value in options.items()}
        request["seed"] = int(self.np_random.integers(2**32)) if seed is None else seed
        with self._errors():
            reply = await client_loop().run(self._connection.start(request))
        wire.read_setting(self, reply["observation"])
        self.task = load_tasks(self.tasks).by_id(reply["metadata"]["task"])
        return reply["observation"]["text"], wire.read_pictures(reply)

    async def _reset_foreign_server(self, translator: Translator, prompt: str) -> Start:
        # The seed belongs to the task, or a held-out task would be no different from any other.
        seed = derive_seed(self.task.id) % 2**31 if prompt else int(self.task.id)
        request = {"seed": seed} | self._reset | _keywords(f"Task {self.task.id}: reset", self.task.get("reset"))
        with self._errors():
            reply = await client_loop().run(self._connection.start(request))
        question = question_of(self.task)
        contents = [Content(prompt, tuple(question.images), question.image_spans), translator.content(reply)]
        shown = joined([each for each in contents if each.text or each.images], "\n\n")
        if not shown.images:
            return shown.text or "Begin.", {}
        return shown.text, observation_info([with_content(Message("user"), shown)])

    async def astep(self, action: Action) -> Step:
        """Send an action to the server. The session is freed as soon as the episode ends."""
        message = Message.from_action(action)
        if not self._running:
            raise not_running()
        self._running = False  # stays so if the step fails
        self._turn += 1
        self._grading = True  # the server may be grading, and `timeout` bounds the wait
        try:
            with self._errors():
                step = await client_loop().run(self._step(message))
        finally:
            self._grading = False
        _, _, terminated, truncated, _ = step
        self._running = not (terminated or truncated)
        if not self._running:
            await self.aclose()  # others may be waiting for the session
        return step

    async def _step(self, message: Message) -> Step:
        if self._translator is not None:
            return await self._translator.step(message, self._turn, functools.partial(self._connection.ask, "step"))
        reply = await self._connection.ask("step", wire.Turn.write(message))
        wire.read_setting(self, reply["observation"])
        info = reply["metadata"] | wire.read_pictures(reply)
        self._gave_up = info.pop("gave_up")
        terminated = info.pop("terminated")
        truncated = info.pop("truncated")
        return reply["observation"]["text"], reply["reward"], terminated, truncated, info

    async def afork(self) -> Self:
        """Copy the episode into a second session on the server. Only `agentgym serve` can do this."""
        if not self.forkable:
            raise ForkError(f"The episodes of {self._address} cannot be forked. Use the chain sampler.")
        twin = Env.fork(self)
        twin._new_connection()
        if self._running:
            try:
                with self._errors():
                    await client_loop().run(self._connection.fork(twin._connection))
            except BaseException:
                await finish_anyway(twin.aclose())
                raise
        return twin

    async def aclose(self) -> None:
        """Free the episode's session on the server."""
        self._running = False
        await client_loop().run(self._connection.close())

    def oracle(self) -> Action:
        """Ask the server for the reference solution's next action. It must have been started with `--oracle`."""
        return super().oracle() if self._translator is not None else self._suggested("oracle", None)

    def random_action(self, rng: np.random.Generator) -> Action:
        """Draw a random action. During an episode on `agentgym serve`, the served environment draws it."""
        if self._translator is not None or not self._running:
            return super().random_action(rng)
        return self._suggested("random_action", {"seed": int(rng.integers(2**63))})

    def _suggested(self, kind: str, data: Json | None) -> Action:
        if not self._running:
            raise not_running()
        with self._errors():
            reply = client_loop().submit(self._connection.ask(kind, data)).result()
        return wire.Turn.read(reply).action(self.reads_reasoning)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _keywords(name: str, value: object) -> Json:
    if not isinstance(value, Mapping | None):
        raise ConfigError(f'{name} must be a table of keywords, such as {{"level": 2}}, and is {value!r:.40}.')
    return dict(value or {})


def _checked(settings: ForeignSettings) -> ForeignSettings:
    validate("max_turns", settings.max_turns, whole_number(1))
    validate("max_observation_chars", settings.max_observation_chars, whole_number(MIN_OBSERVATION_CHARS))
    validate("success_reward", settings.success_reward, Number)
    return settings
