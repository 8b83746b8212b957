import functools
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field, NonNegativeInt

from agentgym.methods.samplers.helping import all_failed, check_oracle, written_solution
from agentgym.seams import Episode, Needs, Runner, gather


@dataclass(frozen=True)
class GHPO:
    """GHPO plays a task that every episode failed again, with more and more of its solution in the prompt.

        hint = the first share of the solution, for each of `shares` in turn, until an episode succeeds

    The last group takes the place of the others, and is trained with its hint. The earlier groups stay in the tree and
    are not trained on, so `success_rate` is still that of the policy without help. A hard task costs up to four groups.

    Source: arXiv 2507.10628.

    Provenance: the authors' code.

    Checked against: cases worked out from the specification of that code.

    Where we differ: the oracle as a solution and the words round the hint are ours. A hint that would be empty, or the
    same as the last, is skipped.

    Args:
        samples: The episodes of each group.
        shares: How much of the solution each further group is shown.
        solution: "oracle" shows a share of the oracle's turns, or of its characters if it takes one turn. Anything else
            names a field of the task, and shows a share of its characters.
        start_step: The first step of the run in which hints are given.
    """

    samples: Annotated[int, Field(ge=2)] = 8
    shares: tuple[Annotated[float, Field(gt=0, le=1)], ...] = (0.25, 0.5, 0.75)
    solution: str = "oracle"
    start_step: NonNegativeInt = 0

    @property
    def needs(self) -> Needs:
        check = functools.partial(check_oracle, remedy="Name a field of the tasks as sampler.solution.")
        return Needs(group_size=self.samples, check_env=check if self.solution == "oracle" else None)

    async def __call__(self, runner: Runner) -> list[Episode]:
        group = await self._play(runner, 0, "")
        if runner.step < self.start_step or not all_failed(group):
            return group
        earlier: list[Episode] = []
        for hint in await self._hints(runner):
            earlier += [replace(episode, set_aside="unused") for episode in group]
            guidance = f"Here is the beginning of a solution:\n{hint}"
            group = [replace(episode, guided=True) for episode in await self._play(runner, len(earlier), guidance)]
            if not all_failed(group):
                break
        return earlier + group

    async def _play(self, runner: Runner, first: int, guidance: str) -> list[Episode]:
        numbers = range(first, first + self.samples)
        return await gather([runner.run(str(number), subtree=number, guidance=guidance) for number in numbers])

    async def _hints(self, runner: Runner) -> list[str]:
        if self.solution == "oracle":
            played = await runner.run_oracle()
            pieces = [turn.action.text for turn in played.turns] if played.success else [""]
        else:
            pieces = [written_solution(runner, self.solution)]
        if len(pieces) > 1:
            hints = ["\n".join(pieces[: int(share * len(pieces))]) for share in self.shares]
        else:
            hints = [pieces[0][: int(share * len(pieces[0]))] for share in self.shares]
        return [hint for hint in dict.fromkeys(hints) if hint]
