"""Runs the episodes of one verifiers environment with verifiers' own code, and reads their scores."""

import asyncio
import concurrent.futures
import logging
import os
import secrets
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import verifiers
import verifiers.v1 as vf
from verifiers.v1.configs.agent import agent_config_fields

from agentgym.base.concurrency import LoopThread
from agentgym.base.errors import ConfigError, InfrastructureError, describe
from agentgym.core.tasks import load_tasks
from agentgym.interop.verifiers import chat_harness, placement
from agentgym.interop.verifiers.loading import as_our_task, explained, read_config, select_tasks

_log = logging.getLogger("agentgym")
_STOP_SECONDS = 10
_SHOWN_CHARS = 1000


@dataclass(frozen=True)
class Scores:
    rewards: dict[str, float]
    """Each is multiplied by its weight."""
    metrics: dict[str, float]
    last_reply: str


class Runner:
    """What the environment shares among episodes starts with the first, and stops when this object is dropped."""

    def __init__(self, taskset: str, config: Mapping[str, Any], select: Mapping[str, Any], heldout: float) -> None:
        self._arguments = (taskset, config, select, heldout)
        as_written = read_config(taskset, config)
        self._seat = placement.policy_seat(as_written)
        placed = placement.on_this_machine(placement.without_retries(as_written, self._seat), config)
        with explained(taskset):
            self._env = vf.load_environment(placed)
        self._by_id = select_tasks(self._env, select)
        their_tasks = list(self._by_id.values())
        placement.check_sandboxes(self._env, their_tasks, config)
        placement.check_tool_servers(self._env, their_tasks, config)
        self.tasks = load_tasks([as_our_task(id, task) for id, task in self._by_id.items()], heldout=heldout)
        self.classes = (type(self._env), type(self._env.taskset), *dict.fromkeys(map(type, their_tasks)))
        self.notes = _notes(placed, self._seat)
        self._serving: _Serving | None = None
        self._starting = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, self._arguments  # a worker process loads the environment for itself

    async def play(self, task_id: str, base_url: str, api_key: str) -> Scores:
        """Play one episode, with the policy behind this endpoint."""
        with self._starting:
            if self._serving is None:
                self._serving = _Serving(self._env)
                weakref.finalize(self, self._serving.stop)
        await asyncio.shield(asyncio.wrap_future(self._serving.ready))
        episode = await self._serving.loop.run(self._run_episode(self._by_id[task_id], base_url, api_key))
        return self._read_scores(episode)

    async def _run_episode(self, task: vf.Task, base_url: str, api_key: str) -> vf.Episode:
        # verifiers takes a key only from the environment. It hides a variable with such a name from its programs.
        variable = f"AGENTGYM_API_KEY_{secrets.token_hex(8)}"
        os.environ[variable] = api_key
        try:
            policy = vf.ModelContext("agentgym", vf.EvalClientConfig(base_url=base_url, api_key_var=variable))
            return await self._env.run_episode(task, policy)
        finally:
            del os.environ[variable]

    def _read_scores(self, episode: vf.Episode) -> Scores:
        self._check_completed(episode)
        traces = episode.by_agent.get(self._seat, [])
        if len(traces) != 1:
            raise ConfigError(
                f'{episode.env.id} ran the seat "{self._seat}" {len(traces)} times in one episode, and an episode '
                "here has one score. For several attempts at a task, use the plain taskset with more samples."
            )
        [trace] = traces
        if unscored := [name for name, reward in trace.rewards.items() if reward is None]:
            raise InfrastructureError(f'verifiers did not compute the reward "{unscored[0]}".')
        rewards = {name: reward.value for name, reward in trace.rewards.items()}
        metrics = {name: value for name, value in trace.metrics.items() if value is not None}
        return Scores(rewards, metrics, trace.last_reply)

    def _check_completed(self, episode: vf.Episode) -> None:
        """Of all failures and timeouts, only the policy's own running out of time leaves a score."""
        if not self._env.complete(episode):
            errors = [error for trace in episode.traces if not trace.ok for error in trace.errors] or episode.errors
            cause = f"{errors[-1].type}: {errors[-1].message[-_SHOWN_CHARS:]}" if errors else "an incomplete episode"
            raise InfrastructureError(f"verifiers reports {cause}")
        for trace in episode.traces:
            is_own = trace.agent.name == self._seat
            if is_own and not trace.ok:
                raise InfrastructureError(f"verifiers reports that the policy's run ended in {trace.stop_condition}.")
            if trace.is_timeout and not (is_own and trace.stop_condition == "agent_timeout"):
                raise InfrastructureError(
                    f'verifiers reports a {trace.stop_condition} at the seat "{trace.agent.name}".'
                )


class _Serving:
    """Keeps an environment's shared tool servers up, on a loop of its own, since the environment's code may block."""

    def __init__(self, env: vf.Env) -> None:
        self.loop = LoopThread("agentgym-verifiers")
        self.ready: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._stopping: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._served = self.loop.submit(self._serve(env))
        self._served.add_done_callback(lambda _: self.loop.stop())

    async def _serve(self, env: vf.Env) -> None:
        try:
            async with env.serving():
                # A shared interception server would keep a client for each episode's proxy until the run ended.
                env._interception = None
                self.ready.set_result(None)
                await asyncio.wrap_future(self._stopping)
        except Exception as error:
            if self.ready.done():
                _log.debug("%s did not stop cleanly", env.config.env_id, exc_info=True)
            else:
                self.ready.set_exception(ConfigError(f"{env.config.env_id} did not start: {describe(error)}"))

    def stop(self) -> None:
        self._stopping.set_result(None)
        if threading.current_thread() is threading.main_thread():  # the collector of garbage may call from the loop's
            concurrent.futures.wait([self._served], _STOP_SECONDS)


def _notes(config: vf.EnvConfig, policy: str) -> dict[str, str]:
    """What decides a result, and is not in the user's options."""
    seats = agent_config_fields(config)
    harness = seats[policy].harness.id
    notes = {"verifiers": verifiers.__version__, "harness": "null" if harness == chat_harness.ID else harness}
    return notes | {name: seat.model for name, seat in seats.items() if name != policy and seat.model}
