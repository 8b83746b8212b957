"""`Documents-v0`."""

import json
import shlex
from typing import Any

from agentgym.base.errors import ConfigError, InfrastructureError, require_extra
from agentgym.base.validation import validate, whole_number
from agentgym.core.messages import Action
from agentgym.core.tasks import Data, Task
from agentgym.envs.documents.questions import load_questions, made_up_questions
from agentgym.envs.documents.scoring import SCORES
from agentgym.envs.editor import EditorEnv
from agentgym.envs.options import warn_of_unused
from agentgym.envs.search.world import MAX_HOPS
from agentgym.gym.tools import tool

MAX_ANSWER_BYTES = 16_000
_WRITE_FILES = """
import json, os, sys
os.mkdir("documents")
for name, text in json.load(sys.stdin).items():
    with open("documents/" + name, "w", encoding="utf-8") as file:
        file.write(text + "\\n")
"""
# It follows no link, and does not wait for a pipe.
_READ_ANSWER = f"""
import os
file = os.open("answer.txt", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
os.write(1, os.read(file, {MAX_ANSWER_BYTES + 1}))
"""
_HOW_TO_ANSWER = {
    "open": "",
    "choice": "\n\nAnswer with the letter of the right option.",
    "choices": "\n\nAnswer with the letters of all the right options.",
}


class Documents(EditorEnv):
    """Answer a question from the files in `documents/`, and write the answer to `answer.txt`.

    The design and the rewards follow LLM-in-Sandbox (arXiv 2601.16206).

    Args:
        data: HotpotQA, MuSiQue, or rows with `question`, `context` and `answer`. Without it, a made-up world.
        context_field: The column that holds the context, if it is not `context`.
        difficulty: Pages on the way to an answer in the made-up world, from 1 to 5. By default 2.
    """

    system_prompt = (
        "The files in documents/ hold what you need to answer the question. "
        "Write the answer, and nothing else, to answer.txt. Then submit."
    )

    def __init__(
        self,
        data: Data | None = None,
        *,
        heldout: float | Data | None = None,
        prompt_field: str | None = None,
        context_field: str | None = None,
        difficulty: int | None = None,
        max_turns: int = 100,
        **options: Any,
    ) -> None:
        require_extra("rouge", "Documents-v0", "nltk")
        options.setdefault("reward_floors", {"list answers": "ROUGE-L gives partial credit to a short list"})
        super().__init__(max_turns=max_turns, **options)
        if data is None:
            warn_of_unused("data", heldout=heldout, prompt_field=prompt_field, context_field=context_field)
            hops = validate("difficulty", 2 if difficulty is None else difficulty, whole_number(1, MAX_HOPS))
            self.tasks = made_up_questions(hops)
        elif difficulty is not None:
            raise ConfigError("difficulty chooses among the made-up questions, so it cannot go with data. Drop one.")
        else:
            self.tasks = load_questions(data, heldout, prompt_field, context_field or "context")

    async def setup(self, task: Task) -> str:
        """The files are shuffled before they are named and written, so no name or date marks those that matter."""
        documents = task["documents"]
        order = self.np_random.permutation(len(documents))
        width = len(str(len(documents)))
        files = {f"{number:0{width}}.txt": documents[index] for number, index in enumerate(order, 1)}
        result = await self.sandbox.execute(["python", "-I", "-c", _WRITE_FILES], stdin=json.dumps(files))
        if not result.ok:
            reason = " ".join([result.stderr.decode(errors="replace")[-300:], *result.notes])
            raise InfrastructureError(f"The documents of task {task.id} could not be written: {reason}")
        return task.prompt + _HOW_TO_ANSWER[task["answer_type"]]

    @tool
    async def submit(self) -> None:
        """Hand in answer.txt."""
        self.finish()

    async def grade(self, answer: str) -> float:
        await self.sandbox.stop_processes()
        result = await self.sandbox.execute(["python", "-I", "-c", _READ_ANSWER])
        written = result.output.strip()
        if not result.ok or not written or len(result.stdout) > MAX_ANSWER_BYTES:
            return 0.0
        return SCORES[self.task["answer_type"]](written, self.task["answers"])

    def oracle(self) -> Action:
        """It shows the documents that the answer rests on, if the task names them, and then writes the answer."""
        commands = [f"grep -rhxF -A 5 -e {shlex.quote(title)} documents" for title in self.task["searches"]]
        answers = self.task["answers"]
        answer = ", ".join(answers) if self.task["answer_type"] == "choices" else answers[0]
        return self._next_command([*commands, f"printf %s {shlex.quote(answer)} > answer.txt"])
