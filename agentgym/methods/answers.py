"""The answer that an episode ended with, in a form in which equal answers compare equal."""

from agentgym.core.replies import marked_answers
from agentgym.methods.steps import taken_turns
from agentgym.seams import Episode


def final_answer(episode: Episode) -> str | None:
    """What its last reply marks as the answer, or else all of that reply, or the arguments of its last call.

    Case, spacing and a final full stop are dropped. An episode that was cut off, or said nothing, has no answer.
    """
    moves = taken_turns(episode)
    if episode.ending != "terminated" or not moves:
        return None
    [message] = moves[-1].action.messages
    if message.tool_calls:
        said = " ".join(map(str, message.tool_calls[-1].arguments.values()))
    else:
        said = [message.content, *marked_answers(message.content)][-1]
    return " ".join(said.casefold().split()).removesuffix(".") or None
