import math
from dataclasses import dataclass

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from agentgym.methods.rewards.reward_model import RewardModel
from agentgym.methods.rewards.unpaid import unpaid
from agentgym.seams import (
    ConfigError,
    Message,
    ModelOption,
    Node,
    RunContext,
    Tree,
    derive_seed,
    gather,
    quoted_messages,
)


@dataclass(frozen=True)
class PAR:
    """PAR pays the chance that a reward model prefers an episode to the starting model's answers, which is bounded.

        R = the mean over references j of sigmoid(k * (s - s_j))

    s is the reward model's number for the episode, and s_j its number for a reference answer to the same task. A task
    may list those in its field `reference_scores`. Otherwise they are found when it is first played, and are kept in
    the run's memory. A reference is then a single reply, so a task of several turns needs the field. An episode with
    no turn gets 0. Dividing by a group's spread would stretch out what the sigmoid has flattened, so the preset uses
    PPO.

    Source: arXiv 2502.18770.

    Provenance: the authors' code.

    Checked against: vectors from the authors' code.

    Where we differ: they score the references before training. The temperature of 1 at which we sample them is ours,
    and so is `max_tokens`.

    Args:
        model: The reward model.
        reference: The model that writes the reference answers. The preset makes it a frozen copy of the policy.
        references: The most references for each task.
        k: The slope of the sigmoid.
        max_tokens: The most tokens in a reference answer.
        keep_rewards: Whether the environment's rewards still count. Otherwise they move to `scores`.
    """

    model: ModelOption = "reward"
    reference: ModelOption = "reference"
    references: PositiveInt = 10
    k: PositiveFloat = 1.0
    max_tokens: PositiveInt = 512
    keep_rewards: bool = False

    async def __call__(self, tree: Tree, run: RunContext) -> Tree:
        references = np.array(await self._reference_scores(tree, run))
        tree = await RewardModel(self.model, weight=0)(tree, run)
        values = []
        for episode in tree.episodes:
            gaps = self.k * (episode.scores["reward_model"] - references)
            chances = np.exp(-np.logaddexp(0, -gaps))
            values.append(float(chances.mean()) if episode.turns else 0.0)
        return (tree if self.keep_rewards else unpaid(tree)).with_rewards("par", values)

    async def _reference_scores(self, tree: Tree, run: RunContext) -> list[float]:
        given = run.task(tree.task).get("reference_scores")
        if given is not None:
            is_list = isinstance(given, list | tuple) and len(given) > 0
            if not (is_list and all(isinstance(each, int | float) and math.isfinite(each) for each in given)):
                raise ConfigError(f'Task {tree.task} has {given!r:.60} as "reference_scores". Give a list of numbers.')
            return list(given[: self.references])
        if any(len(episode.turns) > 1 for episode in tree.episodes):
            raise ConfigError(
                f"rewards.par compares with single replies, and task {tree.task} took several turns. "
                'Give each task "reference_scores", or set rollout.max_turns=1.'
            )
        prompt = next((episode.prompt for episode in tree.episodes if episode.turns), None)
        if prompt is None:
            return [0.0]  # every episode gets 0 whatever this is
        # An environment may draw another question for the same task.
        question = str(derive_seed(quoted_messages("prompt", prompt.messages)))
        kept = run.memory[tree.task].notes.get("par", {})
        if question not in kept:
            seeds = [derive_seed(run.seed, "par", tree.task, number) for number in range(self.references)]
            kept = {question: await gather([self._score_a_reference(prompt, seed) for seed in seeds])}
            run.memory.note(tree.task, par=kept)
        return list(kept[question])

    async def _score_a_reference(self, prompt: Node, seed: int) -> float:
        reply = await self.reference.chat(
            prompt.messages, prompt.tools, temperature=1.0, max_tokens=self.max_tokens, seed=seed
        )
        answer = Message("assistant", reply.content, reply.tool_calls, reply.reasoning)
        return float(await self.model.scalar([*prompt.messages, answer], prompt.tools))
