"""Every place at which a method plugs into training, and everything that a method is handed.

A plug-in is a function or a class whose call matches one of the protocols below. A function's options are its
keyword-only parameters, and a class's options are those of its constructor. A plug-in that wants more than its
protocol gives says so with `Needs`. A task sampler, reward, filter or advantage that takes one more parameter, named
`run`, is given the `RunContext`. The built-in methods use nothing but this module and the data types.

Importing this module does not import torch.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, Protocol, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from agentgym.agents.quoting import quoted, quoted_messages
from agentgym.agents.roles.model import Model
from agentgym.base.concurrency import finish_anyway, gather
from agentgym.base.errors import ConfigError, InfrastructureError, suggest
from agentgym.base.imports import load_async_function
from agentgym.base.seeds import derive_fraction, derive_seed
from agentgym.base.validation import Share
from agentgym.core.assignments import Assignment
from agentgym.core.batch import Aggregation, Batch, Estimate, FloatArray, Pair, Teaching, Tokens, Totals
from agentgym.core.messages import Action, Message, Schema
from agentgym.core.tasks import Task
from agentgym.core.tree import Episode, Node, Tree, Turn
from agentgym.gym.env import Env
from agentgym.gym.snapshots import Snapshot
from agentgym.gym.steps import StepResult

if TYPE_CHECKING:
    from torch import Tensor

__all__ = [
    "Advantage",
    "Assignment",
    "Attempt",
    "AuxiliaryLoss",
    "Batch",
    "Change",
    "ConfigError",
    "ContextManager",
    "Correction",
    "Env",
    "Episode",
    "Estimate",
    "Filter",
    "FloatArray",
    "GroupReward",
    "HeadNeeds",
    "History",
    "InfrastructureError",
    "Memory",
    "Message",
    "Model",
    "ModelOption",
    "Needs",
    "Nested",
    "Node",
    "Pair",
    "Plugin",
    "PolicyLoss",
    "RecipeInfo",
    "Reward",
    "RunContext",
    "Runner",
    "Sampler",
    "Scaffold",
    "Share",
    "Snapshot",
    "StepResult",
    "Task",
    "TaskMemory",
    "TaskSampler",
    "TeacherNeeds",
    "Teaching",
    "Tokens",
    "Totals",
    "Tree",
    "Trials",
    "Turn",
    "Updater",
    "derive_fraction",
    "derive_seed",
    "finish_anyway",
    "gather",
    "load_async_function",
    "quoted",
    "quoted_messages",
    "with_needs",
]

Call = TypeVar("Call", bound=Callable[..., Any])
Seam: TypeAlias = Literal[
    "task_sampler",
    "sampler",
    "context",
    "scaffold",
    "rewards",
    "filters",
    "advantage",
    "corrections",
    "policy_loss",
    "auxiliary",
    "updater",
]

Chosen: TypeAlias = Sequence[Task | Assignment]

Change: TypeAlias = Callable[[str, "Tensor"], "Tensor"]
"""A change to the trained weights. It takes a weight's name and value, and returns what is to be added to it."""

Nested: TypeAlias = Annotated[Any, "another plug-in of the same seam"]
"""Annotates an option that names another plug-in of the same seam. The option arrives loaded, as a `Plugin`."""

ModelOption: TypeAlias = Annotated[Any, "a model"]
"""Annotates an option that names a model: a role, a model's name or folder, or a table. It arrives as a `Model`."""


# The seams, in the order in which a training step calls them.


class TaskSampler(Protocol):
    """The recipe's `task_sampler`, which chooses the tasks to play. It may be async."""

    def __call__(self, tasks: Sequence[Task], count: int, step: int, seed: int, /) -> "Chosen | Awaitable[Chosen]":
        """Return `count` of the training tasks. `step` counts the calls from 1, and `seed` is the recipe's.

        A task that it has made must have an id of its own. An `Assignment` may stand in place of any task.
        """


class Sampler(Protocol):
    """The recipe's `sampler`, which decides how many episodes a task gets and where they branch."""

    async def __call__(self, runner: "Runner", /) -> Sequence[Episode]:
        """Play episodes of one task with `runner`, and return those that make up its tree."""


