"""Episodes from files and run folders, in place of playing."""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from agentgym.base.errors import ConfigError, warn_once
from agentgym.base.paths import find_data
from agentgym.base.seeds import derive_seed
from agentgym.chat.chat import Chat
from agentgym.core.digests import digest_text
from agentgym.core.messages import Schema
from agentgym.core.task_files.sources import folder_of, source_of
from agentgym.core.tasks import Task
from agentgym.core.tree import Tree
from agentgym.core.tree_files import phase_of, read_trees, tree_files, tree_line
from agentgym.gym.env import Env
from agentgym.methods.tasks.order import in_epochs
from agentgym.rollout.env_info import EnvInfo
from agentgym.trainers.recipes.recipe import EpisodesSettings
from agentgym.trainers.sources.chat_files import chat_trees
from agentgym.trainers.sources.source import TreeSource
from agentgym.trainers.sources.tokenising import tokenised

_log = logging.getLogger("agentgym")


@dataclass(frozen=True)
class StoredEpisodes:
    """They are read once, before the model loads, and stay in memory."""

    name: str
    train: list[Tree]
    heldout: list[Tree]
    digest: str


def read_stored(settings: EpisodesSettings, env: EnvInfo | None) -> StoredEpisodes:
    """Episodes on the held-out tasks of the recipe's environment are never trained on."""
    name = ", ".join(settings.sources)
    trees = [usable for source in settings.sources for tree in _read(source) if (usable := _usable(tree)).episodes]
    if env:
        kept_out = {task.id for task in env.tasks.split("heldout")}
        allowed = [tree for tree in trees if tree.env.partition("/")[0] != env.name or tree.task not in kept_out]
        if allowed and len(allowed) < len(trees):
            _log.warning("%s: %d trees are of held-out tasks, and are left out.", name, len(trees) - len(allowed))
        if trees and not allowed:
            raise ConfigError(f"{name} holds only held-out tasks of {env.name}, which are never trained on.")
        trees = allowed
    if not trees:
        has_run = any(Path(source).expanduser().is_dir() for source in settings.sources)
        why = "Of a training run, only its played steps are read." if has_run else "Name a file that has some."
        raise ConfigError(f"{name} holds no episode to train on. {why}")
    tasks = sorted({(tree.env, tree.task) for tree in trees}, key=lambda task: derive_seed("episodes", *task))
    held = set(tasks[: max(round(settings.heldout * len(tasks)), 1)]) if settings.heldout else set()
    train = [tree for tree in trees if (tree.env, tree.task) not in held]
    if not train:
        raise ConfigError(f"episodes.heldout leaves none of the {len(tasks)} tasks of {name} to train on. Lower it.")
    heldout = [tree for tree in trees if (tree.env, tree.task) in held]
    return StoredEpisodes(name, train, heldout, digest_text(*(digest_text(tree_line(tree)) for tree in trees)))


def read_successes(source: str, env: EnvInfo) -> list[Tree]:
    """What an earlier run solved without help, on the training tasks of this very environment."""
    if not Path(source).expanduser().exists():
        raise ConfigError(f"memory.data: there is no file or folder {source}. Name a run folder or a file of trees.")
    training = {task.id for task in env.tasks.split("train")}
    found = []
    for tree in _read(source):
        successes = [each for each in tree.scored if each.success and each.turns and not (each.guided or each.replayed)]
        if successes and tree.task in training and tree.env == env.name_for(tree.task):
            found.append(replace(tree, episodes=tuple(replace(each, set_aside=None) for each in successes)))
    if not found:
        raise ConfigError(
            f"memory.data: {source} holds no success of {env.name} on a training task. "
            "Name a run of the same environment, version and tasks."
        )
    return found


def _read(source: str) -> list[Tree]:
    path = Path(source).expanduser()
    if path.is_dir():
        files = tree_files(path)
        is_training = any(phase_of(file) in ("train", "warm") for file in files)
        return [tree for file in files if phase_of(file) == "train" or not is_training for tree in read_trees(file)]
    if phase_of(path):
        return list(read_trees(path))
    if not (source.startswith("hf:") or find_data(path)):
        raise ConfigError(f"episodes: there is no file or folder {source}. Name a chat file or a run folder.")
    records = source_of(source).read(["prompt", "messages", "conversations", "completion", "chosen", "rejected"])
    are_trees = records and isinstance(records[0].value, Mapping) and {"nodes", "episodes"} <= records[0].value.keys()
    return list(read_trees(find_data(path) or path)) if are_trees else chat_trees(records, folder_of(source_of(source)))


def _usable(tree: Tree) -> Tree:
    """The policy learns from a stored episode whichever model played it."""
    played = (each for each in tree.scored if each.turns and not each.replayed)
    return replace(tree, episodes=tuple(replace(each, player=None) for each in played))


def offered_tools(tree: Tree, make_env: Callable[[], Env], env: EnvInfo) -> Sequence[Schema]:
    """The tools that the environment offers for a tree's task."""
    with contextlib.closing(make_env()) as made:
        if any(task.id == tree.task for task in env.tasks):
            made.reset(seed=tree.seed, options={"task": tree.task})
        return made.tools


@dataclass
class StoredTrees(TreeSource):
    """Stored trees in the policy's tokens. Each is drawn once in an epoch, and every epoch has a new order."""

    episodes: StoredEpisodes
    chat: Chat
    context_limit: int
    count: int
    """The trees in a step."""
    seed: int
    steps_before: int
    """Those of earlier stages."""
    whole_only: bool
    """Whether an episode that is too long is left out. Otherwise it loses its last turns."""
    tools_of_env: Callable[[Tree], Sequence[Schema]]
    """For an older tree, which does not store them."""

    def __post_init__(self) -> None:
        self._numbers = [Task(number) for number in range(len(self.episodes.train))]

    def trees(self, step: int) -> list[Tree]:
        first = (step - self.steps_before - 1) * self.count
        drawn = in_epochs(self._numbers, range(first, first + self.count), self.seed)
        return [replace(self.in_tokens(self.episodes.train[int(number.id)]), step=step) for number in drawn]

    def in_tokens(self, tree: Tree) -> Tree:
        prompt = tree.episodes[0].prompt
        assert prompt is not None
        written = tokenised(tree, self.chat, prompt.tools or self.tools_of_env(tree), self.context_limit)
        pairs = zip(tree.episodes, written.episodes, strict=True)
        whole = tuple(new for old, new in pairs if len(new.turns) == len(old.turns))
        if len(whole) < len(tree.episodes):
            fate = "are left out" if self.whole_only else "lose their last turns"
            warn_once(
                f"Episodes of {self.episodes.name} that are longer than {self.context_limit} tokens {fate}. "
                "Raise rollout.max_context_tokens to keep them whole."
            )
        return replace(written, episodes=whole) if self.whole_only else written
