"""The environment contract: Gymnasium's, in text, with async forms and `fork()`."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import gymnasium
import numpy as np

from agentgym.base.concurrency import run_sync
from agentgym.base.errors import AgentGymError, ConfigError, ForkError, describe, nearest
from agentgym.base.home_thread import HomeThread
from agentgym.core.messages import Action, Message, Schema, observation_info
from agentgym.core.tasks import Task, Tasks, load_tasks, numbered_tasks, question_of
from agentgym.gym import forking
from agentgym.gym.players.seating import Seating
from agentgym.gym.spaces import ActionSpace, TextSpace, random_action

Info: TypeAlias = dict[str, Any]
Start: TypeAlias = tuple[str, Info]
Step: TypeAlias = tuple[str, float, bool, bool, Info]


class _Default:
    """An attribute that is made on first use, so that a subclass need not call `super().__init__()`."""

    def __init__(self, make: Callable[["Env"], Any]) -> None:
        self.make = make

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, env: "Env | None", owner: type) -> Any:
        if env is None:
            return self
        return vars(env).setdefault(self.name, self.make(env))


class Env(gymnasium.Env[str, Action]):
    """A text environment that can be forked in mid-episode.

    Write `reset` and `step`, or `areset` and `astep`; the other form of each is supplied, as it is for
    `fork` and `close`. Begin `reset` with `super().reset(seed=seed, options=options)`, which seeds
    `self.np_random` and sets `self.task`.

    Attributes:
        np_random (numpy.random.Generator): The episode's random generator. `reset` seeds it and a fork copies it,
            so draw from it and never from a global one.
    """

    system_prompt: str = ""
    """The instructions that the agent reads before the task."""
    tools: Sequence[Schema] = ()
    """The JSON schemas of the tools that the agent may call, in OpenAI's function form."""
    examples: Sequence[Message] = ()
    """Worked turns shown before the task, which each model sees in its own tool-call format."""
    tasks: Sequence[Task] = _Default(lambda env: numbered_tasks())  # type: ignore[assignment]
    """All the tasks, of both splits. The default is 10,000 empty tasks to train on and 1,000 held out, which suits
    an environment that draws each episode from its seed."""
    task: Task
    """The task of the present episode, which `reset` sets."""

    forkable: bool = True
    """Whether `fork` can copy an episode. Set it to False if the state lives outside the object."""
    replayable: bool = False
    """Whether repeating an episode's actions is harmless and rebuilds its state. Used if it cannot fork."""
    blocking: bool = True
    """Whether the sync methods may wait or work for long, and so must run in a thread."""
    reads_reasoning: bool = False
    """Whether a model's reply with no call arrives as a `Message`, reasoning included, and not as its text."""
    shows_images: bool = False
    """Whether observations may hold pictures, so that a model that cannot see is refused before it plays. Pictures in
    tasks, and tools that are annotated as returning one, are noticed without this."""
    shared: ClassVar[Sequence[str]] = ()
    """The names of attributes that forks share and do not copy, such as a client or a read-only index."""
    reward_floors: Mapping[str, str] = {}
    """The cheap strategies that are known to score here, each with the reason, as when a benchmark's own metric gives
    partial credit. `check` shows them and does not warn of them."""

    observation_space = _Default(lambda env: TextSpace())
    """Gymnasium's space of observations, which holds any string."""
    action_space = _Default(lambda env: ActionSpace(env.tools))
    """Gymnasium's space of actions, which holds any text, tool call or assistant's message."""

    # The thread that runs the blocking calls.
    _thread: HomeThread = _Default(lambda env: HomeThread())  # type: ignore[assignment]
    # The episode's timeout never interrupts grading, since a slow grader is not the agent's fault.
    _grading = False
    # Whether a call of this episode timed out. Such an episode must not be replayed.
    _gave_up = False
    # Why this fork has stopped behaving as a replay would, if it has.
    _fork_fault: str | None = None
    # The tasks that the run began with, if this environment was made for one.
    _run_tasks: Tasks | None = None
    # The digest of each thing beside the tasks that decides results, by a name such as "corpus".
    _data_digests: Mapping[str, str] = {}
    # Who sits where, in a game for several players. The prefix keeps this and others clear of a subclass's own names.
    _gym_seating: Seating | None = None
    # Whether the best play can fail to win, as in a game of chance or against a good opponent.
    _oracle_can_lose = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "fork" in vars(cls):
            cls.fork = _checked_fork(vars(cls)["fork"])  # type: ignore[method-assign, assignment]
        for name in ("reset", "step", "fork", "close"):
            _complete_pair(cls, name, f"a{name}")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        """Start an episode.

        Args:
            seed: The seed of `np_random`, which also picks the task if none is named.
            options: `{"task": ID}` names the task. `{"split": "train"}` or `"heldout"` limits the choice.

        Returns:
            The first observation, and an `info` whose `"task"` is the task's id. Its `"images"` lists the
            observation's pictures, if there are any, and so does that of a step.
        """
        super().reset(seed=seed)
        options = options or {}
        for key in options:
            if key not in ("task", "split") and (near := nearest(key, ["task", "split"])):
                raise ConfigError(f'reset() has no option "{key}". Did you mean "{near}"?')
        tasks = tasks_of(self)
        if "split" in options:
            tasks = tasks.split(options["split"])
            if not tasks:
                raise ConfigError(f'No task is in the split "{options["split"]}". Change the heldout option.')
        draw = self.np_random.random()  # always drawn, so that naming the task changes no later draw
        chosen = options.get("task")
        if chosen is None:
            self.task = tasks[int(draw * len(tasks))]
        else:
            self.task = tasks.by_id(chosen.id if isinstance(chosen, Task) else chosen)
        shown = observation_info([question_of(self.task)]) if self.task.images else {}
        return self.task.prompt, {"task": self.task.id, **shown}

    def step(self, action: Action) -> Step:
        """Take one turn.

        Args:
            action: Text, a `ToolCall`, a list of calls or an assistant's message. `Message.from_action` reads them all.

        Returns:
            `(observation, reward, terminated, truncated, info)`. On the last step, `info["success"]` is a bool.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step or astep.")

    def fork(self) -> Self:
        """Make an independent copy of the present state, random generator included, or raise `ForkError`."""
        if not self.forkable:
            raise ForkError(f"{type(self).__name__} declares forkable = False. Use the chain sampler.")
        names = {name for cls in type(self).__mro__ for name in vars(cls).get("shared", ())}
        kept = [vars(self)[name] for name in (*names, "spec", "tasks") if name in vars(self)]
        kept += self.tools  # the schemas, but not the list of them
        try:
            twin = forking.deep_copy(self, kept, self._thread, _note_fork_fault)
        except ForkError:
            raise
        except Exception as error:
            raise ForkError(
                f"{type(self).__name__} could not be copied ({describe(error)}). List the attribute in `shared` "
                "if forks may share it, write your own fork(), or declare forkable = False."
            ) from error
        _share_thread_if_tied(self, twin, [vars(self).get(name) for name in names])
        return twin

    def close(self) -> None:
        """Release what the environment holds. Closing twice is harmless."""

    async def areset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        """The async form of `reset`."""
        return Env.reset(self, seed=seed, options=options)

    async def astep(self, action: Action) -> Step:
        """The async form of `step`."""
        return Env.step(self, action)

    async def afork(self) -> Self:
        """The async form of `fork`."""
        return Env.fork(self)

    async def aclose(self) -> None:
        """The async form of `close`."""

    def oracle(self) -> Action:
        """The next action of a reference solution. Raises NotImplementedError if there is none."""
        raise NotImplementedError(f"{type(self).__name__} has no oracle.")

    def random_action(self, rng: np.random.Generator) -> Action:
        """A well-formed action chosen with no knowledge of the task."""
        return random_action(self.tools, rng)

    @property
    def _gym_user_name(self) -> str | None:
        """The name of the model that plays the user, if one does."""
        return None

    @property
    def _gym_asks_models(self) -> bool:
        """Whether its reset may wait for a simulated user or an opponent that is a model."""
        return self._gym_user_name is not None

    @property
    def _gym_seconds_waited(self) -> float:
        """The time that this episode has spent waiting for a simulated user or an opponent."""
        return 0.0

    def _evaluation_notes(self, tasks: Sequence[Task]) -> dict[str, str]:
        """What a reader must know to compare a result on these tasks with another, such as who played the user."""
        return {"user": self._gym_user_name} if self._gym_user_name else {}


def tasks_of(env: Env) -> Tasks:
    """The tasks that an environment plays."""
    return env._run_tasks or load_tasks(env.tasks)


def opening(env: Env) -> tuple[str, list[Message]]:
    """What the agent is shown before the first observation: the system prompt, then examples and the task's history.

    A task's system message follows the environment's in the same prompt, since many templates take only one.
    """
    system = [env.system_prompt]
    history = list(getattr(getattr(env, "task", None), "history", ()))
    while history and history[0].role == "system":
        system.append(history.pop(0).content)
    return "\n\n".join(filter(None, system)), [*env.examples, *history]


def _note_fork_fault(twin: Env, reason: str) -> None:
    twin._fork_fault = reason


def _checked_fork(fork: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Surrounds a subclass's own `fork`, which opens the twin's connections in the parent's thread."""

    @functools.wraps(fork)
    def checked(self: Env, *args: Any, **kwargs: Any) -> Any:
        twin = fork(self, *args, **kwargs)
        if not isinstance(twin, Env):
            raise ForkError(f"{type(self).__name__}.fork() returned {twin!r:.60}. Return the new environment.")
        _share_thread_if_tied(self, twin, twin)
        return twin

    return checked


