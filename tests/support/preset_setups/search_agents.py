"""The presets for agents that search, read or ask other models."""

import json


def _keys(env, samples=2, **more):
    keys = {"env": env, "tasks_per_step": 2, "sampler.samples": samples}
    return lambda model, folder: keys | more


def _searching(**more):
    return _keys("Search-v1", **{"env.difficulty": 1, "env.max_turns": 1}, **more)


def _planner(messages, tools):
    reasoning = len(messages[-1].content) % 5 / 4
    return json.dumps({"plan": 1, "planned": 1, "done": 0, "covered": 0, "partial": 0, "reasoning": reasoning})


def _says_no(messages, tools):
    return "No"


def _rewriter(messages, tools):
    return json.dumps({"solution": "I recall it.", "answer": "Lyon"})


SETUPS = {
    "router-r1": _keys("Router-v0", samples=1, **{"env.max_turns": 2}),
    "search-p1": _searching(**{"models.judge": _planner}),
    "r1-searcher-plus": _searching(**{"models.rewriter": _rewriter}),
    "deepresearch-r1": _searching(**{"models.judge": _says_no}),
    "rare": _searching(**{"models.judge": _says_no}),
    "lets": _searching(),
    "longtrace-rl": _keys("LongContext-v0", **{"env.distractors": 1}),
    "rewrite-retrieve-read": _keys("QueryRewrite-v0", samples=1, **{"models.reader": _says_no}),
}
