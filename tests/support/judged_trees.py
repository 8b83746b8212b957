"""Episodes with words in them, and scripted judges of their turns."""

import json
import re
from dataclasses import replace

from agentgym import Episode, Message
from agentgym.agents.roles.backend import FunctionBackend
from agentgym.core.tree import Node, Turn
from agentgym.trainers.recipes.files import load_recipe
from agentgym.trainers.recipes.methods import load_methods, surroundings_of
from agentgym.trainers.sources.memory import RunMemory
from tests.support.trees import action, observation, prompt


def said(replies, success=False, *, reward=None, scores=None, lengths=None):
    """An episode with these replies. `scores` are the turn judge's, and `lengths` count each reply's tokens."""
    context = root = prompt()
    turns = []
    for number, reply in enumerate(replies):
        tokens = (2,) * (lengths[number] if lengths else 1)
        acted = replace(action(context, tokens), messages=(Message("assistant", reply),))
        context = observation(acted)
        turns.append(Turn(acted, context, scores={"given": scores[number]} if scores else {}))
    return Episode(root, tuple(turns), {"outcome": float(success) if reward is None else reward}, success=success)


def last_reply(messages):
    return re.findall(r"<assistant>\n(.*?)\n</assistant>", messages[1].content, re.S)[-1]


def finds_blunders(messages, tools):
    """Answers in the form that it is asked for. A turn is bad if it says "blunder"."""
    request = messages[1].content
    if "Reply with JSON" in request:
        turns = re.findall(r"<turn_(\d+)>(.*?)</turn_\1>", request, re.S)
        return json.dumps({"score": 6, "turns": [0 if "blunder" in text else 3 for _, text in turns]})
    is_bad = "blunder" in last_reply(messages)
    if "Vote: +1" in request:
        return "Vote: -1" if is_bad else "It helps.\nVote: +1"
    return "Rating: 0" if is_bad else "It helps.\n**Rating:** 10/10"


def by_parity(messages, tools):
    """For a random model, which never says "blunder": about half of its turns count as one."""
    request = re.sub(
        r"<assistant>\n(.*?)\n</assistant>",
        lambda found: f"<assistant>\n{'blunder' if sum(found[1].encode()) % 2 else 'fine'}\n</assistant>",
        messages[1].content,
        flags=re.S,
    )
    return finds_blunders([messages[0], Message("user", request)], tools)


class ScriptedLearner(FunctionBackend):
    """A scripted model that can stand in a role that is trained."""

    async def nodes(self, messages, tools, after):
        root = Node(None, "prompt", tuple(messages[:-1]), "", (1,))
        return [root, Node(root, "action", (messages[-1],), messages[-1].content, (2,))]


def with_run(**tables):
    """The plug-ins that a recipe selects, and what surrounds them."""
    recipe = load_recipe({"model": "unused", "env": "unused", **tables})
    surroundings = surroundings_of(recipe, RunMemory(recipe.memory))
    return load_methods(recipe, surroundings), surroundings
