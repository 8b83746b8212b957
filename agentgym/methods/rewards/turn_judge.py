import math
import re
from dataclasses import dataclass
from typing import Literal

from pydantic import PositiveInt

from agentgym.methods.judging import ask, chance_of_yes
from agentgym.methods.turn_scores import JUDGED, case, judge_moves, on_turns
from agentgym.seams import Episode, Message, ModelOption, RunContext, Tree

_TOP_RATING = 10
_RATING = re.compile(r"(?:\brating\W{0,3}:|^)[\s*]*(\d+(?:\.\d+)?)(?: ?/ ?10)?[\s*.]*\Z", re.IGNORECASE)


@dataclass(frozen=True)
class TurnJudge:
    """A judge gives each turn a score from 0 to 1, as a process reward model does.

        s_k = judge(the episode up to turn k)

    The score is kept in each turn's `scores` as "turn_judge", where `clip_delta`, `ppr`, `prorag`, `prof`, `vppo` and
    `faithrl` read it. The judge never sees later turns or any reward, so turns with the same history are judged once.
    Summaries and given turns are not judged, and get 0. If a reply cannot be read twice, the group's episodes are
    errors.

    Source: common practice.

    Provenance: our own.

    Checked against: scripted judges, on episodes with a planted bad turn.

    Args:
        judge: The model that judges.
        question: What it is asked about the last turn that it is shown. Yes must mean a good turn.
        form: How it answers. With "rating" it writes a number from 0 to 10. "chance" takes its probability of Yes,
            which needs no reply. "scalar" takes the sigmoid of a reward model's number, and asks no question.
        sees_result: Whether it also sees what the environment answered to the turn, which for the last turn may tell
            the outcome. A reward model is then read at the end of an empty reply after that answer.
        weight: With any value but 0, the score times this is a turn reward, and is not kept in `scores`. A sum of such
            rewards pays for long episodes.
        max_tokens: The most tokens in the judge's reply.
    """

    judge: ModelOption = "judge"
    question: str = "Is the agent's last turn correct, and a useful step towards the goal?"
    form: Literal["rating", "chance", "scalar"] = "rating"
    sees_result: bool = True
    weight: float = 0.0
    max_tokens: PositiveInt = 512

    async def __call__(self, tree: Tree, run: RunContext) -> Tree:
        scores = await judge_moves(tree, self._score, sees_result=self.sees_result)
        return tree.with_rewards(JUDGED, list(map(on_turns, tree.episodes, scores)), self.weight)

    async def _score(self, so_far: Episode) -> float:
        if self.form == "scalar":
            return await self._scalar(so_far)
        question = f"{case(so_far)}\n\n{self.question}"
        if self.form == "chance":
            return await chance_of_yes(self.judge, question)
        form = 'End your reply with "Rating: N", where N is from 0 (certainly not) to 10 (certainly).'
        return await ask(self.judge, f"{question}\n\n{form}", _read_rating, max_tokens=self.max_tokens)

    async def _scalar(self, so_far: Episode) -> float:
        assert so_far.prompt is not None
        messages = so_far.messages()
        if messages[-1].role != "assistant":
            messages.append(Message("assistant"))
        number = await self.judge.scalar(messages, so_far.prompt.tools)
        return (1 + math.tanh(number / 2)) / 2  # the sigmoid, in a form that cannot overflow


def _read_rating(reply: str) -> float | None:
    found = _RATING.search(reply)
    if found is None or float(found[1]) > _TOP_RATING:
        return None
    return float(found[1]) / _TOP_RATING
