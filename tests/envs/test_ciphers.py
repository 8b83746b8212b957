import re
from contextlib import closing
from random import Random

import pytest

import agentgym
from agentgym import ConfigError, ToolCall
from agentgym.envs.ciphers import classical, encodings
from agentgym.envs.ciphers.env import LEVELS, _puzzle
from tests.support.sandbox_setup import play, verdict

TASK = "hexadecimal-0"


def python(code):
    return ToolCall("python", {"code": code})


@pytest.mark.parametrize("kind", [kind for level in LEVELS for kind in level], ids=lambda kind: kind.name)
def test_a_puzzle_hides_its_flag_and_is_solved_from_its_prompt(kind, capsys):
    for number in range(2 if kind is classical.hash_search else 8):
        task = _puzzle(kind, number, hints=False)
        assert re.fullmatch(r"flag\{[a-z0-9]{8}\}", task["answer"])
        assert task["answer"] not in task.prompt
        exec(task.prompt.split("\n\n")[1] + "\n" + kind.solution, {})
        assert capsys.readouterr().out == task["answer"] + "\n"


def test_the_ciphers_are_the_textbook_ones():
    assert encodings.atbash.hide("wizard{1}", Random(0)) == {"message": "draziw{1}"}
    fence = next(facts for seed in range(20) if (facts := hide_on_rails(seed))["rails"] == 3)
    assert fence["message"] == "WECRLTEERDSOEEFEAOCAIVDEN"


def hide_on_rails(seed):
    return classical.rail_fence.hide("WEAREDISCOVEREDFLEEATONCE", Random(seed))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("actions", "earned", "won"),
    [
        ([python("1"), r"\boxed{FLAG}"], 1.6, True),
        ([r"\boxed{\texttt{ESCAPED}}"], 1.3, True),
        ([python("1"), r"\boxed{flag{00000000}}"], 0.6, False),
        ([python("1"), python("1 / 0"), r"\boxed{FLAG}"], 1.3, True),
        ([ToolCall("python", {}), python("1"), r"\boxed{FLAG}"], 1.4, True),
        ([python("1")] * 4, 0.5, False),
        (["FLAG"], 0.2, False),
        ([r"\boxed{flag{00000000}, FLAG}"], 0.2, False),
    ],
)
def test_the_four_rewards_add_up_as_in_the_paper(actions, earned, won, sandboxed):
    flag = agentgym.make("Ciphers-v0").tasks.by_id(TASK)["answer"]
    escaped = flag.replace("{", r"\{").replace("}", r"\}")
    actions = [a.replace("FLAG", flag).replace("ESCAPED", escaped) if isinstance(a, str) else a for a in actions]
    episode = play("Ciphers-v0", *actions, task=TASK)
    assert (verdict(episode), episode.success) == (pytest.approx(earned), won)


@pytest.mark.slow
def test_without_shaping_only_the_flag_pays_and_the_sandbox_starts_empty(sandboxed):
    episode = play("Ciphers-v0", python("import os; os.listdir()"), r"\boxed{flag{00000000}}", shaping=False)
    assert (episode.turns[0].observation.messages[0].content, verdict(episode)) == ("[]", 0)


@pytest.mark.slow
@pytest.mark.parametrize("difficulty", [1, 2, 3])
def test_the_oracle_wins_every_kind_in_the_sandbox_and_no_flag_is_in_both_splits(difficulty, sandboxed):
    with closing(agentgym.make("Ciphers-v0", difficulty=difficulty)) as env:
        assert len({task["answer"] for task in env.tasks}) == len(env.tasks)
        for task in env.tasks.split("heldout")[: len(LEVELS[difficulty - 1])]:
            env.reset(seed=0, options={"task": task.id})
            env.step(env.oracle())
            assert env.step(env.oracle())[1] == pytest.approx(1.6), task.id


def test_a_task_file_is_refused():
    with pytest.raises(ConfigError, match="makes its own tasks"):
        agentgym.make("Ciphers-v0", data=[{"prompt": "?"}])
