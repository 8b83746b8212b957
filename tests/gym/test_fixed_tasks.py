"""A run keeps the tasks that it began with, whatever becomes of their source."""

import itertools
import json

import gymnasium
import pytest

import agentgym
from agentgym import ConfigError, Env, ToolCall, ToolEnv, load_tasks
from agentgym.gym.registry import env_factory


@pytest.fixture
def file(tmp_path):
    (tmp_path / "tasks.csv").write_text("question,answer\nOld 0?,0\nOld 1?,1\n")
    return tmp_path / "tasks.csv"


def edit(file):
    file.write_text("question,answer\nNew 0?,2\nNew 1?,3\n")


def prompts(source, change):
    """The last message of each episode, with `change` called during the first."""
    seen = []

    def agent(messages, tools):
        if not seen:
            change()
        seen.append(messages[-1].content)
        return "0"

    agentgym.collect(source, agent, concurrency=1)
    return sorted(seen)


class Quiz(Env):
    def step(self, action):
        return "", 0.0, True, False, {"success": False}


class WithPath(Quiz):
    def __init__(self, data):
        self.tasks = data


class WithProperty(Quiz):
    def __init__(self, data):
        self.data = data

    @property
    def tasks(self):
        return load_tasks(self.data)


class WithOwnReader(Quiz):
    def __init__(self, data):
        self.tasks = [{"prompt": line.split(",")[0]} for line in data.read_text().splitlines()[1:]]


SOURCES = {
    "tools": lambda file: ToolEnv(data=file),
    "maths": lambda file: agentgym.make("Math-v0", data=file),
    "wrapped": lambda file: gymnasium.wrappers.TimeLimit(ToolEnv(data=file), 5),
    "mix": lambda file: agentgym.make("Mix-v1", parts={"own": {"id": ToolEnv, "data": file}}),
    "path": WithPath,
    "property": WithProperty,
}


@pytest.mark.parametrize("change", [edit, lambda file: file.unlink()], ids=["edited", "removed"])
@pytest.mark.parametrize("name", SOURCES)
def test_a_file_that_changes_in_mid_run_is_not_read_again(file, name, change, request):
    if name == "maths":
        request.getfixturevalue("sandboxed")
    assert prompts(lambda: SOURCES[name](file), lambda: change(file)) == ["Old 0?", "Old 1?"]


def test_the_next_run_reads_the_file_again(file):
    agentgym.register("Quiz-v0", ToolEnv, data=file)
    prompts("Quiz-v0", lambda: edit(file))
    assert prompts("Quiz-v0", list) == ["New 0?", "New 1?"]


def test_an_environment_that_reads_the_file_itself_is_given_the_first_tasks(file, caplog):
    assert prompts(lambda: WithOwnReader(file), lambda: edit(file)) == ["Old 0?", "Old 1?"]
    assert caplog.text.count("keeps those that it began with") == 1


def test_an_environments_own_tasks_attribute_is_left_as_it_set_it(file):
    assert env_factory(WithPath, {"data": file})().tasks is file


def test_tasks_that_are_new_in_each_environment_stay_with_it(caplog):
    numbers = itertools.count()
    make = env_factory(lambda: WithPath([{"prompt": str(next(numbers))}]))
    for env in [make(), make(), make()]:
        assert env.reset()[0] == env.tasks[0]["prompt"]
    assert caplog.text.count("other tasks each time") == 1


@pytest.mark.parametrize("build", [ToolEnv, WithPath])
def test_more_episodes_read_a_list_no_more_often(build):
    class Rows(list):
        readings = 0

        def __iter__(self):
            self.readings += 1
            return super().__iter__()

    def readings(limit):
        rows = Rows({"prompt": f"{number}?", "answer": "0"} for number in range(10))
        assert len(agentgym.collect(lambda: build(data=rows), lambda messages, tools: "0", limit=limit)) == limit
        return rows.readings

    assert readings(10) == readings(1)


def test_a_list_that_changes_in_mid_run_is_not_read_again():
    rows = [{"prompt": "a", "answer": "0"}, {"prompt": "b", "answer": "0"}]
    assert prompts(lambda: ToolEnv(data=rows), rows.clear) == ["a", "b"]


def test_sokoban_keeps_its_levels(tmp_path):
    path = tmp_path / "levels.txt"
    path.write_text("#####\n#@$.#\n#####\n")
    make = env_factory("Sokoban-v0", {"data": path})
    make()
    path.write_text("#####\n#.$@#\n#####\n")
    env = make()
    env.reset()
    assert env.step("right")[-1]["success"]


def test_search_keeps_its_corpus_and_a_resume_names_it(tmp_path):
    corpus = tmp_path / "corpus.jsonl"
    options = {"data": [{"question": "Where is Oslo?", "answer": "fjord"}], "corpus": corpus}

    def evaluate():
        agentgym.evaluate("Search-v0", "random", env_options=options, split="all", out=tmp_path / "run", resume=True)

    corpus.write_text(json.dumps({"title": "Oslo", "text": "On a fjord."}))
    evaluate()
    make = env_factory("Search-v0", options)
    make()
    corpus.write_text(json.dumps({"title": "Oslo", "text": "In a desert."}))
    env = make()
    env.reset()
    assert "On a fjord." in env.step(ToolCall("search", {"query": "Oslo"}))[0]
    with pytest.raises(ConfigError, match="They differ in: corpus"):
        evaluate()


@pytest.mark.filterwarnings("error")
def test_a_registered_file_that_two_folders_hold_is_named_in_a_warning(file, tmp_path, monkeypatch):
    (tmp_path / "quiz.py").write_text('import agentgym\nagentgym.register("Q-v0", agentgym.ToolEnv, data="tasks.csv")')
    (tmp_path / "work").mkdir()
    for folder in (tmp_path, tmp_path / "work"):
        monkeypatch.chdir(folder)
        assert agentgym.make(f"{tmp_path}/quiz.py:Q-v0").tasks[0].prompt == "Old 0?"
    edit(tmp_path / "work" / "tasks.csv")
    with pytest.warns(UserWarning, match=f"Using {tmp_path}/work/tasks.csv, and not {file}"):
        assert agentgym.make("Q-v0").tasks[0].prompt == "New 0?"
