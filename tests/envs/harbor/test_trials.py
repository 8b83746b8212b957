"""Harbor tasks are played and graded as Harbor does it."""

import json

import pytest

import agentgym
from agentgym import ToolCall
from agentgym.base.errors import DamagedError
from tests.envs.harbor.cases import (
    CASES,
    HALF,
    SEPARATE,
    SOLVE,
    WHOLE,
    WITH_IMAGE,
    WITHOUT_IMAGE,
    checking,
    stepped,
    task,
    with_image,
    write,
)
from tests.envs.harbor.record import RECORDING
from tests.support.sandbox_setup import IMAGE, need, play, shell, verdict

pytestmark = pytest.mark.usefixtures("sandboxed")

HARBOR_GIVES = json.loads(RECORDING.read_text())["rewards"]
SUBMIT = ToolCall("submit")
DOWNLOAD = "getent hosts packages.invalid"  # a name that belongs to no host, in a sandbox with no network


def solved(folder, files, **options):
    [tree] = agentgym.collect("Terminal-v0", "oracle", env_options={"data": write(folder, files), **options}, retries=0)
    return tree.episodes[0]


def played(folder, files, *actions, **options):
    return play("Terminal-v0", *actions, data=write(folder, files), **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", WITHOUT_IMAGE)
def test_the_solution_earns_what_harbor_gives_it(name, tmp_path):
    assert verdict(solved(tmp_path, CASES[name])) == HARBOR_GIVES[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_in_an_image_the_solution_earns_what_harbor_gives_it(name, tmp_path):
    need("docker")
    assert verdict(solved(tmp_path, with_image(CASES[name], IMAGE))) == HARBOR_GIVES[name]


@pytest.mark.slow
def test_an_image_with_no_python_can_be_forked_and_is_not_won_by_doing_nothing(tmp_path):
    need("docker")
    env = agentgym.make("Terminal-v0", data=write(tmp_path, with_image(WITH_IMAGE["no-python"], IMAGE)))
    env.reset(seed=0)
    env.step(shell("echo done > draft"))
    twin = env.fork()
    twin.step(shell("mv draft out.txt"))
    assert [each.step(SUBMIT)[1] for each in (env, twin)] == [0, 1]
    env.close()
    twin.close()


@pytest.mark.slow
def test_an_episode_whose_service_a_fork_would_lose_is_not_forked(tmp_path):
    need("docker")
    files = with_image(WITH_IMAGE["service-of-the-entrypoint"], IMAGE)
    env = agentgym.make("Terminal-v0", data=write(tmp_path, files))
    env.reset(seed=0)
    with pytest.raises(DamagedError, match="processes"):
        env.fork()
    env.close()


@pytest.mark.parametrize(
    "command",
    [
        "echo 'echo 1 > /logs/verifier/reward.txt; exit' > helper.sh",
        "echo 1 > /logs/verifier/reward.txt",
        "ln -s /tests/answer out.txt",
        "ln -s ../tests/answer out.txt",
        "ln -s /tests/answer /logs/artifacts/out.txt",
    ],
)
def test_nothing_but_an_artifact_s_content_reaches_a_separate_verifier(command, tmp_path):
    test = checking("cmp out.txt /tests/answer || cmp /logs/artifacts/out.txt /tests/answer")
    files = task(f'artifacts = ["/app/out.txt"]\n{SEPARATE}')
    files |= {"tests/answer": "done\n", "tests/test.sh": f". ./helper.sh; {test}"}
    assert verdict(played(tmp_path, files, shell(command))) == 0


@pytest.mark.slow
def test_an_artifact_of_several_pieces_arrives_whole(tmp_path):
    solve = "head -c 9000000 /dev/urandom > big; cksum < big > sum"
    files = task(f'artifacts = ["big", "sum"]\n{SEPARATE}', solve=solve, test="[ -s big ] && cksum < big | cmp - sum")
    assert verdict(solved(tmp_path, files)) == 1


def test_only_leading_canary_lines_are_kept_from_the_agent(tmp_path):
    marks = "<!-- a CANARY mark -->\n# canary 42\n\n"
    files = stepped("", ("", WHOLE), ("", WHOLE))
    files |= {"steps/s0/instruction.md": f"{marks}Feed it.\n# canary", "steps/s1/instruction.md": f"{marks}Go on."}
    episode = played(tmp_path, files, SUBMIT)
    assert episode.prompt.messages[-1].content == "Feed it.\n# canary"
    assert episode.turns[0].observation.text == "Go on."


def test_a_long_instruction_is_shown_whole_and_later_output_is_cut_as_usual(tmp_path):
    instruction = "Mind every word. " * 40 + "End."
    files = stepped("", ("", WHOLE), ("", WHOLE), **{"steps/s1/instruction.md": instruction})
    episode = played(tmp_path, files, SUBMIT, shell("seq 200"), max_observation_chars=200)
    assert episode.turns[0].observation.text == instruction
    assert len(episode.turns[1].observation.text) < 300


def test_the_agent_is_told_of_each_skill(tmp_path):
    skill = "---\nname: shout\ndescription: Makes capitals.\n---\nUse tr."
    files = task('[environment]\nskills_dir = "/app/skills"', **{"environment/skills/shout/SKILL.md": skill})
    prompt = played(tmp_path, files).prompt.messages[-1].content
    assert prompt.startswith("Write out.txt.")
    assert prompt.endswith("/app/skills/shout/SKILL.md\nname: shout\ndescription: Makes capitals.")


def test_a_task_that_never_becomes_healthy_is_an_error(tmp_path):
    files = task('[environment.healthcheck]\ncommand = "false"\ninterval_sec = 0.01\nretries = 2')
    assert "healthcheck `false` failed 2 times" in solved(tmp_path, files).error


def test_a_later_step_s_failed_healthcheck_is_an_error_unless_the_agent_caused_it(tmp_path):
    def needing(file):
        return stepped("", ("", HALF), (f'healthcheck = {{ command = "test -e {file}", retries = 1 }}', WHOLE))

    assert "even with its reference solution. The healthcheck" in solved(tmp_path / "a", needing("never")).error
    assert verdict(played(tmp_path / "b", needing("out.txt"))) == 0.25


@pytest.mark.parametrize(
    "files",
    [
        task(test=f"{DOWNLOAD} && grep -q done out.txt"),
        task(SEPARATE, test=DOWNLOAD),
        task(solve=f"{DOWNLOAD} && {SOLVE}"),
    ],
    ids=["tests", "separate tests", "solution"],
)
def test_a_task_that_needs_the_network_and_has_none_is_an_error(files, tmp_path, either_sandbox):
    assert "Set network=true" in solved(tmp_path, files, **either_sandbox).error


def test_trying_the_network_in_a_task_that_does_not_need_it_is_no_error(tmp_path):
    assert verdict(played(tmp_path, task(), shell(DOWNLOAD))) == 0


def test_a_service_that_is_stopped_before_the_tests_is_an_error_that_names_the_option(tmp_path):
    files = task(solve="sleep 60 & echo $! > pid", test="kill -0 $(cat pid)")
    assert "keep_processes=true" in solved(tmp_path, files).error
    assert verdict(solved(tmp_path, files, keep_processes=True)) == 1


def test_tests_that_time_out_on_the_reference_solution_are_an_error(tmp_path):
    assert "did not finish" in solved(tmp_path, task("[verifier]\ntimeout_sec = 0.1", test="sleep 9")).error


def test_the_work_is_graded_when_the_agent_s_time_is_up(tmp_path):
    episode = played(tmp_path, task("[agent]\ntimeout_sec = 0.5"), shell(f"{SOLVE}; sleep 9"), shell("rm out.txt"))
    assert (len(episode.turns), verdict(episode)) == (1, 1)
    assert "time for this task is up" in episode.turns[0].observation.text


def test_a_variable_of_the_host_reaches_a_task_only_if_it_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("COLOUR", "green")
    files = task('[verifier.env]\nSEEN = "${COLOUR:-red}"', test="[ $SEEN = green ]")
    with pytest.warns(UserWarning, match=r'pass_env=\["COLOUR"\]'):
        assert verdict(solved(tmp_path, files)) == 0
    assert verdict(solved(tmp_path, files, pass_env=["COLOUR"])) == 1