class ContextManager(Protocol):
    """The recipe's `rollout.context`, which decides what the agent sees of a long episode. It may be async."""

    def __call__(self, history: "History", /) -> Sequence[Message] | Awaitable[Sequence[Message] | None] | None:
        """Return the messages that the next reply is to follow, or None to keep them all. It is called after each turn.

        A reply that is taken unchanged from `history.exchanges` keeps the tokens that were sampled. Every action is
        trained in the context that it was sampled in, whatever later contexts hold.
        """


class Scaffold(Protocol):
    """The recipe's `rollout.scaffold`, which makes an agent out of the model by deciding what it is asked."""

    async def __call__(self, attempt: "Attempt", /) -> StepResult:
        """Choose the next action, take it with `attempt.step`, and return the result.

        One scaffold serves every episode, so it must find all that it knows of this one in `attempt.turns`.
        """


class Reward(Protocol):
    """An entry of the recipe's `rewards`, which changes an episode's rewards after it has been played."""

    def __call__(self, episode: Episode, /) -> Episode:
        """Return the episode with other rewards. Episodes are frozen, so use `dataclasses.replace`."""


class GroupReward(Protocol):
    """An entry of the recipe's `rewards` that takes `run`. It sees a whole group, and it may be async."""

    def __call__(self, tree: Tree, /, run: "RunContext") -> Tree | Awaitable[Tree]:
        """Return the tree with other rewards, as `tree.with_rewards` makes it. It may add replayed episodes at the end.

        An `InfrastructureError`, such as a failed judge's, makes every episode of the group an error.
        """


class Filter(Protocol):
    """An entry of the recipe's `filters`, which decides which tasks are trained on."""

    def __call__(self, trees: Sequence[Tree], /) -> Sequence[bool]:
        """Return a bool for each tree. No loss trains on a tree that gets False."""


class Advantage(Protocol):
    """The recipe's `advantage`, which says how good each episode was."""

    def __call__(self, trees: Sequence[Tree], /) -> Sequence[Any]:
        """Return a list for each tree, with an entry for each of the tree's episodes.

        An entry is one number for the whole episode, or a list with an item for each turn, or None to leave the
        episode out of training. A turn's item is a number, or a list with a number for each token of its action.
        NumPy arrays may stand in for lists. Every number must be finite.
        """


class Correction(Protocol):
    """An entry of the recipe's `corrections`, for a sampler whose probabilities differ from the trainer's."""

    def __call__(self, gaps: Sequence[FloatArray], /) -> Sequence[FloatArray | NDArray[np.bool_]]:
        """Return an array for each episode, shaped like its gaps.

        A gap is the trainer's log-prob minus the sampler's, for one sampled token. Numbers multiply the policy
        loss. Bools keep or drop tokens, and a dropped token leaves the losses and their divisors.
        """


class PolicyLoss(Protocol):
    """The recipe's `policy_loss`."""

    def __call__(self, batch: Batch, /) -> "Tensor":
        """Return a loss for each token, shaped like `batch.logp`. The trainer weighs and aggregates it."""


class AuxiliaryLoss(Protocol):
    """An entry of the recipe's `auxiliary`, which is added to the policy loss."""

    def __call__(self, batch: Batch, /) -> "Tensor":
        """Return this batch's share of the loss as one number, such as `batch.aggregate(token_losses)`."""


class Updater(Protocol):
    """The recipe's `updater`, which takes the place of the losses and the optimiser. No gradient is computed."""

    def __call__(self, trials: "Trials", /) -> Change | None:
        """Return the step's change to the weights, or None to leave them as they are."""


# What a plug-in can ask for.


@dataclass(frozen=True)
class TeacherNeeds:
    """Asks for a teacher, which scores the policy's own tokens at the same temperature."""

    note: Callable[[Episode, Sequence[Episode]], str | Mapping[int, str] | None] | None = None
    """Takes an episode and its group, and returns what the teacher is told. Text is added to the prompt. A dict has a
    note for each turn that is to be scored, which goes just before that turn. With None the episode has no teacher.
    Without this function, the teacher scores every episode as the policy saw it."""
    rate: float = 0.0
    """How far the teacher moves towards the policy after each training step, from 0 to 1, if it has no `model`."""
    top_k: int = 0
    """How many of the policy's likeliest tokens the teacher scores, beside the sampled one."""
    model: Model | None = None
    """The teacher, which must have the policy's tokenizer. By default it is a moving average of the policy."""
    divergence: "Callable[[Tensor, Tensor], Tensor] | None" = None
    """Compares whole distributions. It takes the policy's logits and the teacher's, both [positions, vocabulary],
    and returns a number for each position. It cannot be used together with `note`."""


