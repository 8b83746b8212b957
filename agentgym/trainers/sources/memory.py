"""What a run remembers of each task from step to step, and the replay of remembered episodes."""

import contextlib
import json
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

from agentgym.base.errors import ConfigError
from agentgym.base.seeds import derive_seed
from agentgym.core.images.files import images_folder, store_images
from agentgym.core.tree import Episode, Node, Tree
from agentgym.core.tree_records import read_record, tree_record
from agentgym.rollout.env_info import EnvInfo
from agentgym.seams import TaskMemory
from agentgym.trainers.recipes.recipe import MemorySettings

Contents: TypeAlias = dict[str, TaskMemory]
"""By task, with the one that changed last at the end."""


def plain_copy(owner: str, value: Any) -> Any:
    """A value as it would come back from a checkpoint, which must be as it is."""
    with contextlib.suppress(TypeError, ValueError):
        copy = json.loads(json.dumps(value, allow_nan=False))
        if copy == value:
            return copy
    raise ConfigError(
        f"{owner} would not come back from a checkpoint as it is: {value!r:.80}. "
        "Keep it to lists, dicts with text keys, text and finite numbers."
    )


class RunMemory:
    """Implements `agentgym.seams.Memory`. An entry is never changed in place, so a copy of `contents` is a snapshot."""

    def __init__(self, settings: MemorySettings) -> None:
        self._settings = settings
        self.contents: Contents = {}

    def __getitem__(self, task: str) -> TaskMemory:
        entry = self.contents.get(task, TaskMemory())
        return replace(entry, notes=json.loads(json.dumps(entry.notes)))

    def tasks(self) -> list[str]:
        return list(self.contents)

    def note(self, task: str, /, **notes: Any) -> None:
        entry = self[task]
        self._put(task, replace(entry, notes={**entry.notes, **plain_copy(f"A note on task {task}", notes)}))

    def replay(
        self,
        task: str,
        count: int,
        seed: int,
        *,
        use: Literal["train", "baseline"] = "train",
        logprobs: Literal["recomputed", "stored"] = "recomputed",
    ) -> list[Episode]:
        if not self._settings.episodes:
            raise ConfigError("A plug-in replays episodes, and the memory keeps none. Set memory.episodes.")
        kept = self[task].episodes
        drawn = random.Random(derive_seed(seed, task)).sample(kept, min(count, len(kept)))
        return [replace(each if logprobs == "stored" else _without_logprobs(each), replayed=use) for each in drawn]

    def defer(self, tree: Tree, /) -> None:
        if tree.episodes:
            entry = self[tree.task]
            episodes = tuple(replace(episode, drafts=(), replayed="train") for episode in tree.episodes)
            self._put(tree.task, replace(entry, waiting=(*entry.waiting, replace(tree, episodes=episodes))))

    def waiting(self) -> int:
        return sum(len(tree.episodes) for entry in self.contents.values() for tree in entry.waiting)

    def take_waiting(self, count: int, /) -> list[Tree]:
        queue = [tree for entry in self.contents.values() for tree in entry.waiting]
        taken = []
        for tree in sorted(queue, key=lambda tree: (tree.step, tree.task)):
            if count < 1:
                break
            entry = self.contents[tree.task]
            rest = [replace(tree, episodes=tree.episodes[count:])] if len(tree.episodes) > count else []
            others = [other for other in entry.waiting if other is not tree]
            self.contents[tree.task] = replace(entry, waiting=(*rest, *others))
            taken.append(replace(tree, episodes=tree.episodes[:count]))
            count -= len(tree.episodes)
        return taken

    def remember(self, trees: Sequence[Tree]) -> None:
        """Add a step's trees, as they were played."""
        for tree in trees:
            entry = self[tree.task]
            unaided = [episode for episode in tree.scored if not episode.guided]
            self._put(
                tree.task,
                TaskMemory(
                    plays=entry.plays + len(unaided),
                    successes=entry.successes + sum(episode.success for episode in unaided),
                    episodes=self._kept(entry.episodes, tree),
                    notes=entry.notes,
                    waiting=entry.waiting,
                ),
            )

    def start_with(self, trees: Sequence[Tree]) -> None:
        """Keep the episodes of an earlier run. They are no part of the counts, which are about this one."""
        for tree in trees:
            entry = self[tree.task]
            self._put(tree.task, replace(entry, episodes=self._kept(entry.episodes, tree)))

    def _kept(self, earlier: tuple[Episode, ...], tree: Tree) -> tuple[Episode, ...]:
        """A task's kept episodes once it has been played again."""
        settings = self._settings
        if not settings.episodes:
            return ()
        new = [replace(episode, drafts=()) for episode in tree.scored if episode.turns and not episode.set_aside]
        new.sort(key=lambda episode: episode.game or 0)  # otherwise the last seat would crowd out the others
        if settings.keep == "mixed":
            latest = tuple(new[-settings.episodes :])
            return latest if len({episode.reward for episode in latest}) > 1 else earlier
        wanted = [episode for episode in new if episode.success or settings.keep == "all"]
        return (*earlier, *wanted)[-settings.episodes :]

    def with_replays(self, tree: Tree) -> Tree:
        """The group with the remembered episodes that the recipe adds to it."""
        settings = self._settings
        seats = {episode.seat for episode in tree.scored}
        if settings.replay_when == "all_failed":
            seats -= {episode.seat for episode in tree.scored if episode.success}
        if not (settings.replay and seats):
            return tree
        drawn = self.replay(tree.task, settings.replay, tree.seed, use=settings.use, logprobs=settings.logprobs)
        drawn = [episode for episode in drawn if episode.seat in seats]
        own = _making_room(tree.episodes, drawn) if settings.replace else tree.episodes
        return replace(tree, episodes=(*own, *_numbered(drawn, after=own)))

    def replayed_groups(self, played: Sequence[Tree], seed: int, env: EnvInfo) -> list[Tree]:
        """The whole groups that the recipe adds to a step, of the environment's tasks that it has not just played.

        A task that a plug-in made is left out, since its fields and its environment are known only in its own step.
        """
        settings = self._settings
        if not (settings.replay_groups and played):
            return []
        fresh = {tree.task for tree in played}
        kept = [task for task, entry in self.contents.items() if entry.episodes]
        tasks = [task for task in kept if env.tasks.has(task) and task not in fresh]
        step = played[0].step
        groups = []
        for task in random.Random(derive_seed(seed, step)).sample(tasks, min(settings.replay_groups, len(tasks))):
            episodes = self.replay(task, settings.episodes, seed, logprobs=settings.logprobs)
            groups.append(Tree(env.name_for(task), task, _numbered(episodes, after=()), step))
        return groups

    def _put(self, task: str, entry: TaskMemory) -> None:
        self.contents.pop(task, None)
        self.contents[task] = entry
        if len(self.contents) > self._settings.tasks:
            del self.contents[next(iter(self.contents))]


