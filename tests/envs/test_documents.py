from contextlib import closing

import pytest

import agentgym
from agentgym import ConfigError, ToolCall
from agentgym.envs.documents.questions import load_questions, made_up_questions
from agentgym.envs.documents.scoring import SCORES
from tests.support.sandbox_setup import play, shell, verdict

ROW = {"question": "Where is the key?", "context": ["The key is in Oslo.", "It rains.", "It snows."], "answer": "Oslo"}


def read(row):
    return load_questions([row], None, None, "context")[0]


@pytest.mark.parametrize(
    ("answer_type", "answer", "accepted", "score"),
    [
        ("choice", "(b)", ["B"], 1),
        ("choice", "A, B", ["B"], 0),
        ("choice", "Bad", ["B"], 0),
        ("choices", "C and A", ["A", "C"], 1),
        ("choices", "AB", ["A, C, D"], 0.4),
        ("choices", "none", ["A"], 0),
        ("open", "1/2", ["0.5"], 1),
        ("open", "Oslo.", ["Bergen", "oslo"], 1),
    ],
)
def test_choices_and_exact_answers(answer_type, answer, accepted, score):
    assert SCORES[answer_type](answer, accepted) == pytest.approx(score)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("answer", "right", "score"),
    [
        ("police kill one gunman", "police killed one gunman", 1),
        ("one gunman kill police", "police killed one gunman", 0.5),
        ("Rome, Oslo, Bern", "Oslo", 0.5),
        ("-5", "5", 0),
    ],
)
def test_other_answers_earn_rouge_l_over_stems(answer, right, score):
    assert SCORES["open"](answer, [right]) == pytest.approx(score)


def test_contexts_and_choices_are_read():
    assert read(ROW | {"context": "One text."})["documents"] == ["One text."]
    assert read(ROW | {"context": [{"title": "Key", "text": "In Oslo."}]})["documents"] == ["Key\nIn Oslo."]
    hotpot = read(ROW | {"context": [["Key", ["In", " Oslo."]]], "supporting_facts": [["Key", 0]]})
    assert (hotpot["documents"], hotpot["searches"]) == (["Key\nIn Oslo."], ["Key"])
    task = read(ROW | {"choices": ["Rome", "Oslo"], "answer": "B"})
    assert (task.prompt, task["answer_type"]) == ("Where is the key?\nA. Rome\nB. Oslo", "choice")
    assert read(ROW | {"choices": ["Rome", "Oslo"], "answer": ["A", "B"]})["answer_type"] == "choices"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "?", "answer": "x"}, "a field is missing: context"),
        (ROW | {"context": ""}, "is empty"),
        (ROW | {"answer_type": "essay"}, "must be one of"),
        (ROW | {"choices": ["Rome", "Oslo"]}, "must be letters"),
    ],
)
def test_a_row_that_cannot_be_played_is_refused(row, message):
    with pytest.raises(ConfigError, match=message):
        read(row)


def test_made_up_questions_have_their_pages_and_share_none_between_the_splits():
    tasks = made_up_questions(2)
    for task in tasks:
        assert any(f"{task['searches'][-1]} was born in {task['answers'][0]}." in text for text in task["documents"])
    seen = {text for task in tasks.split("train") for text in task["documents"]}
    assert seen.isdisjoint(text for task in tasks.split("heldout") for text in task["documents"])


@pytest.mark.slow
@pytest.mark.usefixtures("sandboxed")
class TestEpisodes:
    def test_the_context_is_only_in_files_whose_names_say_nothing(self):
        names = set()
        with closing(agentgym.make("Documents-v0", data=[ROW])) as env:
            for seed in range(8):
                assert env.reset(seed=seed)[0] == ROW["question"]
                names.add(env.step(shell("grep -rl Oslo ."))[0])
        assert names == {f"./documents/{number}.txt" for number in (1, 2, 3)}

    @pytest.mark.parametrize(
        ("action", "earned"),
        [
            (ToolCall("edit", {"path": "answer.txt", "old": "", "new": "Oslo\n"}), 1),
            ("Oslo", 0),
            (shell("touch answer.txt"), 0),
            (shell("echo Oslo > other.txt; ln -s other.txt answer.txt"), 0),
            (shell("mkfifo answer.txt"), 0),
            (shell("printf 'Oslo%20000s' '' > answer.txt"), 0),
        ],
    )
    def test_only_a_plain_short_answer_file_is_read(self, action, earned):
        assert verdict(play("Documents-v0", action, ToolCall("submit"), data=[ROW])) == earned