@dataclass(frozen=True)
class HeadNeeds:
    """Asks for a head on the last hidden state, which is saved with its model. By default it is one layer."""

    outputs: int = 1
    """How many numbers it gives at each token."""
    learning_rate: float = 1e-4
    """The head's own learning rate, which follows the recipe's schedule."""
    detach: bool = False
    """Whether its gradient stops before the model under it."""
    hidden_layers: int = 0
    """The layers before its last. Each is as wide as the model, and ends with a GELU and a layer norm."""
    form: Literal["affine", "linear", "unit"] = "affine"
    """Its last layer. An "affine" one has a bias and starts at 0. The others have no bias and start at random, and a
    "unit" one keeps each output's weight vector at length 1."""
    pooled: bool = False
    """Whether it is applied once to an episode, on the mean of the states before its sampled tokens."""


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a plug-in asks of the trainer, and what it says of itself. It is read once, when the plug-in loads.

    A class has it as an attribute or a property named `needs`. A function gets it from `with_needs`. Each field
    says which seams it is for, and setting it on another seam is an error.
    """

    state: bool = False
    """Any seam. Checkpoints save the plug-in's `state` attribute, and set it again on resuming. It may hold lists,
    dicts with text keys, text and finite numbers."""
    check_recipe: "Callable[[RecipeInfo], None] | None" = None
    """Any seam. Called before the model loads. It raises `ConfigError` if the recipe's parts cannot work together."""

    observe: Callable[[Sequence[Tree]], None] | None = None
    """Task samplers and scaffolds. Called with the trees of each training step, or of each round of an evaluation. A
    scaffold that has this learns, so each task's samples are played one round after another."""
    check_tasks: Callable[[Sequence[Task]], None] | None = None
    """Task samplers. Called with the training tasks before the model loads, so that it can refuse them."""

    forks: bool = False
    """Samplers. The run is refused at the start if the environment can be neither forked nor replayed."""
    group_size: int | None = None
    """Samplers. The most episodes that a task gets, if that is known."""
    check_env: Callable[[Env], None] | None = None
    """Samplers. Called with an environment before the model loads, so that it can refuse it."""

    rounds: int = 1
    """Filters. A step may play this many sets of tasks in all, to replace the trees that were dropped."""
    drops_equal_groups: bool = False
    """Filters. It drops every group whose episodes all scored the same."""

    groups: bool = False
    """Advantages. It compares a task's episodes. A recipe whose sampler declares a `group_size` of 1 is then refused,
    unless an auxiliary loss teaches."""
    by_turn: bool = False
    """Advantages. It returns a value for each turn. The trainer accepts such values without this, which only lets a
    method that wraps the advantage refuse it."""
    refine: Callable[[Tokens], FloatArray] | None = None
    """Advantages. A second stage, which returns an episode's final advantage for each sampled token. It runs after
    each forward pass and before the losses."""
    refine_step: Callable[[Sequence[Tokens]], Sequence[Estimate]] | None = None
    """Advantages. A second stage that sees all the step's episodes at once, at the cost of one more forward pass."""
    updates: "Callable[[Sequence[Tree], RunContext], Sequence[Sequence[Tree]]] | None" = None
    """Advantages. Takes a step's trees with their advantages, and returns the trees of each update. The first are the
    step's own, perhaps with advantages removed. Any further lists, as from `memory.take_waiting`, are extra updates."""

    by_episode: bool = False
    """Corrections. It looks at each episode by itself and drops no token, which can save a forward pass."""
    importance_weights: bool = False
    """Corrections. It multiplies the policy loss by the ratio of the trainer's probability to the sampler's."""

    observations: bool = False
    """Losses. The batch also scores the bodies and warnings of observations."""
    template_tokens: bool = False
    """Losses. With `observations`, the batch also scores what the chat template puts round them."""
    rewrites: bool = False
    """Losses. The batch also scores the `rewrites` that a reward has given to episodes, and `rewrite_mask` marks them.
    They are outside `mask`, so they change neither the policy loss nor its divisors."""
    reference: bool = False
    """Losses and advantages. The batch has `ref_logp`, and for an advantage so have its `Tokens`."""
    entropy: bool = False
    """Losses. `batch.entropy` has a gradient."""
    old_policy: bool = False
    """Losses. The batch has `old_entropy` and `old_values`, at the cost of one more forward pass."""
    teacher: TeacherNeeds | None = None
    """Losses and advantages. The batch has `teacher` and `taught`. Only one plug-in of a recipe may ask for this."""
    head: HeadNeeds | None = None
    """Losses. The batch has `values`. Only one loss of a recipe may ask for this."""
    whole_groups: bool = False
    """Losses. A task's episodes are always in the same batch."""
    pairs: Callable[[Sequence[Episode]], Sequence[Pair]] | None = None
    """Losses. Takes the trained episodes of a task, and returns the pairs that the batch then has. An episode that is
    in no pair adds nothing to the loss. Only one loss of a recipe may ask for this."""
    begin: Callable[[Batch], None] | None = None
    """Losses. Called once before a step's updates, with the masks and old values of the whole step."""
    zero_at_zero_advantage: bool = False
    """Losses. The loss and its gradient are 0 for an episode whose advantages are all 0. If every loss of the
    recipe says so, such episodes are not computed."""
    teaches: bool = True
    """Losses and advantages. False says that it is not enough to train on, as when a loss only restrains the policy."""

    trains: Model | None = None
    """Auxiliary losses. The loss trains this second model, with an optimiser of its own, and its batch holds that
    model's outputs. If the loss has a `head`, no log-probs are made."""

    aggregation: Aggregation | None = None
    """Policy losses. The loss is defined with this aggregation, and a recipe that sets another is refused."""
    applies_weights: bool = False
    """Policy losses. The trainer will not multiply the loss by `batch.weights`, so the loss must use them itself."""

    def __new__(cls, **fields: Any) -> Self:
        for name in fields.keys() - cls.__dataclass_fields__.keys():
            raise ConfigError(f'Needs has no field "{name}". {suggest(name, cls.__dataclass_fields__)}')
        return super().__new__(cls)


