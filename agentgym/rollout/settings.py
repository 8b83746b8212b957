"""How episodes are sampled, their limits, and where they are played."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from agentgym.base.errors import ConfigError
from agentgym.base.settings import Settings


class RolloutSettings(Settings):
    """How episodes are sampled, and their limits."""

    temperature: NonNegativeFloat = 1.0
    """The sampling temperature. There is no top-k or top-p, because a cut-off would make the sampler's
    probabilities differ from the trainer's."""
    stop: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    """Strings that end a reply, beside the model's end of turn. A stop string is cut from the reply's text unless it
    starts with `</`, `)` or `}`."""
    max_turns: PositiveInt = 50
    """A ceiling over the environment's own limit on turns. A branch also counts the turns above it."""
    max_turn_tokens: PositiveInt = 512
    """The most tokens in one reply."""
    max_context_tokens: PositiveInt = 8192
    """The most tokens in the prompt, replies and observations together. The model's own limit applies if it is
    lower."""
    max_images: PositiveInt = 256
    """The most pictures in an episode, whether or not they are still in its context. One more ends it as a failure."""
    context: dict[str, Any] | None = None
    """What the agent sees of a long episode: "window", "mask", "summary" or your own plug-in, as a name or as a table
    with a `name` and options. By default it sees everything, and the episode ends when the context is full."""
    scaffold: dict[str, Any] | None = None
    """What makes an agent out of the model: "jitrl", "step_hrl" or your own plug-in, as a name or as a table with a
    `name` and options. By default the model is shown the conversation, and its reply is the action."""
    episode_timeout: PositiveFloat = 1800.0
    """Seconds for an episode's turns, including the time spent waiting for the model. The timeout never interrupts a
    `ToolEnv`'s grading. Reset has its own timeout of the same length, and exceeding it is an error."""
    concurrency: PositiveInt = 64
    """The most episodes in play at once. With Ray workers, the limit holds for each worker."""
    retries: NonNegativeInt = 1
    """How often an episode is played again, with the same seeds, after a fault of the infrastructure."""

    @model_validator(mode="before")
    @classmethod
    def _read_plugins(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        return _with_table(_with_table(given, "context", "window"), "scaffold", "jitrl")


def _with_table(given: Mapping[str, Any], seam: str, example: str) -> dict[str, Any]:
    """A plug-in may be a bare name, and its options may be dotted keys."""
    table = {key: value for key, value in given.items() if not key.startswith(f"{seam}.")}
    dotted = {key.removeprefix(f"{seam}."): value for key, value in given.items() if key not in table}
    plugin = table.get(seam) or {}
    plugin = {"name": plugin} if isinstance(plugin, str) else plugin
    if isinstance(plugin, Mapping):
        plugin = {**plugin, **dotted} or None
        if plugin and not isinstance(plugin.get("name"), str):
            raise ConfigError(f'the {seam} has options and no name. Set rollout.{seam}.name, such as to "{example}".')
    return table | {seam: plugin}


class WorkerSettings(Settings):
    """Ray workers, which play episodes on other cores and machines."""

    count: NonNegativeInt = 0
    """The number of workers. With 0, episodes are played in the trainer's process."""
    address: Annotated[str, Field(min_length=1)] | None = None
    """A cluster to join, as "auto" or "host:port". The trainer's machine must be one of its nodes. Without an address,
    a private Ray runs for as long as the run. A Ray that your script has initialised is used as it is."""
    cpus: NonNegativeFloat = 1.0
    """The CPUs that each worker reserves. Ray enforces no limit, so count the sandboxes in."""
    resources: dict[str, PositiveFloat] = Field(default_factory=dict)
    """What else each worker reserves: `GPU`, `memory` in bytes, or resources of your own. For example, `{docker = 1}`
    keeps workers to the nodes that were started with `--resources='{"docker": 4}'`."""
    retries: NonNegativeInt = 2
    """How often a task is played again after its worker has died. The last try has a worker to itself."""
    start_timeout: PositiveFloat = 120.0
    """Seconds to wait for room on the cluster. Raise it if the cluster has an autoscaler."""
