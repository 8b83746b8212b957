"""What a recipe may say. The manual's reference of recipe keys is made from the docstrings here."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from agentgym.base.errors import ConfigError
from agentgym.base.settings import Settings
from agentgym.learner.settings import UpdateSettings
from agentgym.models.settings import EngineSettings, ModelSettings
from agentgym.rollout.settings import RolloutSettings, WorkerSettings


class EnvChoice(Settings):
    """The environment. The table's other keys go to it as options."""

    model_config = ConfigDict(extra="allow")
    id: str | None = None
    """`Id`, `module:Id` or `path/to/file.py:Id`. The short form is `env = "..."`. It is needed unless the recipe has
    `episodes`."""


class PluginChoice(Settings):
    """A built-in name or an import path. The table's other keys are the plug-in's options."""

    model_config = ConfigDict(extra="allow")
    name: str


class EpisodesSettings(Settings):
    """Stored episodes to train on, in place of playing. An environment is then used only for evaluation."""

    data: str | list[str] | None = None
    """A chat file, a file of trees, a run folder or `hf:NAME[:CONFIG]:SPLIT`, or a list of them. The short form is
    `episodes = "..."`."""
    heldout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of their tasks that is not trained on. Each evaluation reports the losses on it."""

    @property
    def sources(self) -> list[str]:
        return [self.data] if isinstance(self.data, str) else list(self.data or ())


class MemorySettings(Settings):
    """What a run remembers of each task, and which remembered episodes join later steps."""

    tasks: PositiveInt = 10_000
    """The most tasks that are remembered. The one that changed longest ago is forgotten first."""
    episodes: NonNegativeInt = 0
    """How many of a task's latest episodes are kept."""
    keep: Literal["successes", "all", "mixed"] = "successes"
    """Which episodes are kept. With "mixed" they are those of the task's latest group whose rewards differ."""
    data: str | None = None
    """An earlier run's folder, or a file of trees, whose successes the memory starts with. They are written in the
    policy's tokens, and their log-probs are always recomputed."""
    replay: NonNegativeInt = 0
    """How many of a task's kept episodes join its group when it is played again."""
    replay_when: Literal["always", "all_failed"] = "always"
    """Whether they join every group, or only one that has no success of its own."""
    use: Literal["train", "baseline"] = "train"
    """Whether those that join a group are trained on, or only compared with."""
    replace: bool = False
    """Whether each one that joins a group takes the place of a failure. The group always keeps one of its own."""
    replay_groups: NonNegativeInt = 0
    """How many other tasks join each step, each with all its kept episodes as a group."""
    logprobs: Literal["recomputed", "stored"] = "recomputed"
    """With "recomputed", a replayed episode counts as just sampled. With "stored", the ratio of the policy loss is
    taken against the weights that did sample it."""


class WarmStartSettings(Settings):
    """Supervised steps before reinforcement learning."""

    steps: NonNegativeInt = 0
    """The number of supervised steps."""
    data: str = "oracle"
    """What to imitate: the environment's oracle, a run folder, or a file of trees."""
    tasks_per_step: PositiveInt = 16
    """The number of tasks in each supervised step."""
    learning_rate: NonNegativeFloat = 1e-5
    """The learning rate of the supervised steps."""
    warmup_steps: NonNegativeInt = 0
    """The supervised steps over which the learning rate rises to its full value."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls towards 0 over the rest of the supervised steps."""
    only_successes: bool = True
    """Whether only episodes that succeeded are imitated."""


class EvalSettings(Settings):
    """Evaluation on held-out tasks during a run."""

    tasks: NonNegativeInt = 100
    """How many held-out tasks are played. They are the same ones whatever the step or seed. 0 turns evaluation off."""
    every: NonNegativeInt = 0
    """The steps between evaluations. There is always one before training and one after it."""
    samples: PositiveInt = 1
    """The episodes for each task."""
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature. 0 takes the likeliest token."""
    metric: str | None = None
    """The held-out metric that the next keys follow. By default it is "success_rate", or "loss" if no task is
    played."""
    goal: Literal["max", "min"] | None = None
    """Which way is better. By default it is "min" for a metric with "loss" in its name, and "max" for any other."""
    keep_best: bool = False
    """Whether the weights of the best evaluation are kept in the run's `best/` folder."""
    patience: NonNegativeInt = 0
    """Training stops after this many evaluations in a row that do not beat the best. With 0 it never does."""
    target: float | None = None
    """Training stops once the metric has reached this."""

    @property
    def watches(self) -> bool:
        return self.keep_best or self.patience > 0 or self.target is not None


OF_THE_WHOLE_RUN = (
    "model",
    "models",
    "stages",
    "seed",
    "deterministic",
    "overlap",
    "staleness",
    "checkpoint_every",
    "keep_checkpoints",
    "loggers",
    "engine",
    "workers",
    "warm_start",
    "memory",
)
"""The keys that a stage may not set."""


