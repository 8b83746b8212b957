"""Run folders written by hand, for the tests of the viewer and the export."""

import json
from dataclasses import replace

from agentgym import Episode, Message, ToolCall, Tree
from agentgym.core.tree import Node, Turn
from agentgym.core.tree_files import append_trees

HOSTILE = '</script><script>window.broken = 1</script><img src=x onerror="window.broken = 1"><!-- {data} &amp;'


def prompt(text="Find Ada.", **fields):
    return Node(None, "prompt", (Message("user", text),), text, **fields)


def turn(context, said, reply=None, rewards=None, **fields):
    action = Node(context, "action", (Message("assistant", said),), said, **fields)
    observation = reply and Node(action, "observation", (Message("user", reply),), reply)
    return Turn(action, observation, rewards or {})


def plain_tree(task, step=1, env="Test-v0", outcomes=(True, False)):
    """An outcome is a success, a failure, or the text of an error."""
    root = prompt(f"Task {task}")
    episodes = [
        Episode(root, (), ending="error", error=outcome)
        if isinstance(outcome, str)
        else Episode(root, (turn(root, f"Answer {n} to {task}"),), {"outcome": float(outcome)}, success=outcome)
        for n, outcome in enumerate(outcomes)
    ]
    return Tree(env, str(task), tuple(episodes), step)


def talk_tree(lines):
    """One episode, in which the agent says each line in turn."""
    root = context = prompt()
    turns = []
    for line in lines:
        turns.append(turn(context, line, "Go on."))
        context = turns[-1].observation
    return Tree("Test-v0", "talk", (Episode(root, tuple(turns)),), 1)


def odd_tree():
    """Every shape that a sampler makes, in this order: two that share a turn, a branch inside an action, a
    rewritten context, a rolled-back call, a guided episode, and an error before and after the prompt."""
    root = prompt()
    first = turn(root, "look north", "A wall.", {"seen": 0.25}, tokens=(5, 6, 7, 8), logprobs=(-0.5, -2.0, -6.0, 0.0))
    won, lost = (turn(first.observation, said) for said in ("go east", "give up"))
    inside = turn(root, "look south", tokens=(5, 6, 9), logprobs=(-0.5, -2.0, -1.0), source=first.action, reused=2)
    opening = turn(root, "read the map", "It is long.")
    compacted = turn(prompt("Summary: the map says east."), "go east at once")
    failed = turn(root, "opn door", "No such verb.")
    correction, kept = turn(failed.observation, "open door"), turn(root, "open door")
    hinted, plain = turn(prompt("Find Ada. Hint: east."), "east"), turn(root, "east")
    episodes = (
        Episode(root, (first, won), {"outcome": 1.0}, success=True, advantages=(1.0, 2.0)),
        Episode(root, (first, lost), {"outcome": 0.0}, advantages=(-1.0, -2.0)),
        Episode(root, (inside,), ending="turn_limit", advantages=((0.0, 0.0, -1.5),)),
        Episode(root, (opening, compacted), {"outcome": 1.0}, success=True, advantages=(0.5, 0.5)),
        Episode(root, (kept,), drafts=(failed, correction), advantages=(-0.5,)),
        Episode(root, (plain,), {"outcome": 1.0}, success=True, drafts=(hinted,), guided=True, advantages=(1.0,)),
        Episode(root, (turn(root, "submit"),), ending="error", error="The grader timed out."),
        Episode(None, (), ending="error", error="The sandbox did not start."),
    )
    return Tree("Odd-v0", "odd", episodes, 1)


def hostile_tree():
    root = prompt(HOSTILE, tools=({"type": "function", "function": {"name": HOSTILE}},))
    said = Message("assistant", HOSTILE, (ToolCall(HOSTILE, {HOSTILE: HOSTILE}, "call_0"),), HOSTILE)
    action = Node(root, "action", (said,), HOSTILE)
    reply = Node(action, "observation", (Message("tool", HOSTILE, warning=HOSTILE),), HOSTILE)
    episode = Episode(root, (Turn(action, reply, {HOSTILE: 1.0}),), {HOSTILE: float("nan")})
    return Tree(HOSTILE, HOSTILE, (episode, replace(episode, ending="error", error=HOSTILE)), 1)


def picture_tree(task, first, second, **observed):
    """A prompt with a picture in its middle, and a tool's result whose picture covers a note."""
    asked = Message("user", "🙂 Before.After.", images=[first], image_spans=[(9, 9)])
    root = Node(None, "prompt", (asked,), f"Before.<start>{'<image>' * 64}<end>After.")
    call = Node(root, "action", (Message("assistant", tool_calls=[ToolCall("look", {}, "call_0")]),), "look()")
    result = Message("tool", "Seen: [a note].", call_id="call_0", images=[second], image_spans=[(6, 14)])
    seen = Node(call, "observation", (result,), result.content, **observed)
    episode = Episode(root, (Turn(call, seen), turn(seen, "Blue.")), ending="image_limit")
    return Tree("Test-v0", str(task), (episode,), 1)


def write_run(folder, trees=(), metrics=(), config=None, phase="train"):
    """Appends, so that it can also play a run that is still going."""
    (folder / "trees").mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"format": 1, **(config or {"recipe": {}})}))
    for tree in trees:
        append_trees(folder / "trees" / f"{tree.step:06d}-{phase}.jsonl", [tree])
    with (folder / "metrics.jsonl").open("a") as file:
        file.writelines(json.dumps({"format": 1, **line}) + "\n" for line in metrics)
    return folder
