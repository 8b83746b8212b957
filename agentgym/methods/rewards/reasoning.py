"""What the rewards that judge a whole episode show their judge."""

from agentgym.methods.judging import transcript
from agentgym.methods.steps import taken_turns
from agentgym.seams import Episode, quoted, quoted_messages


def task_text(episode: Episode) -> str:
    """The messages that the episode began with, quoted."""
    return quoted_messages("start", episode.prompt.messages if episode.prompt else ())


def played_text(episode: Episode) -> str | None:
    """The prompt and the turns that the environment saw, quoted, or None if there was no such turn."""
    moves = taken_turns(episode)
    return transcript(episode, moves) if moves else None


def worked_text(episode: Episode) -> str:
    """The episode's reasoning, replies and observations, quoted. The last observation may be the grader's, and goes."""
    moves = taken_turns(episode)
    parts = []
    for turn in moves:
        [reply] = turn.action.messages
        if reply.reasoning:
            parts.append(quoted("reasoning", reply.reasoning))
        parts.append(quoted("assistant", reply.text))
        if turn.observation and turn is not moves[-1]:
            parts.append(quoted_messages("observation", turn.observation.messages))
    return "\n".join(parts)
