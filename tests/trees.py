"""Trees built by hand, for the tests of credit and losses."""

from agentgym import Episode, Message, Tree
from agentgym.core.tree import Node, Turn


def prompt(tokens=(1,)):
    return Node(None, "prompt", (Message("user", "task"),), "task", tuple(tokens))


def action(parent, tokens=(2,), logprobs=None, stop_reason="stop"):
    logprobs = (-1.0,) * len(tokens) if logprobs is None else tuple(logprobs)
    return Node(parent, "action", (Message("assistant"),), "", tuple(tokens), logprobs, 0, stop_reason)


def observation(parent, tokens=(3,), body=None, warning=()):
    body = ((0, len(tokens)),) if body is None else body
    return Node(parent, "observation", (Message("tool"),), "", tuple(tokens), body=body, warning=warning)


def scored(outcome, subtree=0):
    """A one-turn episode. An outcome of None is a failure of the infrastructure."""
    root = prompt()
    if outcome is None:
        return Episode(root, (Turn(action(root)),), ending="error", error="grader timed out", subtree=subtree)
    return Episode(root, (Turn(action(root)),), {"outcome": outcome}, subtree=subtree)


def with_turns(outcome, turns):
    """`turns` has a (turn reward or None, whether the environment replied) for each turn."""
    context = root = prompt()
    built = []
    for reward, replied in turns:
        said = action(context)
        reply = observation(said) if replied else None
        built.append(Turn(said, reply, {} if reward is None else {"turn": reward}))
        context = reply or said
    return Episode(root, tuple(built), {"outcome": outcome})


def tree(episodes):
    return Tree("Test-v0", "0", tuple(episodes))


def one_turn(tokens, gain, root=(9, 8), **fields):
    root = prompt(root)
    return Episode(root, (Turn(action(root, tokens, **fields)),), advantages=(gain,))
