"""The episodes that a server holds for its clients, and what it tells them of each."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any

import numpy as np

from agentgym.base.concurrency import gather
from agentgym.base.errors import ConfigError, ForkError
from agentgym.core.messages import Action, Message, ToolCall, observation_text
from agentgym.gym.env import Env, make_in_thread, not_running
from agentgym.gym.snapshots import close_env
from agentgym.gym.steps import read_request, read_start, read_step
from agentgym.gym.wrappers import innermost
from agentgym.interop.openenv import wire
from agentgym.interop.openenv.wire import Json, Refused

UNCLAIMED_SECONDS = 60.0
_TOOL_ERRORS = {
    "unknown_tool": "tool_not_found",
    "arguments": "invalid_args",
    "malformed": "invalid_args",
    "timeout": "timeout",
}
_log = logging.getLogger("agentgym")


@contextlib.contextmanager
def _hiding_failures() -> Iterator[None]:
    """Keeps a failure's text on the server: a grader's error may well quote the answer."""
    try:
        yield
    except Refused:
        raise
    except (Exception, SystemExit) as error:
        for kind, cls in wire.ERROR_KINDS.items():
            if isinstance(error, cls):
                raise Refused(str(error), kind=kind) from None
        _log.exception("A served environment failed")
        raise Refused(f"The environment failed with {type(error).__name__}. The server's log has the cause.") from None


class ServedSession:
    """One environment. Only what an agent would read leaves it: no task's fields, and no other part of `info`."""

    def __init__(self, sessions: "ServedSessions", parent: "ServedSession | None") -> None:
        self.id = secrets.token_hex(16)
        self.parent = parent
        """The session that it was forked from, with which it ends unless a client has attached to it."""
        self.state = wire.State()
        self.attached = False
        self.expiry: asyncio.TimerHandle | None = None
        self.env: Env | None = None
        self._sessions = sessions
        self._setting: Json | None = None
        self._lock = asyncio.Lock()

    async def answer(self, kind: object, data: object) -> Json:
        """The reply to one of the protocol's messages."""
        async with self._lock:
            with _hiding_failures():
                match kind:
                    case "reset":
                        return {"type": "observation", "data": await self._reset(wire.Reset.read(data))}
                    case "step":
                        return {"type": "observation", "data": await self._any_step(data)}
                    case "state":
                        return {"type": "state", "data": self.state.model_dump()}
                    case "fork":
                        twin = await self._fork()
                        return {"type": "fork", "data": {"session_id": twin.id}}
                    case "oracle":
                        return {"type": "action", "data": await self._oracle()}
                    case "random_action":
                        rng = np.random.default_rng(wire.Draw.read(data).seed)
                        env = self._running_env()
                        return {"type": "action", "data": await self._choose(lambda: env.random_action(rng))}
        known = "reset, step, state, close, mcp, fork, oracle or random_action"
        raise Refused(f"Unknown message type {kind!r:.40}. Send {known}.", "UNKNOWN_TYPE")

    def _running_env(self) -> Env:
        if self.env is None or not self.state.running:
            raise Refused(str(not_running()))
        return self.env

    async def _reset(self, request: wire.Reset) -> Json:
        self.state = wire.State()
        self._setting = None
        if self.env is not None and innermost(self.env)._gave_up:  # on a call that may still be changing it
            await self.close()
        self.env = self.env or await make_in_thread(self._sessions.make_env)
        options = request.model_dump(exclude={"seed", "episode_id"}, exclude_none=True)
        observation, info = await self.env.areset(seed=request.seed, options=options)
        if read_request(info) is not None:
            raise ConfigError("A program writes its own prompts, which OpenEnv cannot carry. Run it where you train.")
        first = read_start(observation, info)
        episode = request.episode_id or secrets.token_hex(8)
        task = self.env.task.id
        self.state = wire.State(episode_id=episode, task=task, running=True)
        metadata: Json = {"task": task}
        if first.images:
            metadata["messages"] = wire.write_messages([first])
        return self._observation(self.env, [first], None, False, metadata)

    async def _any_step(self, data: object) -> Json:
        kind = data.get("type") if isinstance(data, dict) else None
        if kind == "list_tools":
            tools = self._sessions.tools if self.env is None else self.env.tools
            return {"observation": {"tools": list_tools(tools)}, "reward": None, "done": False}
        if kind != "call_tool":
            turn = wire.Turn.read(data)
            return await self._step(turn.action(self._running_env().reads_reasoning))
        call = wire.CallTool.read(data)
        reply = await self._step(ToolCall.from_raw(call.tool_name, call.arguments))
        text = reply["observation"]["text"]
        failure = next((entry["error"] for entry in reply["metadata"]["messages"]), None)
        error = {"error_type": _TOOL_ERRORS.get(failure, "execution_error"), "message": text} if failure else None
        reply["observation"] |= {"tool_name": call.tool_name, "result": text, "error": error}
        return reply

    async def _step(self, action: Action) -> Json:
        env = self._running_env()
        self.state.running = False  # stays so if the step fails half-way
        step = await env.astep(action)
        result = read_step(step)
        self.state.step_count += 1
        self.state.running = not result.ended
        info: Json = {"messages": wire.write_messages(result.messages), "turn_rewards": result.turn_rewards}
        if result.ended:
            info |= {"outcome_rewards": result.outcome_rewards, "success": result.success}
        info |= {"terminated": result.terminated, "truncated": result.truncated, "gave_up": innermost(env)._gave_up}
        return self._observation(env, result.messages, float(step[1]), result.ended, info)

    def _observation(
        self, env: Env, messages: Sequence[Message], reward: float | None, done: bool, metadata: Json
    ) -> Json:
        setting = wire.write_setting(env)
        changed = {} if setting == self._setting else setting
        images = [image for message in messages for image in message.images]
        of_examples = [image for example in changed.get("example_images", ()) for image in example["images"]]
        wire.check_room([*images, *of_examples])
        self._setting = setting
        observation = {"text": observation_text(messages), **changed, "metadata": metadata}
        if images:
            observation["images"] = images
        return {"observation": observation, "reward": reward, "done": done, "metadata": metadata}

    async def _fork(self) -> "ServedSession":
        env = self._running_env()
        if not env.forkable:
            raise ForkError(f"{self._sessions.name} cannot be forked. Use the chain sampler.")
        twin = self._sessions.open(self)
        try:
            twin.env = await env.afork()
        except BaseException:
            await self._sessions.free(twin)
            raise
        if self._sessions.find(twin.id) is None:  # it was given up while the copy was made
            await twin.close()
        twin.state = self.state.model_copy(update={"episode_id": secrets.token_hex(8)})
        return twin

    async def _oracle(self) -> Json:
        if not self._sessions.oracle:
            raise Refused("This server shares no oracle. Start it with --oracle.", kind="no_oracle")
        try:
            return await self._choose(self._running_env().oracle)
        except NotImplementedError:
            raise Refused(f"{self._sessions.name} has no oracle.", kind="no_oracle") from None

    async def _choose(self, choose: Callable[[], Action]) -> Json:
        env = self._running_env()
        action = await env._thread.run(choose) if env.blocking else choose()
        return wire.Turn.write(action)

    async def close(self) -> None:
        env, self.env = self.env, None
        if env is not None:
            await close_env(env)