def with_needs(needs: Needs) -> Callable[[Call], Call]:
    """A decorator that gives a function its `Needs`."""

    def attach(function: Call) -> Call:
        vars(function)["needs"] = needs
        return function

    return attach


# What a plug-in is handed, beside the data types.


@dataclass(frozen=True)
class Plugin(Generic[Call]):
    """A plug-in that has been loaded."""

    name: str
    """Its name or import path, as the recipe gives it."""
    call: Call
    """The instance of its class, or its function with the options filled in."""
    needs: Needs = Needs()
    """What it asks for and says of itself."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Every option, with defaults for those that the recipe leaves out."""


@dataclass(frozen=True)
class RecipeInfo:
    """The rest of the recipe, as `Needs.check_recipe` sees it."""

    tasks_per_step: int
    """The number of tasks that each step plays."""
    group_size: int | None
    """The most episodes that a task gets, or None if the sampler does not say."""
    plugins: Mapping[Seam, Sequence[Plugin[Any]]]
    """The plug-ins at each seam, such as "filters" or "policy_loss"."""


@dataclass(frozen=True)
class TaskMemory:
    """What a run remembers of one task."""

    plays: int = 0
    """How many of its episodes have been played without an error or guidance."""
    successes: int = 0
    """How many of those succeeded."""
    episodes: tuple[Episode, ...] = ()
    """The latest episodes that `memory.keep` asks for, as they were before the scoring stage."""
    notes: Mapping[str, Any] = field(default_factory=dict)
    """What plug-ins have noted."""
    waiting: tuple[Tree, ...] = ()
    """The episodes that have been deferred to a later update, from the oldest on."""


class Memory(Protocol):
    """A bounded store by task, which checkpoints save. Each step's training episodes are added when it ends."""

    def __getitem__(self, task: str, /) -> TaskMemory:
        """What is remembered of a task, by its id. It is empty for a task that has not been played or is forgotten."""

    def tasks(self) -> list[str]:
        """The ids of the remembered tasks, with the one that changed last at the end."""

    def note(self, task: str, /, **notes: Any) -> None:
        """Keep some values with a task. They may be lists, dicts with text keys, text and finite numbers."""

    def defer(self, tree: Tree, /) -> None:
        """Keep a tree's episodes, with their advantages and log-probs, until they are taken or its task is dropped."""

    def waiting(self) -> int:
        """How many episodes have been deferred and not yet taken."""

    def take_waiting(self, count: int, /) -> list[Tree]:
        """Remove up to `count` of the episodes that have waited longest, and return them marked as `replayed`."""

    def replay(
        self,
        task: str,
        count: int,
        seed: int,
        *,
        use: Literal["train", "baseline"] = "train",
        logprobs: Literal["recomputed", "stored"] = "recomputed",
    ) -> list[Episode]:
        """Draw up to `count` of a task's kept episodes, ready to join a group.

        Args:
            use: Whether they are trained on, or only compared with.
            logprobs: "recomputed" trains on them as if they had just been sampled. "stored" takes the policy loss's
                ratio against the weights that did sample them.
        """


