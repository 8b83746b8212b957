"""Prompts that are lists of chat messages, and prompts in nested fields."""

import csv
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import agentgym
from agentgym import ConfigError, Message, ToolEnv, load_tasks

SHOWN = [("system", "Be terse."), ("user", "Pick a number."), ("assistant", "21"), ("user", "Double it.")]
CHAT = [{"role": role, "content": content} for role, content in SHOWN]


def user(content):
    return {"role": "user", "content": content}


def play(env, **options):
    """What the agent is shown in the one task, and what "42" earns."""
    shown = []

    def agent(messages, tools):
        shown.extend((message.role, message.content) for message in messages)
        return "42"

    [tree] = agentgym.collect(env, agent, env_options=options)
    return shown, tree.episodes[0].reward


def save(path, row):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path)
    elif path.suffix == ".jsonl":
        path.write_text(json.dumps(row))
    else:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([row, row.values()])
    return path


@pytest.mark.parametrize(
    ("name", "prompt"), [("a.jsonl", CHAT), ("a.parquet", CHAT), ("json.csv", json.dumps(CHAT)), ("pandas.csv", CHAT)]
)
def test_each_message_is_shown_in_its_role_even_beside_a_question(tmp_path, name, prompt):
    path = save(tmp_path / name, {"question": "Twice 21?", "prompt": prompt, "answer": "42"})
    assert play(ToolEnv, data=path) == (SHOWN, 1)


@pytest.mark.parametrize("chat", [np.array(CHAT), [Message(*message) for message in SHOWN]])
def test_a_chat_in_memory_may_be_an_array_or_hold_messages(chat):
    assert play(ToolEnv, data=[{"prompt": chat, "answer": "42"}]) == (SHOWN, 1)


def test_a_verl_row_is_graded_by_its_ground_truth(tmp_path, sandboxed):
    path = save(tmp_path / "train.parquet", {"prompt": CHAT, "reward_model": {"style": "rule", "ground_truth": "42"}})
    assert play(ToolEnv, data=path) == (SHOWN, 1)
    shown, reward = play("Math-v0", data=path)
    assert (shown[1:], reward) == (SHOWN[1:], 1)


def test_the_environments_prompt_and_examples_come_first_in_a_mix_too():
    part = {"id": ToolEnv, "system_prompt": "Count.", "examples": [user("One?"), {"role": "assistant", "content": "1"}]}
    shown, _ = play("Mix-v1", parts={"sums": part | {"data": [{"prompt": CHAT, "answer": "42"}]}})
    assert shown == [("system", "Count.\n\nBe terse."), ("user", "One?"), ("assistant", "1"), *SHOWN[1:]]


def test_a_served_environment_shows_the_chat_once():
    options = {"data": [{"prompt": CHAT, "answer": "42"}]}
    with agentgym.serve(ToolEnv, env_options=options, port=0, block=False) as server:
        assert play(lambda: agentgym.RemoteEnv(server.url)) == (SHOWN, 1)


def test_text_parts_are_joined_and_a_developer_is_the_system():
    parts = [{"type": "text", "text": "Add"}, {"type": "text", "text": "them."}]
    [task] = load_tasks([{"prompt": [{"role": "developer", "content": "Be terse."}, user(parts)]}])
    assert (task.history, task.prompt) == ((Message("system", "Be terse."),), "Add\nthem.")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": CHAT[:3], "question": "Why?"}, 'last message has the role "assistant"'),
        ({"prompt": [user(" ")]}, "last message is empty"),
        ({"prompt": [{"from": "human", "value": "Hi"}]}, 'needs a "role"'),
        ({"prompt": [user([{"type": "audio"}])]}, "can hold only text"),
        ({"prompt": [user("<video> Who is it?")], "videos": ["a.mp4"]}, 'refers to "videos"'),
        ({"extra": {"text": "Why?"}}, "found: extra, extra.text"),
    ],
)
def test_a_prompt_that_cannot_be_shown_is_refused_at_its_row(row, message):
    with pytest.raises(ConfigError, match=f"row 1: .*{message}"):
        load_tasks([row])


def test_dots_lead_into_a_field_unless_a_column_has_that_very_name():
    row = {"info": {"text": "Nested?", "turns": [{"say": "First?"}], "chat": CHAT}, "info.text": "Flat?"}
    found = [load_tasks([row], prompt_field=f"info.{name}")[0].prompt for name in ("text", "turns.0.say", "chat")]
    assert found == ["Flat?", "First?", "Double it."]


def test_a_question_is_held_out_whatever_its_system_prompt():
    def heldout(prompt):
        return [task.id for task in load_tasks([{"prompt": prompt(f"{n}?")} for n in range(50)]).split("heldout")]

    assert heldout(lambda text: [CHAT[0], user(text)]) == heldout(str)
