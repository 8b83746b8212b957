"""A taskset of two kinds of task, of which only the second would run the model's reply."""

import verifiers.v1 as vf

__all__ = ["Mixed"]


class Question(vf.Task[vf.TaskData]):
    @vf.reward
    async def length(self, trace):
        return len(trace.last_reply)


class Command(Question):
    @vf.reward
    async def status(self, trace, runtime):
        return (await runtime.run(["sh", "-c", trace.last_reply], {})).exit_code


class Mixed(vf.Taskset[Question, vf.TasksetConfig]):
    def load(self):
        yield Question(vf.TaskData(prompt="Say something."), self.config.task)
        yield Command(vf.TaskData(prompt="Give a command."), self.config.task)