def _share_thread_if_tied(parent: Env, twin: Env, state: object) -> None:
    """A fork has a thread of its own, unless `state` holds a connection that works only in its parent's."""
    not_state = ("tasks", "_run_tasks", "task", "tools", "examples", "spec", "_setup", "_thread")
    ignored = [vars(twin).get(name) for name in not_state]
    if parent._thread.started and forking.is_tied_to_a_thread(state, ignored):
        parent._thread.shared = True
        twin._thread = parent._thread


def _complete_pair(cls: type[Env], sync_name: str, async_name: str) -> None:
    """Derive the missing form of a method from the form that was written last.

    The derived form is bound to that very function and not looked up on the instance, so `super()` calls
    cannot go round in a circle whichever form each class of a hierarchy chose.
    """
    written = next(vars(base) for base in cls.__mro__ if sync_name in vars(base) or async_name in vars(base))
    if async_name not in written:
        blocking_form = written[sync_name]

        @functools.wraps(blocking_form)
        async def derived_async(self: Env, *args: Any, **kwargs: Any) -> Any:
            if self.blocking:
                return await self._thread.run(functools.partial(blocking_form, self, *args, **kwargs))
            return blocking_form(self, *args, **kwargs)

        setattr(cls, async_name, derived_async)
    elif sync_name not in written:
        async_form = written[async_name]

        @functools.wraps(async_form)
        def derived_sync(self: Env, *args: Any, **kwargs: Any) -> Any:
            return run_sync(async_form(self, *args, **kwargs))

        setattr(cls, sync_name, derived_sync)


async def make_in_thread(make: Callable[[], Env]) -> Env:
    """A new environment, made in the thread that will run its blocking calls. If cancelled, it is closed there."""
    thread = HomeThread()
    making = thread.submit(make)

    def close() -> None:
        with contextlib.suppress(Exception):  # it was never made, or does not close cleanly
            making.result().close()

    try:
        env = await asyncio.wrap_future(making)
    except asyncio.CancelledError:
        await asyncio.wait([asyncio.wrap_future(thread.submit(close))], timeout=1)  # making it may take for ever
        raise
    env._thread = thread
    return env


def not_running() -> AgentGymError:
    return AgentGymError("No episode is running: it has ended or has not begun. Call reset() first.")