@dataclass
class RunContext:
    """The run, as a plug-in that takes `run` sees it."""

    models: Mapping[str, Model]
    """The recipe's `models` by role. "policy" is the model that is being trained."""
    memory: Memory
    """What the run remembers of each task."""
    seed: int
    """The recipe's seed."""
    step: int = 0
    """The training step, counted from 1 in each stage."""
    steps: int = 0
    """How many steps the stage has."""
    _tasks: dict[str, Task] = field(default_factory=dict, repr=False)
    _play: Callable[..., Awaitable[list[Tree]]] | None = field(default=None, repr=False)
    _play_oracle: Callable[[Tree], Awaitable[Episode | None]] | None = field(default=None, repr=False)

    def task(self, id: str) -> Task:
        """A training task of the environment, or one that was made for this step, as in `run.task(tree.task)`."""
        if id not in self._tasks:
            raise ConfigError(f'A plug-in reads the task "{id}", which the recipe\'s env does not have. Set env.')
        return self._tasks[id]

    async def right_reply(self, tree: Tree) -> Message:
        """The right final reply to a tree's task: the last action of the oracle, played from the tree's own reset.

        If there is no oracle, it is the text of the task's field `answer`. An oracle that does not finish raises
        `InfrastructureError`. `Model.tokenize` puts the reply after any context, and `Model.score` then scores it.
        """
        solution = await self._play_oracle(tree) if self._play_oracle else None
        if solution is not None:
            if solution.ending != "terminated":
                raise InfrastructureError(f"The oracle did not finish the task: {solution.error or solution.ending}.")
            return solution.turns[-1].action.messages[0]
        answer = self.task(tree.task).get("answer")
        if answer is None or answer == []:
            raise ConfigError(
                f'A plug-in needs the right reply to the task "{tree.task}". '
                'Give the environment an oracle, or give its tasks a field "answer".'
            )
        return Message("assistant", str(answer[0] if isinstance(answer, list | tuple) else answer))

    async def play(self, tasks: Chosen, sampler: int | Sampler = 1, *, seed: int = 0) -> list[Tree]:
        """Have the policy play some tasks on the side. The trees are not stored, remembered or trained on.

        Args:
            sampler: How many episodes each task gets, or a sampler.
            seed: Two calls in one step need different seeds to get different episodes.
        """
        if self._play is None:
            raise ConfigError("A plug-in plays episodes of its own, and this stage plays nothing. Remove `episodes`.")
        return await self._play(tasks, sampler, seed)


class Trials(Protocol):
    """Lets an updater try out changes to the weights on the step's tasks."""

    @property
    def seed(self) -> int:
        """The seed of this step, from which an updater should derive its own draws."""

    @property
    def play(self) -> Callable[[Change], list[Tree]]:
        """`play(change)` plays each of the step's tasks once, greedily, with the change added to the weights.

        Every trial starts from the same weights and the same resets. The trees have the recipe's `rewards`, and are
        not stored.
        """


class History(Protocol):
    """What the agent would see next, as a context plug-in is given it. In a game it is that of the seat to move."""

    prompt: tuple[Message, ...]
    """The messages that the episode began with. The last is the task."""
    opening: tuple[Message, ...]
    """The messages before the first exchange. They are the prompt, unless the plug-in has changed them."""
    exchanges: list[tuple[Message, ...]]
    """Each reply that is still in the context, followed by the messages that answered it. There is at least one."""
    turns: Sequence[Turn]
    """All the turns so far, those that have left the context included."""
    tools: Sequence[Schema]
    """The tools that the agent is offered."""
    limit: int
    """The most tokens that a context and its reply may have together."""
    reply_tokens: int
    """The most tokens in a reply."""

    @property
    def messages(self) -> list[Message]:
        """The opening and then the exchanges."""

    def length(self, messages: Sequence[Message]) -> int:
        """The tokens in a context of these messages. An agent that has no tokens counts one for three characters."""

    def fits(self, messages: Sequence[Message]) -> bool:
        """Whether a context of these messages leaves room for a whole reply."""

    async def write(self, request: str, max_tokens: int) -> str | None:
        """The policy's reply to a request in a conversation of its own, or None if the two would not fit the limit.

        The reply becomes a turn of the episode with `summary` set. The environment never sees it. The oracle and the
        random agent cannot write, and give None.
        """


