"""No text from a task, a model or an environment can drive the terminal."""

import io
import logging
import subprocess
import sys

import agentgym
from agentgym.rollout.terminal.transcript import transcript

CODES = "\x1b]0;title\x07\x9b2J"
SPELT_OUT = r"\x1b]0;title\x07\x9b2J"
FAILING = f"""
import warnings, agentgym

class Failing(agentgym.Env):
    def reset(self, **arguments):
        warnings.warn("careful " + {CODES!r})
        raise ValueError("failed " + {CODES!r})

agentgym.register("Failing-v0", Failing)
"""


def is_tame(printed):
    return SPELT_OUT in printed and printed.replace("\n", "").isprintable()


def register_loud(**options):
    tasks = [{"id": CODES, "prompt": CODES, "answer": CODES}]
    agentgym.register("Loud-v0", agentgym.ToolEnv, data=tasks, system_prompt=CODES, needs=[CODES], **options)


def test_a_model_s_text_stays_text_in_the_terminal():
    [tree] = agentgym.collect("Lookup-v0", lambda messages, tools: "[/bold][red]\x1b[2J", limit=1)
    assert "[/bold][red]\\x1b[2J" in transcript(tree.episodes[0]).plain


def test_play_and_list_spell_them_out(cli, monkeypatch):
    register_loud(oracle=lambda task: [task["answer"]])
    monkeypatch.setattr("sys.stdin", io.StringIO("/oracle\n"))
    printed = cli("play", "Loud-v0")[1]
    assert (is_tame(printed), printed.startswith(f"Task {SPELT_OUT}.")) == (True, True)
    assert is_tame(cli("list")[1])


def test_errors_and_an_evaluation_s_report_spell_them_out(cli, tmp_path):
    def reward(answer, task):
        raise ValueError(task["answer"])

    register_loud(reward=reward)
    assert is_tame(cli("eval", "Loud-v0", "--agent", "random", "--out", tmp_path / "run")[1])
    assert is_tame(cli("compare", tmp_path / "run", tmp_path / CODES)[2])


def test_the_log_spells_them_out_in_messages_and_tracebacks(caplog):
    try:
        raise ValueError(CODES)
    except ValueError:
        logging.getLogger("agentgym").exception("100%% of %s", CODES)
    assert is_tame(caplog.text)
    assert f"100% of {SPELT_OUT}" in caplog.text
    assert f"ValueError: {SPELT_OUT}" in caplog.text


def test_the_warnings_and_tracebacks_of_a_user_s_code_spell_them_out(tmp_path):
    (tmp_path / "failing.py").write_text(FAILING)
    command = [sys.executable, "-m", "agentgym", "play", tmp_path / "failing.py"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", input="")
    assert (done.returncode, is_tame(done.stderr)) == (1, True)
    for text in ["Traceback", f"careful {SPELT_OUT}", f"ValueError: failed {SPELT_OUT}"]:
        assert text in done.stderr
