from dataclasses import dataclass

from pydantic import PositiveInt

from agentgym.seams import Episode, Needs, Runner, gather


@dataclass(frozen=True)
class AR3PO:
    """AR3PO plays more episodes only of the tasks that have not yet succeeded, and reuses earlier successes.

        episodes = samples * (the first round with a success, or `rounds`)

    The preset adds the reuse. If all of a group fail and the memory has a success of the task, that takes the place of
    one failure. It is only compared with, so the failures get a negative advantage. To train on it as well, set
    `memory.use = "train"`.

    Source: arXiv 2509.25808.

    Provenance: third-party notes.

    Checked against: cases worked out from those notes.

    Where we differ: the preset keeps a task's last 16 successes, and the paper keeps all.

    Args:
        samples: The episodes of each round.
        rounds: The most rounds for a task.
    """

    samples: PositiveInt = 4
    rounds: PositiveInt = 2

    @property
    def needs(self) -> Needs:
        return Needs(group_size=self.samples * self.rounds)

    async def __call__(self, runner: Runner) -> list[Episode]:
        episodes: list[Episode] = []
        for first in range(0, self.samples * self.rounds, self.samples):
            numbers = range(first, first + self.samples)
            episodes += await gather([runner.run(str(number), subtree=number) for number in numbers])
            if any(episode.success for episode in episodes):
                break
        return episodes
