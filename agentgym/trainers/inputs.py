"""What a stage reads, and all that can be checked about it before a model loads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from agentgym.agents.roles.role import Role
from agentgym.base.errors import ConfigError
from agentgym.core.digests import Digests, digest_fields, make_digests
from agentgym.core.images.files import images_of
from agentgym.core.messages import Schema
from agentgym.core.parts import heldout_sample
from agentgym.core.tree import Tree
from agentgym.gym.factory import EnvFactory
from agentgym.gym.registry import env_factory
from agentgym.rollout.contexts import check_context
from agentgym.rollout.env_info import EnvInfo, inspect_env
from agentgym.rollout.scaffolds import check_scaffold
from agentgym.trainers.recipes.methods import check_plugins
from agentgym.trainers.recipes.recipe import Recipe
from agentgym.trainers.recipes.stages import Stage, Stages
from agentgym.trainers.sources.stored import StoredEpisodes, offered_tools, read_stored, read_successes


@dataclass(frozen=True)
class Inputs:
    make_env: EnvFactory | None
    env: EnvInfo | None
    stored: StoredEpisodes | None
    eval_tasks: list[str]
    remembered: Sequence[Tree] = ()
    """The episodes of `memory.data`, if this is the first stage that plays."""

    @property
    def shows_images(self) -> bool:
        stored = self.stored.train if self.stored else ()
        return bool(self.env and self.env.shows_images) or any(map(images_of, stored))

    def describe(self, recipe: Recipe) -> str:
        """What is trained on, in words."""
        if stored := self.stored:
            passes = recipe.steps * recipe.tasks_per_step / len(stored.train)
            episodes = [episode for tree in stored.train for episode in tree.episodes]
            failures = sum(not episode.success for episode in episodes)
            failed = f", of which {failures} failed or were rejected" if failures else ""
            groups = f"{passes:.3g} passes over {len(stored.train)} groups"
            return f"{stored.name} ({len(episodes)} episodes{failed}; {groups})"
        assert self.env is not None
        tasks = self.env.tasks
        return f"{self.env.name} ({len(tasks.split('train'))} tasks, {len(tasks.split('heldout'))} held out)"

    def tools_of_env(self, tree: Tree) -> Sequence[Schema]:
        """The tools that the environment offers, if the tree is of it and calls any."""
        calls = any(turn.action.messages[0].tool_calls for episode in tree.episodes for turn in episode.turns)
        if calls and self.make_env and self.env and tree.env.partition("/")[0] == self.env.name:
            return offered_tools(tree, self.make_env, self.env)
        return ()


def read_inputs(stages: Stages) -> tuple[list[Inputs], dict[str, Digests]]:
    """Those of each counted stage, and their digests by name. Stages that have the same environment share it."""
    factories: dict[str, EnvFactory] = {}
    digests: dict[str, Digests] = {}
    every: list[Inputs] = []
    for stage in stages.counted:
        choice = stage.recipe.env
        is_new = choice.id is not None and repr(choice) not in factories
        if choice.id and is_new:
            factories[repr(choice)] = env_factory(choice.id, choice.model_extra)
        inputs = _read(stage, factories.get(repr(choice)))
        is_first_to_play = stage is next((each for each in stages.counted if each.recipe.plays), None)
        if stages.recipe.memory.data and inputs.env and is_first_to_play:
            inputs = replace(inputs, remembered=read_successes(stages.recipe.memory.data, inputs.env))
        suffix = f' in the stage "{stage.label}"' if every else ""
        if is_new and inputs.make_env and inputs.env:
            digests[inputs.env.name + suffix] = inputs.make_env.fixed.digests(digest_fields(inputs.env.tasks))
        if inputs.stored:
            digests[f"episodes{suffix}"] = make_digests({}, {"episodes": inputs.stored.digest}, {})
        every.append(inputs)
    return every, digests


def _read(stage: Stage, make_env: EnvFactory | None) -> Inputs:
    recipe = stage.recipe
    methods = stage.methods
    env = inspect_env(make_env, methods.sampler.needs if recipe.plays else None) if make_env else None
    stored = None
    check_context(recipe.rollout)
    check_scaffold(recipe.rollout)
    if env and recipe.plays:
        if not env.tasks.split("train"):
            raise ConfigError(f"Every task of {env.name} is held out. Set env.heldout to a share, such as 0.1.")
        if check_tasks := methods.task_sampler.needs.check_tasks:
            check_tasks(env.tasks.split("train"))
    else:
        stored = read_stored(recipe.episodes, env)
        _check_stored(stage, stored)
    eval_tasks = heldout_sample(env.tasks, recipe.eval.tasks) if env else []
    if recipe.eval.watches and not (eval_tasks or (stored and stored.heldout)):
        raise ConfigError(
            "eval.keep_best, eval.patience and eval.target follow an evaluation, and nothing is held out for one. "
            "Give the environment held-out tasks and keep eval.tasks above 0, or set episodes.heldout."
        )
    return Inputs(make_env, env, stored, eval_tasks)


def _check_stored(stage: Stage, stored: StoredEpisodes) -> None:
    methods = stage.methods
    objective = methods.objective
    compares = methods.plugins["advantage"]["advantage"].needs.groups or any(n.pairs for n in objective.all_needs)
    differ = any(len({(each.reward, each.success) for each in tree.episodes}) > 1 for tree in stored.train)
    if compares and not differ and not (methods.score.rewards and any(tree.episodes[1:] for tree in stored.train)):
        raise ConfigError(
            f"This method compares the episodes of a task, and no task in {stored.name} has a better and a worse one. "
            'Give rows with "chosen" and "rejected", or to imitate these conversations use the preset "sft".'
        )
    check_plugins(stage.recipe, methods, group_size=max(len(tree.episodes) for tree in stored.train))


def check_tokenizers(stages: Stages) -> None:
    """Refuse a model that is to read the policy's tokens and has others. Only the tokenizers are loaded for this."""
    readers: dict[Role, str] = {}
    for stage in stages.counted:
        objective = stage.methods.objective
        readers |= {role: "learns from" for role, losses in objective.second.items() if not losses.player}
        if objective.teacher and objective.teacher.model:
            readers[objective.teacher.model._find_role()] = "scores"
    for role, verb in readers.items():
        if difference := role.differs_in_tokens(stages.recipe.model.name):
            raise ConfigError(
                f'The model "{role.name}" {verb} the policy\'s tokens, so it needs the same tokenizer, and '
                f"{difference}. Choose a model of the same family, or have it play and train on its episodes."
            )