class Recipe(Settings):
    model: ModelSettings
    env: EnvChoice = EnvChoice()
    episodes: EpisodesSettings = EpisodesSettings()
    models: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """[Other models](../roles.md) by their role, such as `models.judge` or `models.teacher`."""
    stages: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """A [sequence of stages](../stored-episodes.md#stages) by their labels. Each table holds the keys in which its
    stage differs from the rest of the recipe."""
    seed: NonNegativeInt = 0
    """Fixes the order of tasks, the resets, the sampling and LoRA's starting weights."""
    steps: NonNegativeInt = 100
    """The number of training steps. Each plays some tasks and then updates the model."""
    tasks_per_step: PositiveInt = 8
    """The number of tasks that each step plays, or of stored groups that it takes."""
    token_budget: PositiveInt | None = None
    """The run stops after the step that brings the sampled tokens to this many."""
    checkpoint_every: NonNegativeInt = 25
    """The steps between checkpoints. With 0 there is one only at the end, or when the run is stopped."""
    keep_checkpoints: PositiveInt = 2
    """How many of the latest checkpoints are kept."""
    deterministic: bool = False
    """Whether a local run repeats bit for bit."""
    overlap: bool = False
    """Whether to learn from each tree as it ends, while the others are still played. It stays strictly on-policy."""
    staleness: NonNegativeInt = 0
    """How many steps may be played ahead of the update."""
    loggers: list[Literal["tensorboard", "wandb"]] = Field(default_factory=list)
    """Where to send a copy of the metrics: "tensorboard", "wandb" or both."""
    engine: EngineSettings = EngineSettings()
    workers: WorkerSettings = WorkerSettings()
    rollout: RolloutSettings = RolloutSettings()
    task_sampler: PluginChoice = PluginChoice(name="shuffled")
    """Chooses the tasks of each step."""
    sampler: PluginChoice = PluginChoice(name="chain")
    """Decides how many episodes a task gets, and where they branch."""
    rewards: dict[str, PluginChoice] = Field(default_factory=dict)
    """Change each episode's rewards after it has been played, in order."""
    filters: dict[str, PluginChoice] = Field(default_factory=dict)
    """Decide which tasks are trained on, in order."""
    advantage: PluginChoice = PluginChoice(name="grpo")
    """Turns rewards into advantages."""
    policy_loss: PluginChoice = PluginChoice(name="clip")
    """The loss on the tokens that the policy sampled."""
    auxiliary: dict[str, PluginChoice] = Field(default_factory=dict)
    """Further losses, which are added to the policy loss."""
    corrections: dict[str, PluginChoice] = Field(default_factory=dict)
    """Correct for a sampler whose probabilities differ from the trainer's, in order."""
    updater: PluginChoice | None = None
    """Changes the weights with no gradient, in place of the losses and the optimiser."""
    update: UpdateSettings = UpdateSettings()
    warm_start: WarmStartSettings = WarmStartSettings()
    memory: MemorySettings = MemorySettings()
    eval: EvalSettings = EvalSettings()

    @property
    def plays(self) -> bool:
        """Whether its trees are played, and not read."""
        return not self.episodes.sources

    @property
    def overlaps(self) -> bool:
        """Whether sampling and the update ever run at the same time."""
        return self.overlap or self.staleness > 0

    @property
    def streams(self) -> bool:
        """Whether a step's own trees are learnt from as they finish."""
        return self.overlap and not self.staleness and self.plays

    @property
    def corrections_in_effect(self) -> dict[str, dict[str, Any]]:
        """Stale episodes are off-policy, so they get a correction by default if there is a policy loss."""
        if self.staleness and self.plays and not self.corrections and self.policy_loss.name != "none":
            return {"tis": {"name": "tis"}}
        return {label: choice.model_dump() for label, choice in self.corrections.items()}

    @classmethod
    def dotted_keys(cls) -> list[str]:
        return ["env.data", "env.heldout", "sampler.samples", *super().dotted_keys(), "extends", "preset"]

    @classmethod
    def read(cls, values: Any) -> Self:
        recipe = super().read(values)
        if recipe.env.id is None and not recipe.stages and (recipe.plays or recipe.env.model_extra):
            raise ConfigError('"env" is missing. Set it in the recipe, or add env=... to the command.')
        if recipe.env.id is None and not recipe.stages and recipe.warm_start.steps:
            raise ConfigError("warm_start needs an environment. Set env, or make the warm start a stage of its own.")
        if recipe.rollout.temperature == 0:
            raise ConfigError("rollout.temperature=0 makes all attempts alike, so nothing is learnt. Raise it.")
        if not recipe.warm_start.steps and recipe.warm_start.data != "oracle":
            raise ConfigError("warm_start.data is set, but warm_start.steps is 0. Say how many steps to take on it.")
        if recipe.deterministic and (recipe.overlaps or recipe.engine.name != "local"):
            raise ConfigError(
                "deterministic=true needs the local engine, and no overlap or staleness: with those, "
                "the result depends on timing. Turn off one or the other."
            )
        if (recipe.memory.replay or recipe.memory.replay_groups) and not recipe.memory.episodes:
            raise ConfigError("The memory replays episodes, and keeps none. Set memory.episodes, such as to 8.")
        if recipe.memory.data and not recipe.memory.episodes:
            raise ConfigError("memory.data is set, and the memory keeps no episodes. Set memory.episodes.")
        if recipe.eval.patience and not recipe.eval.every and not recipe.stages:
            raise ConfigError("eval.patience counts evaluations, and there are none between steps. Set eval.every.")
        _check_engine(recipe.engine)
        return recipe


def _check_engine(engine: EngineSettings) -> None:
    if (engine.name == "vllm") != bool(engine.urls):
        raise ConfigError("""engine=vllm and engine.urls go together, as in 'engine.urls=["http://127.0.0.1:8000"]'.""")
    for url in engine.urls:
        if not re.fullmatch(r"https?://(\[[\da-fA-F:]+\]|[\w.-]+)(:\d{1,5})?(/[\w./-]*)?", url):
            raise ConfigError("Write each of engine.urls like http://127.0.0.1:8000. A key goes in VLLM_API_KEY.")
