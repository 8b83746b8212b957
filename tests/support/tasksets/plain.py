"""An endless taskset of verifiers with one turn, whose reward fails or hangs when the reply tells it to."""

import asyncio
import itertools

import verifiers.v1 as vf

__all__ = ["PlainTaskset"]


async def runs_code(trace, runtime):
    return float((await runtime.run(["sh", "-c", trace.last_reply], {})).exit_code)


class PlainData(vf.TaskData):
    answer: str = "yes"


class PlainTask(vf.Task[PlainData]):
    @vf.reward
    async def length(self, trace: vf.Trace) -> float:
        if trace.last_reply == "fail":
            raise OSError("the grader is down")
        if trace.last_reply == "hang":
            await asyncio.sleep(30)
        return len(trace.last_reply)


class PlainTaskset(vf.Taskset[PlainTask]):
    INFINITE = True

    def load(self):
        return (PlainTask(PlainData(prompt=f"Question {number}"), self.config.task) for number in itertools.count())
