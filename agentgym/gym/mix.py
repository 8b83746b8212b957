"""Several environments in one run, each a named part with a weight."""

import asyncio
import copy
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Self, TypeAlias

import gymnasium
import numpy as np
from pydantic import Field

from agentgym.base.errors import ConfigError, suggest
from agentgym.base.home_thread import HomeThread
from agentgym.base.options import nest
from agentgym.base.readings import read_once
from agentgym.base.seeds import derive_fraction
from agentgym.base.validation import validate
from agentgym.core.messages import Action
from agentgym.core.parts import PartTask, by_part
from agentgym.core.tasks import Task, Tasks
from agentgym.gym.env import Env, Start, Step, not_running, tasks_of
from agentgym.gym.factory import FixedTasks
from agentgym.gym.registry import env_factory
from agentgym.gym.wrappers import innermost

_Weight: TypeAlias = Annotated[float, Field(ge=0, description="a number of at least 0")]


@dataclass(frozen=True)
class Part:
    """One environment of a mix. It is chosen in proportion to its weight."""

    name: str
    weight: float
    factory: Callable[[], Env]

    def make(self) -> Env:
        try:
            return self.factory()
        except ConfigError as error:
            raise ConfigError(f"parts.{self.name}: {error}") from error


def _table(part: object) -> dict[str, Any]:
    """A bare id stands for a table that holds only the id."""
    return dict(part) if isinstance(part, Mapping) else {"id": part}


