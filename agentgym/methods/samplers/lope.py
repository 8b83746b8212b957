import random
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field, PositiveInt

from agentgym.methods.samplers.helping import all_failed, under_prompt
from agentgym.seams import ConfigError, Episode, Needs, Runner, derive_seed, gather

_LOREM_IPSUM = """
lorem ipsum dolor sit amet consectetur adipiscing elit sed do eiusmod tempor incididunt ut labore et dolore magna aliqua
enim ad minim veniam quis nostrud exercitation ullamco laboris nisi aliquip ex ea commodo consequat duis aute irure in
reprehenderit voluptate velit esse cillum eu fugiat nulla pariatur excepteur sint occaecat cupidatat non proident sunt
culpa qui officia deserunt mollit anim id est laborum
"""


@dataclass(frozen=True)
class LoPE:
    """LoPE plays a task that every episode failed again, with random Lorem Ipsum before the system prompt.

        A = z(R), over the first group and all the retries

    Up to `samples - 1` of the retries that succeed take the places of failures. They are trained under the plain
    prompt, with the log-probs that they had under the perturbed one. The added words are in their note "perturbation".
    The other episodes are only compared with. The preset adds the policy loss `lope_shaping`.

    Source: the repository shrango/LoPE.

    Provenance: the authors' code.

    Checked against: the authors' code, for the advantages.

    Where we differ: the advantage over all the episodes and the shaped loss are off by default in that code, though its
    README makes them part of the method. The preset has both.

    Args:
        samples: The ordinary episodes for each task.
        retries: The perturbed episodes for a task that all the others failed.
        min_words: The fewest words of a perturbation.
        max_words: The most.
    """

    samples: Annotated[int, Field(ge=2)] = 8
    retries: PositiveInt = 24
    min_words: PositiveInt = 100
    max_words: PositiveInt = 300

    def __post_init__(self) -> None:
        if self.min_words > self.max_words:
            raise ConfigError("sampler.min_words is above sampler.max_words. Change one.")

    @property
    def needs(self) -> Needs:
        return Needs(group_size=self.samples + self.retries)

    async def __call__(self, runner: Runner) -> list[Episode]:
        episodes = await gather([runner.run(str(number), subtree=number) for number in range(self.samples)])
        if not all_failed(episodes):
            return episodes
        failures = [index for index, episode in enumerate(episodes) if episode.error is None]
        prompt = episodes[failures[0]].prompt
        assert prompt is not None
        for retry in await gather([self._retry(runner, self.samples + number) for number in range(self.retries)]):
            if retry.success and len(failures) > 1:
                place = failures.pop()
                episodes[place] = replace(episodes[place], set_aside="baseline")
                episodes.append(under_prompt(retry, prompt, keep_logprobs=True))
            else:
                episodes.append(replace(retry, set_aside="baseline"))
        return episodes

    async def _retry(self, runner: Runner, number: int) -> Episode:
        rng = random.Random(derive_seed(runner.seed, "perturbation", number))
        words = " ".join(rng.choices(_LOREM_IPSUM.split(), k=rng.randint(self.min_words, self.max_words)))
        episode = await runner.run(str(number), subtree=number, preface=words)
        return replace(episode, guided=True, notes={**episode.notes, "perturbation": words})