def _making_room(group: Sequence[Episode], joining: Sequence[Episode]) -> tuple[Episode, ...]:
    """The group with a failure set aside for each episode that joins it. The first failure of each seat stays."""
    episodes = list(group)
    for newcomer in joining:
        failures = [
            index
            for index, each in enumerate(episodes)
            if each.seat == newcomer.seat and not (each.success or each.error or each.set_aside)
        ]
        if len(failures) > 1:
            episodes[failures[-1]] = replace(episodes[failures[-1]], set_aside="unused")
    return tuple(episodes)


def _numbered(episodes: Sequence[Episode], after: Sequence[Episode]) -> tuple[Episode, ...]:
    """Each replayed episode is a subtree of its own, and a game of its own if it has a seat."""
    first_subtree = max((episode.subtree + 1 for episode in after), default=0)
    first_game = max((episode.game + 1 for episode in after if episode.game is not None), default=0)
    return tuple(
        replace(episode, subtree=first_subtree + number, game=first_game + number if episode.seat else None)
        for number, episode in enumerate(episodes)
    )


def _without_logprobs(episode: Episode) -> Episode:
    made: dict[Node | None, Any] = {None: None}
    for last in episode.nodes():
        for node in last.path():
            if node not in made:
                made[node] = replace(node, parent=made[node.parent], logprobs=(), source=None, reused=0, version=None)
    turns = [replace(turn, action=made[turn.action], observation=made[turn.observation]) for turn in episode.turns]
    return replace(episode, prompt=made[episode.prompt], turns=tuple(turns))


def write_memory(contents: Contents, file: Path) -> None:
    with file.open("w", encoding="utf-8") as lines:
        for task, entry in contents.items():
            kept = Tree("", task, entry.episodes)
            store_images([kept, *entry.waiting], images_folder(file))
            tree = tree_record(kept)
            record = {"plays": entry.plays, "successes": entry.successes, "notes": entry.notes, "tree": tree}
            if entry.waiting:
                record["waiting"] = [tree_record(each) for each in entry.waiting]
            lines.write(json.dumps(record) + "\n")


def read_memory(file: Path) -> Contents:
    contents = {}
    with file.open(encoding="utf-8") as lines:
        for record in map(json.loads, lines):
            tree = read_record(record["tree"], images_folder(file))
            waiting = tuple(read_record(each, images_folder(file)) for each in record.get("waiting", ()))
            entry = TaskMemory(record["plays"], record["successes"], tree.episodes, record["notes"], waiting)
            contents[tree.task] = entry
    return contents
