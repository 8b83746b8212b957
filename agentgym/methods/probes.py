"""How likely the policy finds a task's right answer, at some place in an episode."""

import itertools
from collections.abc import Iterable
from dataclasses import replace

from agentgym.core.replies import marked_answers
from agentgym.seams import FloatArray, Message, Model, Node

_STAND_IN = "\N{SECTION SIGN}"


async def answer_logprobs(
    model: Model, context: Node, reply: Message, *, lead: str = "", reasoning: str = ""
) -> FloatArray:
    """The log-prob of each token of the answer in `reply`, if that were the action after `context`.

    The answer is the arguments of the reply's last call, or what its text marks as the answer, or else all its text.
    Its tokens are those that change when something else stands in its place.

    Args:
        lead: Text that goes before the reply's own.
        reasoning: What is thought before the reply.
    """

    async def written(message: Message) -> Node:
        whole = replace(message, content=lead + message.content, reasoning=reasoning)
        [action] = await model.tokenize([whole], after=context)
        return action

    action = await written(reply)
    other = await written(_without_answer(reply))
    start = _common_length(action.tokens, other.tokens)
    end = len(action.tokens) - _common_length(reversed(action.tokens[start:]), reversed(other.tokens[start:]))
    [logprobs] = await model.score([action])
    return logprobs[start:end] if start < end else logprobs


def answer_text(reply: Message) -> str:
    """The answer in a reply, as it is written there."""
    if reply.tool_calls:
        return " ".join(map(str, reply.tool_calls[-1].arguments.values()))
    return [reply.content, *marked_answers(reply.content)][-1]


def _without_answer(reply: Message) -> Message:
    if reply.tool_calls:
        *earlier, last = reply.tool_calls
        return replace(reply, tool_calls=(*earlier, replace(last, arguments=dict.fromkeys(last.arguments, _STAND_IN))))
    before, _, after = reply.content.rpartition(answer_text(reply) or _STAND_IN)
    return replace(reply, content=before + _STAND_IN + after)


def _common_length(first: Iterable[int], second: Iterable[int]) -> int:
    pairs = zip(first, second, strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