def list_tools(tools: Any, schema_key: str = "input_schema") -> list[Json]:
    """Tool schemas as OpenEnv lists them. Its MCP route has another key for the parameters."""
    functions = [tool["function"] for tool in tools]
    return [
        {"name": f["name"], "description": f.get("description", ""), schema_key: f.get("parameters", {})}
        for f in functions
    ]


class ServedSessions:
    """A bounded number of sessions. Each lasts as long as its connection, or briefly while it has none."""

    def __init__(self, make_env: Callable[[], Env], sample: Env, limit: int, oracle: bool) -> None:
        self.name = sample.spec.id if sample.spec else type(innermost(sample)).__name__
        self.tools = sample.tools
        self.limit = limit
        self.oracle = oracle
        self.make_env = make_env
        self._open: dict[str, ServedSession] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        """A session counts until its environment has closed."""
        return len(self._open) + len(self._closing)

    def open(self, parent: ServedSession | None = None) -> ServedSession:
        if len(self) >= self.limit:
            raise Refused(
                f"All {self.limit} sessions are taken, forks included. "
                "Raise the server's --max-sessions, or lower rollout.concurrency.",
                "CAPACITY_REACHED",
            )
        session = ServedSession(self, parent)
        self._open[session.id] = session
        session.expiry = asyncio.get_running_loop().call_later(UNCLAIMED_SECONDS, self._drop, session)
        return session

    def find(self, id: object) -> ServedSession | None:
        return self._open.get(id) if isinstance(id, str) else None

    @contextlib.asynccontextmanager
    async def attached(self, id: str | None = None) -> AsyncIterator[ServedSession]:
        """A new session, or the one that waits under `id`, for as long as the block lasts."""
        session = self.open() if id is None else self.find(id)
        if session is None or session.attached:
            raise Refused("No session waits under that id. It is in use, has ended or has expired.", "SESSION_ERROR")
        assert session.expiry is not None
        session.expiry.cancel()
        session.attached = True
        session.parent = None
        try:
            yield session
        finally:
            await self.free(session)

    async def free(self, session: ServedSession) -> None:
        if closing := self._drop(session):
            await asyncio.shield(closing)

    def _drop(self, session: ServedSession) -> asyncio.Task[None] | None:
        if self._open.pop(session.id, None) is None:
            return None
        assert session.expiry is not None
        session.expiry.cancel()
        for fork in [other for other in self._open.values() if other.parent is session]:
            self._drop(fork)
        closing = asyncio.create_task(session.close())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)
        return closing

    async def close(self) -> None:
        await gather([self.free(session) for session in self._open.values()])
        await asyncio.gather(*self._closing)