class Attempt(Protocol):
    """An episode in play, as a scaffold or a sampler's `take_turn` sees it."""

    prompt: Node | None
    """The root, which holds the task. It is set before the first turn."""
    turns: list[Turn]
    """The turns so far."""
    drafts: list[Turn]
    """Turns that were sampled and are not trained on. What is added here is stored with the episode."""
    fits: bool
    """Whether the context has room for another reply."""

    @property
    def env(self) -> Env:
        """The environment in its present state."""

    @property
    def context(self) -> Node:
        """The node that the next action follows."""

    @property
    def has_tokens(self) -> bool:
        """Whether the agent's actions have tokens and log-probs. Scripted agents and endpoints give only text."""

    async def act(self, label: Sequence[int | str] = ()) -> Turn:
        """Sample the next action without taking it. A second draw at the same place needs a label of its own."""

    async def complete(self, beginning: str) -> Turn:
        """Sample the rest of an action that begins with some text. It needs `has_tokens`.

        That text is never trained on, and the episode counts as `guided`.
        """

    async def ask(
        self, messages: Sequence[Message], tools: Sequence[Schema] = (), max_tokens: int | None = None
    ) -> Turn:
        """Sample a reply in a conversation of its own. If there is no room for one, the episode ends.

        Pass the turn to `step` to take it as an action, or add it to `turns` with `summary` set to keep it as notes.
        """

    def seed(self, label: Sequence[int | str] = ()) -> int:
        """A seed for this episode, this turn and this label."""

    async def act_again(self, action: Node, kept: int) -> Turn:
        """Sample an action that begins with the first `kept` tokens of an earlier one. It needs `has_tokens`."""

    def write(self, action: Action, *, given: bool = False) -> Turn:
        """A turn for an action that was not sampled, in the agent's own tokens. Pass it to `step` to take it.

        Args:
            action: Text, a `ToolCall`, a list of calls or a `Message`.
            given: Whether the turn is only context. It is then never trained on and earns nothing, and the episode
                counts as `guided`. Otherwise it is trained on as if it had just been sampled.
        """

    async def step(self, turn: Turn) -> StepResult:
        """Take a turn's action in the environment, and add the turn to `turns`."""

    def here(self) -> Snapshot:
        """The present place. Call its `keep` to be able to come back."""

    async def go_to(self, snapshot: Snapshot | None) -> None:
        """Go back to a kept place, or with None to the start."""

    def splice(self, context: Node, reasoning: Node | None, call: Node) -> Node:
        """An action after `context` that makes the call of `call`, behind the reasoning of another action if given."""

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of some tokens. It needs `has_tokens`."""


class Runner(Protocol):
    """Plays episodes of one task for a sampler. They all start from the same reset."""

    task: str
    """The task's id."""
    seed: int
    """The seed of this tree, from which a sampler should derive its own draws."""
    step: int
    """The training step, counted over the whole run, or 0 outside training."""

    @property
    def fields(self) -> Task | None:
        """The task itself. In a training step it is known from the start, and elsewhere once an episode has begun."""

    async def run(
        self,
        branch: str,
        *,
        subtree: int = 0,
        start: Snapshot | None = None,
        watch: Callable[[Snapshot], Awaitable[None]] | None = None,
        take_turn: Callable[[Attempt], Awaitable[StepResult]] | None = None,
        guidance: str = "",
        preface: str = "",
    ) -> Episode:
        """Play one episode to its end. A fault of the infrastructure comes back as an episode with an `error`.

        Args:
            branch: A name that no other episode of this task has. It seeds the agent.
            subtree: The episode's `subtree` number.
            start: A kept place to go on from. It stays open, and the caller closes it.
            watch: Called after each turn that does not end the episode.
            take_turn: Adds one turn to the attempt. By default it is `attempt.step(await attempt.act())`.
            guidance: Text to add to the first observation.
            preface: Text to put before the system prompt.
        """

    async def run_oracle(self) -> Episode:
        """Play the environment's reference solution."""