def _tables(parts: object, dotted: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Each part's table by name, from every way of writing them."""
    if isinstance(parts, str):
        parts = [id.strip() for id in parts.split(",")]
    if isinstance(parts, Mapping):
        tables = {name: _table(part) for name, part in parts.items()}
    elif isinstance(parts, list | tuple):
        tables = {}
        for table in map(_table, parts):
            # "Sokoban-v0" gives the name "Sokoban", and "envs/shop.py" gives "shop".
            name = re.sub(r".*[:/]|(-v\d+|\.py)$", "", str(table.get("id", "part")))
            if name in tables:
                raise ConfigError(f'Two parts would be named "{name}". Name each, as in parts.easy.id=...')
            tables[name] = table
    else:
        raise ConfigError(f"parts={parts!r:.60}: give a table of named parts, or a list of ids.")
    for key, value in dotted.items():
        if not key.startswith("parts."):
            raise ConfigError(f'A mix has no option "{key}". Set it on a part, as parts.NAME.{key}=...')
        [(name, part)] = nest({key: value}, max_splits=2)["parts"].items()
        tables.setdefault(name, {}).update(_table(part))
    return tables


def _parts(name: str, table: dict[str, Any]) -> Iterator[Part]:
    """One part, or one for each entry in a list of difficulties."""
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
        raise ConfigError(f"{name!r} cannot name a part. Use letters, digits, _ and -.")
    source = table.pop("id", None)
    weight = validate(f"parts.{name}.weight", table.pop("weight", 1), _Weight)
    if not (isinstance(source, str) or callable(source)):
        raise ConfigError(f"parts.{name} names no environment. Set parts.{name}.id to one, such as Sokoban-v0.")
    variants = [(name, table)]
    levels = table.get("difficulty")
    if isinstance(levels, list | tuple | range):
        if not levels:
            raise ConfigError(f"parts.{name}.difficulty is empty. List one or more, such as [1, 2, 3].")
        variants = [(f"{name}-{level}", table | {"difficulty": level}) for level in levels]
    for label, options in variants:
        try:
            factory = env_factory(source, options)
        except ConfigError as error:
            raise ConfigError(f"parts.{name}: {error}") from error
        # Each episode makes a mix of its own, whose parts must still have the tasks that the run began with.
        factory.fixed = read_once(("part", label), functools.partial(FixedTasks, label))
        yield Part(label, weight, factory)


def _close_if_made(making: Future[Env]) -> None:
    if not making.cancelled() and making.exception() is None:
        making.result().close()


class _Overview(NamedTuple):
    """What holds for all the parts together."""

    tasks: Tasks
    forkable: bool
    replayable: bool
    shows_images: bool


class _OfPart:
    """An attribute that is read from the part in play, and before there is one from the mix as a whole."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, mix: "Mix | None", owner: type) -> Any:
        if mix is None:
            return getattr(Env, self.name)
        if mix._env is None:
            source = mix._overview if self.name in _Overview._fields else Env
            return getattr(source, self.name)
        is_private = self.name.startswith("_")  # the adapter for wrappers passes on only the public attributes
        return getattr(innermost(mix._env) if is_private else mix._env, self.name)


class Mix(Env):
    """Each episode is one part's, exactly as that environment would play it alone.

    Args:
        parts: Tables by name, each with an `id`, a `weight` (1 by default) and the environment's options,
            or only ids. A list as `difficulty` makes a part for each entry. By default three games.
        dotted: The same as a command line writes it: `parts.easy.id`, `parts.easy.weight` and so on.
    """

    system_prompt: Any = _OfPart()
    tools: Any = _OfPart()
    examples: Any = _OfPart()
    reads_reasoning: Any = _OfPart()
    reward_floors: Any = _OfPart()
    forkable: Any = _OfPart()
    replayable: Any = _OfPart()
    shows_images: Any = _OfPart()
    blocking = _OfPart()
    _grading: Any = _OfPart()
    _gave_up: Any = _OfPart()
    _gym_seating: Any = _OfPart()
    _oracle_can_lose: Any = _OfPart()
    _default_parts = ("GuessNumber-v0", "FrozenLake-v0", "Sokoban-v0")

    def __init__(self, parts: Mapping[str, Any] | Sequence[Any] | str | None = None, **dotted: Any) -> None:
        if parts is None:
            parts = () if dotted else self._default_parts
        self.parts: dict[str, Part] = {}
        for name, table in _tables(parts, dotted).items():
            for part in _parts(name, table):
                if part.name in self.parts:
                    raise ConfigError(f'Two parts are named "{part.name}". Rename one.')
                self.parts[part.name] = part
        if not any(part.weight for part in self.parts.values()):
            raise ConfigError("A mix needs a part with a weight above 0. Add one, as in parts.easy.id=Sokoban-v0.")
        self._env: Env | None = None
        self._part: Part | None = None

    @functools.cached_property
    def _overview(self) -> _Overview:
        """This makes every part, so nothing that an episode does may ask for it."""
        tasks: list[Task] = []
        forkable = True
        replayable = True
        shows_images = False
        for part in self.parts.values():
            with closing(part.make()) as env:
                tasks += [PartTask(part.name, part.weight, task) for task in tasks_of(env)]
                forkable = forkable and env.forkable
                replayable = replayable and env.replayable
                shows_images = shows_images or env.shows_images
        return _Overview(Tasks(tasks), forkable, replayable, shows_images)

    @property
    def tasks(self) -> Tasks:  # type: ignore[override]
        return self._run_tasks or read_once(("mix", *self.parts), lambda: self._overview.tasks)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        part, arguments = self._choose(seed, options or {})
        if part is not self._part:
            self.close()
            self._env = part.make()
            self._part = part
        return self._started(part, self._playing.reset(**arguments))

    async def areset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        part, arguments = self._choose(seed, options or {})
        if part is not self._part:
            await self.aclose()
            making = self._thread.submit(part.make)
            try:
                self._env = await asyncio.wrap_future(making)
            except asyncio.CancelledError:
                self._thread.submit(functools.partial(_close_if_made, making))
                raise
            self._part = part
            self._env._thread = self._thread  # a blocking part stays in the thread that made it
        return self._started(part, await self._playing.areset(**arguments))

    def _choose(self, seed: int | None, options: dict[str, Any]) -> tuple[Part, dict[str, Any]]:
        """The part to play, and the arguments of its `reset`."""
        gymnasium.Env.reset(self, seed=seed)
        seed = int(self.np_random.integers(2**32)) if seed is None else seed
        chosen = options.get("task")
        if chosen is not None:
            task_id = chosen.id if isinstance(chosen, Task) else str(chosen)
            name, slash, task = task_id.partition("/")
            if not slash or name not in self.parts:
                raise ConfigError(f'A task of a mix is "PART/TASK", not "{chosen}". {suggest(name, self.parts)}')
            return self.parts[name], {"seed": seed, "options": options | {"task": task}}
        names = by_part(self.tasks.split(options["split"])) if "split" in options else self.parts
        parts = [self.parts[name] for name in names if self.parts[name].weight]
        if not parts:
            raise ConfigError(f'No part with a weight has a task in the split "{options["split"]}". Name a task.')
        bounds = np.cumsum([part.weight for part in parts])
        # Not drawn from np_random: the part has the same seed, and would pick its task by the very same draw.
        index = np.searchsorted(bounds, derive_fraction("Mix", seed) * bounds[-1])
        return parts[index], {"seed": seed, "options": options}

    def _started(self, part: Part, start: Start) -> Start:
        if not hasattr(self._playing, "task"):
            raise ConfigError(f"parts.{part.name}: reset() must call super().reset(seed=seed, options=options).")
        self.task = PartTask(part.name, part.weight, self._playing.task)
        observation, info = start
        return observation, info | {"task": self.task.id, "part": part.name}

    @property
    def _playing(self) -> Env:
        if self._env is None:
            raise not_running()
        return self._env

    @property
    def _gym_user_name(self) -> str | None:
        return innermost(self._playing)._gym_user_name

    @property
    def _gym_seconds_waited(self) -> float:
        return innermost(self._env)._gym_seconds_waited if self._env else 0.0

    def _evaluation_notes(self, tasks: Sequence[Task]) -> dict[str, str]:
        notes: dict[str, str] = {}
        for name, played in by_part(tasks).items():
            with closing(self.parts[name].make()) as env:
                own = [tasks_of(env).by_id(task.id.partition("/")[2]) for task in played]
                notes |= {f"{name}/{key}": note for key, note in innermost(env)._evaluation_notes(own).items()}
        return notes

    def step(self, action: Action) -> Step:
        return self._playing.step(action)

    async def astep(self, action: Action) -> Step:
        return await self._playing.astep(action)

    def fork(self) -> Self:
        return self._copy_with(None if self._env is None else self._env.fork())

    async def afork(self) -> Self:
        return self._copy_with(None if self._env is None else await self._env.afork())

    def _copy_with(self, env: Env | None) -> Self:
        mix = copy.copy(self)
        mix._env = env
        mix._np_random = copy.deepcopy(self._np_random)
        mix._thread = HomeThread() if env is None else env._thread
        return mix

    def close(self) -> None:
        env = self._release()
        if env is not None:
            env.close()

    async def aclose(self) -> None:
        env = self._release()
        if env is not None:
            await env.aclose()

    def _release(self) -> Env | None:
        """Forget the part in play, and hand over its environment to be closed."""
        env = self._env
        self._env = None
        self._part = None
        return env

    def oracle(self) -> Action:
        return self._playing.oracle()

    def random_action(self, rng: np.random.Generator) -> Action:
        return self._playing.random_action(rng)


class MixV1(Mix):
    """Only the default parts differ: they are newer versions of the same games."""

    _default_parts = ("GuessNumber-v1", "FrozenLake-v1", "Sokoban-v0")
