"""Any environment of ours as a taskset of verifiers. Its harness plays the episode with our own collector."""

import functools
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

import pydantic
import verifiers.v1 as vf

from agentgym.agents.roles import active
from agentgym.agents.roles.roles import Roles
from agentgym.base.errors import ConfigError, InfrastructureError
from agentgym.core.tree import Episode
from agentgym.evaluation.env_options import with_tables
from agentgym.gym.registry import env_factory
from agentgym.interop.verifiers.interception import model_client
from agentgym.interop.verifiers.their_model import TheirModel
from agentgym.methods.samplers.chain import ChainSampler
from agentgym.rollout.collector import Collector
from agentgym.rollout.env_info import inspect_env
from agentgym.rollout.settings import RolloutSettings

_RESULT = "agentgym"
_A_WEEK = 7 * 24 * 3600.0
# verifiers has its own limits and retries for a seat.
_LEFT_TO_VERIFIERS = RolloutSettings(max_turns=sys.maxsize, episode_timeout=_A_WEEK, retries=0)


class Source(pydantic.BaseModel):
    """Which environment a task is of. A task carries this, since verifiers may play it in another process."""

    env: str
    options: dict[str, Any]
    models: dict[str, Any]


class _Loaded:
    def __init__(self, source: Source) -> None:
        self.roles = Roles(source.models)
        with self.roles.in_use():
            self.make_env = env_factory(source.env, with_tables(source.env, source.options))
            self.info = inspect_env(self.make_env)
            self.roles.load()


@functools.lru_cache(maxsize=32)
def _load(source_json: str) -> _Loaded:
    return _Loaded(Source.model_validate_json(source_json))


class AgentGymData(vf.TaskData):
    source: Source
    seed: int
    """With the task's id, it fixes the reset, so that all the rollouts of a group begin alike."""


class AgentGymTask(vf.Task[AgentGymData]):
    @vf.reward
    async def rewards(self, trace: vf.Trace) -> dict[str, float]:
        return dict(_result(trace)["rewards"])

    @vf.metric
    async def scores(self, trace: vf.Trace) -> dict[str, float]:
        return dict(_result(trace)["scores"])


class AgentGymConfig(vf.TasksetConfig):
    env: str = ""
    """The environment's id, such as Lookup-v1 or path/to/file.py:Id."""
    options: dict[str, Any] = pydantic.Field(default_factory=dict)
    """The environment's options."""
    models: dict[str, Any] = pydantic.Field(default_factory=dict)
    """The models that the environment asks for by role, such as a judge or a simulated user."""
    split: Literal["train", "heldout", "all"] = "train"
    """Which of its tasks to give."""
    seed: int = 0
    """The seed from which each task's reset is derived, as in `agentgym eval`."""


class AgentGymTaskset(vf.Taskset[AgentGymTask, AgentGymConfig]):
    def load(self) -> Iterator[AgentGymTask]:
        config = self.config
        if not config.env:
            raise ConfigError("Name an environment of agentgym, as in --env.taskset.env Lookup-v1.")
        if config.system_prompt is not None:
            raise ConfigError(f"{config.env} writes its own system prompt. Remove --env.taskset.system-prompt.")
        source = Source(env=config.env, options=config.options, models=config.models)
        tasks = _load(source.model_dump_json()).info.tasks
        chosen = tasks if config.split == "all" else tasks.split(config.split)
        if not chosen:
            raise ConfigError(f'{config.env} has no task in the split "{config.split}". Set --env.taskset.split all.')
        for task in chosen:
            data = AgentGymData(id=task.id, prompt=task.prompt, source=source, seed=config.seed)
            yield AgentGymTask(data, config.task)


class AgentGymHarness(vf.Harness[vf.HarnessConfig]):
    """It runs nothing in verifiers' runtime. An environment that runs code has a sandbox of its own."""

    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: AgentGymData,
    ) -> vf.ProgramResult:
        if runtime.type != "subprocess":
            raise ConfigError("An environment of agentgym runs in this process. Set the runtime's type to subprocess.")
        loaded = _load(data.source.model_dump_json())
        async with model_client(endpoint, secret) as client:
            agent = TheirModel(client, ctx.model, trace)
            collector = Collector(loaded.make_env, agent, ChainSampler(1), _LEFT_TO_VERIFIERS, loaded.info)
            with active.using(dict(loaded.roles.by_name)):  # a copy, since the first episode to end withdraws its own
                [tree] = await collector.collect([data.id], seed=data.seed)
        if len(tree.episodes) > 1:
            raise ConfigError("In self-play each seat has its own reward, and a trace has one. Give it an opponent.")
        [episode] = tree.episodes
        if episode.error is not None:
            raise InfrastructureError(episode.error)
        trace.info[_RESULT] = _describe(episode, trace.stop_condition)
        return vf.ProgramResult(0, "", "")


class AgentGymEnvConfig(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig(runtime=vf.SubprocessConfig(), max_turns=RolloutSettings().max_turns)


class AgentGymEnv(vf.Env[AgentGymEnvConfig]):
    """It differs from verifiers' single-agent environment in its seat's defaults, which rent no hosted sandbox."""

    def __init__(self, config: AgentGymEnvConfig) -> None:
        harness = config.agent_harnesses()["agent"]
        if harness.id != config.taskset.id:
            raise ConfigError(f'The harness "{harness.id}" cannot play this taskset. Remove --env.agent.harness.id.')
        if config.agent.runtime.type != "subprocess":
            raise ConfigError("An environment of agentgym runs in this process. Remove --env.agent.runtime.type.")
        super().__init__(config)

    async def run(self, task: AgentGymTask, agents: vf.Agents) -> None:
        await agents.agent.run(task)


def _describe(episode: Episode, stopped_by: str | None) -> dict[str, Any]:
    rewards: defaultdict[str, float] = defaultdict(float)
    for named in [*(turn.rewards for turn in episode.turns), episode.outcome_rewards]:
        for name, value in named.items():
            rewards[name] += value
    scores = {**episode.scores, "success": float(episode.success)}
    return {"rewards": dict(rewards), "scores": scores, "ending": stopped_by or episode.ending}


def _result(trace: vf.Trace) -> dict[str, Any]:
    if _RESULT not in trace.info:
        raise InfrastructureError(
            f"The episode has no reward, since it ended in {trace.stop_condition} before agentgym had played it out. "
            "Leave the harness unset, and raise any timeout."
        )
    return dict(trace.info[_RESULT])
