"""Runs many ScienceWorld episodes side by side in one JVM, and rebuilds any of them by replay."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from agentgym.base.errors import InfrastructureError
from agentgym.envs.adapters.scienceworld_jvm import JVM, running_jvm


class Setup(NamedTuple):
    """What the simulator loads."""

    task_type: str
    variation: int
    simplifications: str


class Reply(NamedTuple):
    """What came of a command."""

    text: str
    score: int
    """From 0 to 100, or -100 once the task has failed."""
    completed: bool


class _Static(NamedTuple):
    """A field of one of Scala's singleton objects."""

    owner: Any
    field: Any


def _static(jvm: JVM, singleton: str, declared_by: str, name: str) -> _Static:
    find_class = jvm.gateway.jvm.java.lang.Class.forName
    field = find_class(declared_by).getDeclaredField(name)
    field.setAccessible(True)
    return _Static(find_class(singleton).getField("MODULE$").get(None), field)


@functools.lru_cache(maxsize=1)
def _statics(jvm: JVM) -> list[_Static]:
    """All that an episode changes outside its own objects: the random generator, its simplifications and an id."""
    simplifier = "main.scala.scienceworld.runtime.SimplifierProcessor$"
    return [
        _static(jvm, "scala.util.Random$", "scala.util.Random", "self"),
        _static(jvm, simplifier, simplifier, "simplifications"),
        _static(jvm, "util.UniqueIdentifier$", "util.UniqueIdentifier$", "count"),
    ]


@functools.lru_cache(maxsize=1)
def _spare_simulators(jvm: JVM) -> list[Any]:
    """Those whose episodes are over. Making a new one takes as long as loading a task."""
    return []


class _World:
    """One simulator in the JVM, with its own values of the fields that all simulators would otherwise share."""

    def __init__(self, jvm: JVM) -> None:
        self.jvm = jvm
        java = jvm.gateway.jvm
        self._random = java.java.util.Random(0)
        self._simplifications = java.scala.collection.mutable.ArrayBuffer()
        self._last_id = 0
        spares = _spare_simulators(jvm)
        with self._statics_installed(self._random):
            self._simulator = spares.pop() if spares else java.scienceworld.runtime.pythonapi.PythonInterface()
        weakref.finalize(self, spares.append, self._simulator)
        weakref.finalize(self, jvm.unused.extend, [self._random, self._simplifications])

    @contextlib.contextmanager
    def _statics_installed(self, generator: Any) -> Iterator[None]:
        random, simplifications, last_id = _statics(self.jvm)
        random.field.set(random.owner, generator)
        simplifications.field.set(simplifications.owner, self._simplifications)
        last_id.field.set(last_id.owner, self._last_id)
        yield
        self._last_id = last_id.field.get(last_id.owner)

    def call(self, method: str, *arguments: object) -> Any:
        with self._statics_installed(self._random):
            return getattr(self._simulator, method)(*arguments)

    def strings(self, method: str) -> list[str]:
        """Listing things draws random numbers, and must not use up the episode's."""
        spare = self.jvm.gateway.jvm.java.util.Random(0)
        self.jvm.unused.append(spare)
        with self._statics_installed(spare):
            return self.jvm.strings(getattr(self._simulator, method)())

    def load(self, setup: Setup, *, with_gold_path: bool = False) -> None:
        if problem := self.call("load", *setup, with_gold_path):
            raise InfrastructureError(f"ScienceWorld could not load {setup.task_type}/{setup.variation}: {problem}")

    def step(self, command: str) -> Reply:
        text = self.call("step", command)
        return Reply(text, round(100 * self._simulator.getScore()), self._simulator.getCompleted())


@functools.cache
def variations() -> dict[str, dict[str, list[int]]]:
    """The numbers of each task type's variations, by the benchmark's split."""
    methods = {"train": "getVariationsTrain", "dev": "getVariationsDev", "test": "getVariationsTest"}
    found = {}
    with running_jvm() as jvm:
        world = _World(jvm)
        for task_type in world.strings("getTaskNames"):
            world.call("taskStr_$eq", task_type)  # the splits need only the name, and loading 30 tasks takes seconds
            found[task_type] = {split: list(map(int, world.strings(method))) for split, method in methods.items()}
    return found


@functools.lru_cache(maxsize=1024)
def gold_path(setup: Setup) -> tuple[str, ...]:
    """The commands of the benchmark's own solution."""
    with running_jvm() as jvm:
        world = _World(jvm)
        world.load(setup, with_gold_path=True)
        return tuple(world.strings("getGoldActionSequence"))


class Simulation:
    """An episode, known by its commands so far. A copy replays them, and so does one whose JVM has ended."""

    def __init__(self, setup: Setup, history: tuple[tuple[str, Reply], ...] = ()) -> None:
        self.setup = setup
        self._history = history
        self._world: _World | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Simulation, (self.setup, self._history)

    def step(self, command: str) -> Reply:
        with self._in_world() as world:
            reply = world.step(command)
            self._history += ((command, reply),)
        return reply

    def task_description(self) -> str:
        with self._in_world() as world:
            return str(world.call("getTaskDescription"))

    def command_forms(self) -> list[str]:
        with self._in_world() as world:
            return world.strings("getPossibleActions")

    def valid_commands(self) -> list[str]:
        with self._in_world() as world:
            return world.strings("getValidActionObjectCombinations")

    @contextlib.contextmanager
    def _in_world(self) -> Iterator[_World]:
        with running_jvm() as jvm:
            world = self._world
            self._world = None  # stays so after a failure, which may leave a command half done
            if world is None or world.jvm is not jvm:
                world = self._replay(jvm)
            yield world
            self._world = world

    def _replay(self, jvm: JVM) -> _World:
        world = _World(jvm)
        world.load(self.setup)
        for command, reply in self._history:
            if world.step(command) != reply:
                raise InfrastructureError(
                    f'ScienceWorld answered "{command}" differently in a replay of {self.setup.task_type}/'
                    f'{self.setup.variation}. Use OpenJDK, or sampler="chain", which does not fork.'
                )
        return world
