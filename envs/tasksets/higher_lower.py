"""A multi-turn environment that is written for the `verifiers` library, and knows nothing of agentgym.

agentgym eval Verifiers-v0 taskset=envs/tasksets/higher_lower.py --agent MODEL
"""

import re

import verifiers.v1 as vf

__all__ = ["HigherLowerEnv", "HigherLowerTaskset"]


def guess_in(reply: str) -> int | None:
    found = re.search(r"\d{1,9}", reply)
    return int(found[0]) if found else None


class HigherLowerData(vf.TaskData):
    secret: int


class HigherLowerTask(vf.Task[HigherLowerData]):
    @vf.reward
    async def found(self, trace: vf.Trace) -> float:
        return float(guess_in(trace.last_reply) == self.data.secret)

    @vf.reward(weight=0.2)
    async def brief(self, trace: vf.Trace) -> float:
        return 1 / max(len(trace.last_reply), 1)

    @vf.metric
    async def guesses(self, trace: vf.Trace) -> float:
        return trace.num_turns


class HigherLowerConfig(vf.TasksetConfig):
    highest: int = 7


class HigherLowerTaskset(vf.Taskset[HigherLowerTask, HigherLowerConfig]):
    def load(self) -> list[HigherLowerTask]:
        prompt = f"Guess my number from 1 to {self.config.highest}."
        rows = [HigherLowerData(prompt=prompt, secret=secret) for secret in range(1, self.config.highest + 1)]
        return [HigherLowerTask(row, self.config.task) for row in rows]


class HigherLowerEnvConfig(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig(harness={"id": "null"}, max_turns=3)


class HigherLowerEnv(vf.Env[HigherLowerEnvConfig]):
    async def run(self, task: HigherLowerTask, agents: vf.Agents) -> None:
        async with agents.player.interaction(task) as interaction:
            segment = await interaction.turn()
            while not segment.terminated and (guess := guess_in(segment.last_reply)) != task.data.secret:
                if guess is None:
                    segment = await interaction.turn("Write a number.")
                else:
                    segment = await interaction.turn("Higher." if guess < task.data.secret else "Lower.")
