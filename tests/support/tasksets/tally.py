"""A taskset of verifiers with a stateful tool server, which its rewards read."""

import verifiers.v1 as vf

__all__ = ["TallyTaskset"]


class TallyState(vf.State):
    total: int = 0


class Counter(vf.Toolset[vf.SharedToolsetConfig, TallyState]):
    @vf.tool
    def add(self, amount: int) -> int:
        """Add to the total, and show it."""
        self.state.total += amount
        return self.state.total


class TallyData(vf.TaskData):
    goal: int


class TallyTask(vf.Task[TallyData, TallyState]):
    @vf.reward(weight=2)
    async def near(self, trace: vf.Trace) -> float:
        return trace.state.total / self.data.goal

    @vf.metric
    async def seen(self, trace: vf.Trace) -> dict[str, float]:
        return {"characters": sum(len(message.content) for message in trace.tool_messages)}


class TallyConfig(vf.TasksetConfig):
    tools: vf.SharedToolsetConfig = vf.SharedToolsetConfig()


class TallyTaskset(vf.Taskset[TallyTask, TallyConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Counter(config.tools)]

    def load(self):
        for goal in (6, 8):
            yield TallyTask(TallyData(id=f"to-{goal}", prompt=f"Reach {goal}.", system_prompt="Add.", goal=goal))


if __name__ == "__main__":
    Counter.run()
