"""What a release wrote must open in every later one. A fixture is never edited: a new format adds one."""

import dataclasses
import json

import pytest

import agentgym
from agentgym import ConfigError, Episode, Message, ToolCall, Tree
from agentgym.core.tree import Node, Turn, Usage
from agentgym.core.tree_files import tree_line
from agentgym.core.tree_records import NEWEST_FORMAT
from agentgym.trainers.recipes.files import load_recipe
from agentgym.trainers.recipes.methods import load_methods
from tests.support.paths import FIXTURES

RUN = FIXTURES / "run-format-1"
TRAIN = RUN / "trees" / "000001-train.jsonl"


def test_format_1_opens_whole():
    recipe = json.loads((RUN / "config.json").read_text())["recipe"]
    assert load_methods(load_recipe(recipe)).config["sampler"] == recipe["sampler"]
    assert [tree.step for tree in agentgym.read_trees(RUN)] == [0, 1, 1]
    [tree] = agentgym.read_trees(TRAIN)
    assert json.loads(tree_line(tree)) == json.loads(TRAIN.read_text())
    for episode in tree.episodes:
        assert episode.turns[-1].action.path()[0] is episode.prompt
        assert len(episode.advantages) == len(episode.turns)
        assert all(len(turn.action.logprobs) == len(turn.action.tokens) > 0 for turn in episode.turns)


def test_format_2_opens_with_its_seats_users_and_summaries():
    file = FIXTURES / "trees-format-2.jsonl"
    game, dialogue = agentgym.read_trees(file)
    assert [json.loads(tree_line(tree)) for tree in (game, dialogue)] == list(
        map(json.loads, file.read_text().splitlines())
    )
    assert [(each.seat, each.game, each.turns[0].seat) for each in game.episodes] == [("X", 0, "X"), ("O", 0, "O")]
    [episode] = dialogue.episodes
    assert (episode.user, episode.turns[0].unseen) == ("the function user", "The user called press(): Click.")
    assert [turn.summary for turn in episode.turns] == [False, False, True, False]


def test_a_tree_keeps_its_branches_and_text_through_a_file(tmp_path):
    [tree] = agentgym.collect("Lookup-v0", "oracle", limit=1, sampler="tree")
    (tmp_path / "trees.jsonl").write_text(tree_line(tree))
    [read] = agentgym.read_trees(tmp_path / "trees.jsonl")
    assert len(read.nodes()) == len(tree.nodes()) < sum(len(list(episode.nodes())) for episode in tree.episodes)
    for got, expected in zip(read.episodes, tree.episodes, strict=True):
        assert [m.text for m in got.messages()] == [m.text for m in expected.messages()]
        assert (got.reward, got.success, got.subtree) == (expected.reward, expected.success, expected.subtree)


def test_arguments_that_json_cannot_hold_are_stored_as_text():
    call = ToolCall("lookup", {"name": {1}, "x": float("nan"), "y": "\ud800"})
    [tree] = agentgym.collect("Lookup-v0", lambda messages, tools: call, limit=1)
    stored = json.loads(tree_line(tree).encode(), parse_constant=pytest.fail)
    assert stored["nodes"][1]["messages"][0]["tool_calls"][0]["arguments"] == {"name": "{1}", "x": "nan", "y": "\ud800"}


def test_a_half_written_last_line_is_passed_over_and_other_damage_is_named(tmp_path):
    line, path = TRAIN.read_text(), tmp_path / "trees.jsonl"
    path.write_text(line + line[:100])
    assert len(list(agentgym.read_trees(path))) == 1
    for text, message in [
        (line[:100] + "\n" + line, "line 1: not a tree"),
        (line + '{"format": 99}\n', "line 2: format 99.*Upgrade"),
    ]:
        path.write_text(text)
        with pytest.raises(ConfigError, match=message):
            list(agentgym.read_trees(path))


FORMAT_1_FIELDS = {
    Node: "parent kind messages text tokens logprobs version stop_reason body warning source reused tools",
    Turn: "action observation rewards policy_seconds env_seconds",
    Episode: "prompt turns outcome_rewards success ending subtree error retries advantages drafts guided",
    Message: "role content tool_calls reasoning call_id warning error",
    ToolCall: "name arguments id error",
}


@pytest.mark.parametrize("cls", FORMAT_1_FIELDS)
def test_a_field_that_format_1_lacks_names_its_own_format(cls):
    stored_apart = {"reported_usage", "reasoning_fields", "dropped_fields", "cached_tokens"}
    for field in dataclasses.fields(cls):
        if field.init and field.name not in {*FORMAT_1_FIELDS[cls].split(), *stored_apart}:
            assert 1 < field.metadata.get("format", 1) <= NEWEST_FORMAT, field.name


def test_a_record_has_the_lowest_format_that_holds_it():
    @dataclasses.dataclass(frozen=True)
    class Later(Message):
        sound: str = dataclasses.field(default="", metadata={"format": 2})

    def record(message):
        prompt = Node(None, "prompt", (message,), "")
        return json.loads(tree_line(Tree("Test-v0", "0", (Episode(prompt, ()),))))

    assert record(Later("user", "a")) == record(Message("user", "a"))
    assert record(Later("user", "a"))["format"] == 1
    assert record(Later("user", "a", sound="beep"))["format"] == 2


def test_a_field_that_this_release_does_not_know_is_named_and_the_rest_is_read(tmp_path, caplog):
    record = json.loads(TRAIN.read_text())
    record["nodes"][1]["colour"] = "red"
    record["nodes"][1]["messages"][0]["voice"] = "low"
    record["turns"][0]["mood"] = "calm"
    record["episodes"][0]["cost"] = 0.5
    (tmp_path / "trees.jsonl").write_text(json.dumps(record) + "\n")
    [tree] = agentgym.read_trees(tmp_path / "trees.jsonl")
    assert tree_line(tree) == TRAIN.read_text()
    assert [name for name in ("colour", "voice", "mood", "cost") if name not in caplog.text] == []


def test_what_an_endpoint_adds_is_stored_in_format_1_outside_the_nodes(tmp_path):
    prompt = Node(None, "prompt", (Message("user", "a"),), "a")
    first = Node(prompt, "action", (Message("assistant", "b"),), "b", reported_usage=Usage(10, 2))
    signed = {"reasoning_content": "", "tool_calls": [{"extra_content": {"signature": "s"}}, {}]}
    second = Node(first, "action", (Message("assistant", "c"),), "c", reported_usage=Usage(15, 3))
    second = dataclasses.replace(second, reasoning_fields=signed, dropped_fields=("seed",))
    line = tree_line(Tree("Test-v0", "0", (Episode(prompt, (Turn(first), Turn(second))),)))
    record = json.loads(line)
    assert record["format"] == 1
    assert all(set(node) <= set(FORMAT_1_FIELDS[Node].split()) for node in record["nodes"])
    (tmp_path / "trees.jsonl").write_text(line)
    [tree] = agentgym.read_trees(tmp_path / "trees.jsonl")
    assert tree.episodes[0].usage == (25, 5)
    read = [(node.reasoning_fields, node.dropped_fields) for node in tree.nodes()]
    assert read == [(None, ()), (None, ()), (signed, ("seed",))]
