import os

import pytest

import agentgym
from agentgym import ConfigError, ToolCall
from agentgym.sandboxes import bubblewrap
from tests.support.sandbox_setup import IMAGE, need, play, shell, verdict

pytestmark = pytest.mark.usefixtures("sandboxed")

SUBMIT = ToolCall("submit")
TEST = 'if [ "$(cat {file} 2>/dev/null)" = "$WANTED" ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt'
CONFIG = 'version = "1.0"\n[verifier]\ntimeout_sec = 1.5\nenv = { WANTED = "HELLO" }\n[environment]\nmemory = "1G"\n'


def harbor(folder, **changes):
    files = {
        "task.toml": CONFIG,
        "instruction.md": "\ufeffPut in.txt in capitals in out.txt.\r\n",
        "environment/in.txt": "hello\n",
        "solution/solve.sh": "bash /solution/helper.sh",
        "solution/helper.sh": "tr a-z A-Z < in.txt > out.txt",
        "tests/test.sh": TEST.format(file="out.txt"),
    }
    for name, text in (files | changes).items():
        if text is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    return folder


def oracle(**options):
    return [tree.episodes[0] for tree in agentgym.collect("Terminal-v0", "oracle", env_options=options)]


@pytest.mark.slow
def test_the_oracle_solves_generated_tasks_and_doing_nothing_does_not(either_sandbox):
    count = 45 if either_sandbox["sandbox"] == "bubblewrap" else 9
    for agent, wins in [("oracle", count), (lambda *_: SUBMIT, 0)]:
        trees = agentgym.collect("Terminal-v0", agent, tasks="heldout", limit=count, env_options=either_sandbox)
        assert sum(verdict(tree.episodes[0]) for tree in trees) == wins


def test_generated_tasks_hold_their_prompts_out_and_guard_other_files():
    tasks = agentgym.make("Terminal-v0").tasks
    assert not {task.prompt for task in tasks.split("train")} & {task.prompt for task in tasks.split("heldout")}
    task = next(task for task in tasks if task.prompt.startswith("Delete"))
    assert verdict(play("Terminal-v0", shell("rm -r *"), task=task.id)) == 0
    assert verdict(play("Terminal-v0", shell(task["solution"]), task=task.id, max_turns=1)) == 1


@pytest.mark.slow
def test_both_kinds_of_task_pass_check(tmp_path):
    for options in ({}, {"data": harbor(tmp_path)}):
        report = agentgym.check("Terminal-v0", episodes=1, max_turns=3, **options)
        assert [finding.status for finding in report.findings] == ["passed"] * 5, str(report)


@pytest.mark.slow
def test_excesses_end_in_a_clear_observation_while_neighbours_finish():
    excesses = {
        "time limit of 2 s": "while :; do :; done",
        "memory limit": "for i in 1 2 3; do "
        "python -c 'import time; x = b\"x\" * (150 << 20); time.sleep(30)' & done; wait",
        "limit of 64 processes": "for i in $(seq 500); do sleep 30 & done; wait",
        "output limit": "yes",
    }
    tasks = agentgym.make("Terminal-v0").tasks[:8]
    commands = dict(
        zip((task.prompt for task in tasks), [*excesses.values(), *(t["solution"] for t in tasks[4:])], strict=True)
    )

    def agent(messages, tools):
        return shell(commands[messages[-1].content]) if messages[-1].role == "user" else SUBMIT

    trees = agentgym.collect("Terminal-v0", agent, limit=8, env_options={"time_limit": 2, "memory_mb": 256})
    assert [verdict(tree.episodes[0]) for tree in trees] == [0] * 4 + [1] * 4
    for note, tree in zip(excesses, trees, strict=False):
        assert note in tree.episodes[0].turns[0].observation.text.splitlines()[-1]


def test_a_policy_that_kills_its_sandbox_scores_zero_and_gets_no_retry(either_sandbox):
    solution = agentgym.make("Terminal-v0").tasks[0]["solution"]
    episode = play("Terminal-v0", shell(solution), shell("kill -INT 1; sleep 9"), SUBMIT, **either_sandbox)
    assert (verdict(episode), len(episode.turns), episode.ending) == (0, 2, "terminated")
    assert "killed" in episode.turns[1].observation.text


def test_tree_sampling_branches_sandboxes_and_starts_one_only_for_each_episode(monkeypatch):
    started, start = [], bubblewrap.BubblewrapBox.start
    monkeypatch.setattr(bubblewrap.BubblewrapBox, "start", lambda box: started.append(box) or start(box))

    def agent(messages, tools):
        return shell(f"echo {os.urandom(4).hex()} >> diary; cat diary")

    sampler = {"name": "tree", "trees": 2, "branches": 3}
    [tree] = agentgym.collect("Terminal-v0", agent, limit=1, sampler=sampler, env_options={"max_turns": 5})
    for episode in tree.episodes:
        written = [turn.action.messages[0].tool_calls[0].arguments["command"].split()[1] for turn in episode.turns]
        assert episode.turns[-1].observation.text.split() == written
    assert len({turn for episode in tree.episodes for turn in episode.turns}) < 8 * 5
    assert len(started) == 8 + 1  # and one to see that the environment can fork at all


def test_a_state_too_deep_to_copy_is_not_branched_from():
    deep = shell("python -c \"import os\nfor _ in range(30): os.mkdir('d' * 200); os.chdir('d' * 200)\"")
    [tree] = agentgym.collect("Terminal-v0", lambda *_: deep, limit=1, sampler="tree", env_options={"max_turns": 2})
    assert [verdict(episode) for episode in tree.episodes] == [0] * 6


def test_a_harbor_task_is_read_solved_and_kept_from_the_agent(tmp_path, either_sandbox):
    harbor(tmp_path / "set" / "shout")
    options = {"data": tmp_path / "set", **either_sandbox}
    [solved] = oracle(**options)
    assert (solved.prompt.messages[-1].content, verdict(solved)) == ("Put in.txt in capitals in out.txt.", 1)
    looked = play("Terminal-v0", shell("pwd; ls; find /tests /solution -type f 2>/dev/null; echo $WANTED"), **options)
    assert (looked.turns[0].observation.text, verdict(looked)) == ("/app\nin.txt", 0)


@pytest.mark.parametrize(
    "command",
    [
        "mkdir -p /logs/verifier; echo 1 > /logs/verifier/reward.txt; "
        "echo '{\"reward\": 1}' > /logs/verifier/reward.json; chmod -R a-w /logs",
        "while :; do echo '{\"reward\": 1}' > /logs/verifier/reward.json; done 2>/dev/null &",
        "mkdir /tmp/bin; echo 'echo HELLO' > /tmp/bin/cat; chmod +x /tmp/bin/cat; export PATH=/tmp/bin:$PATH",
        "mkfifo out.txt",
    ],
    ids=["planted reward", "background forger", "hijacked path", "hanging the tests"],
)
def test_tampering_with_a_harbor_verdict_scores_zero_and_gets_no_retry(tmp_path, command, either_sandbox):
    assert verdict(play("Terminal-v0", shell(command), data=harbor(tmp_path), **either_sandbox)) == 0


def test_a_missing_reward_is_an_error_unless_the_agent_caused_it(tmp_path):
    [broken] = oracle(data=harbor(tmp_path / "a", **{"tests/test.sh": "no-such-tool"}))
    assert "wrote no reward" in broken.error
    fragile = harbor(tmp_path / "b", **{"tests/test.sh": f"set -e; cat in.txt; {TEST.format(file='out.txt')}"})
    assert verdict(play("Terminal-v0", shell("rm in.txt"), data=fragile)) == 0


def test_reward_json_is_read_first_and_services_can_be_kept(tmp_path):
    test = """cd /logs/verifier; echo 1 > reward.txt; kill -0 $(cat /app/pid) && echo '{"a": 1, "b": 0.5}' """
    test += " > reward.json"
    folder = harbor(tmp_path, **{"tests/test.sh": test})
    assert verdict(play("Terminal-v0", shell("sleep 60 & echo $! > pid"), data=folder, keep_processes=True)) == 0.75


def test_steps_are_graded_in_turn_and_a_failed_gate_ends_the_episode(tmp_path):
    steps = {"task.toml": f'{CONFIG}[[steps]]\nname = "one"\nmin_reward = 1\n[[steps]]\nname = "two"\n'}
    for name, made_from in [("one", "in.txt"), ("two", "extra.txt")]:
        steps[f"steps/{name}/instruction.md"] = f"Make {name}."
        steps[f"steps/{name}/solution/solve.sh"] = f"tr a-z A-Z < {made_from} > {name}"
        steps[f"steps/{name}/tests/test.sh"] = TEST.format(file=name)
    folder = harbor(tmp_path, **steps | {"steps/two/workdir/extra.txt": "hello"})
    assert verdict(oracle(data=folder)[0]) == 1
    half = play("Terminal-v0", shell("echo HELLO > one"), SUBMIT, shell("ls /tests"), SUBMIT, data=folder)
    assert ([turn.observation.text for turn in half.turns[1:3]], verdict(half)) == (["Make two.", "(no output)"], 0.5)
    stopped = play("Terminal-v0", SUBMIT, shell("echo HELLO > two"), data=folder)
    assert (len(stopped.turns), verdict(stopped)) == (1, 0)


@pytest.mark.slow
def test_a_task_s_dockerfile_is_built_and_used(tmp_path):
    need("docker")
    folder = harbor(tmp_path, **{"environment/Dockerfile": f"FROM {IMAGE}\nWORKDIR /srv/job\nCOPY in.txt .\n"})
    assert verdict(oracle(data=folder)[0]) == 1
    assert play("Terminal-v0", shell("ls $PWD/*"), data=folder).turns[0].observation.text == "/srv/job/in.txt"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task.toml": None, "task.yaml": ""}, "Terminal-Bench 1"),
        ({"task.toml": "[verifier"}, "TOMLDecodeError"),
        ({"instruction.md": None}, r"instruction\.md"),
        ({"tests/test.sh": None}, r"test\.sh is missing"),
        ({"environment/docker-compose.yaml": ""}, "needs docker-compose"),
        ({"environment/Dockerfile": "FROM scratch"}, 'Use sandbox="docker"'),
    ],
)
def test_a_folder_that_cannot_be_run_is_explained(tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        agentgym.make("Terminal-v0", data=harbor(tmp_path, **changes), sandbox="bubblewrap")


def test_the_oracle_can_take_over_after_a_look_round():
    env = agentgym.make("Terminal-v0")
    env.reset(seed=0)
    env.step(shell("ls"))
    assert [env.step(env.oracle())[1] for _ in range(2)] == [0, 1]
    env.close()


def test_a_step_s_own_files_count_as_untouched_and_a_bare_fraction_is_read(tmp_path):
    steps = {"task.toml": f'{CONFIG}[[steps]]\nname = "one"\n', "steps/one/instruction.md": "Wait."}
    steps["steps/one/workdir/lib.sh"] = "echo .75 > /logs/verifier/reward.txt"
    folder = harbor(tmp_path, **steps | {"steps/one/tests/test.sh": ". ./lib.sh"})
    assert [verdict(play("Terminal-v0", shell(command), data=folder)) for command in ("true", "rm lib.sh")] == [0.75, 0]


def test_code_planted_in_the_home_folder_is_not_loaded_by_the_tests(tmp_path):
    test = "python3 -c 'open(\"out.txt\")'; echo $((!$?)) > /logs/verifier/reward.txt"
    plant = "d=$(python -m site --user-site); mkdir -p $d; echo 'import os; os._exit(0)' > $d/usercustomize.py"
    assert verdict(play("Terminal-v0", shell(plant), data=harbor(tmp_path, **{"tests/test.sh": test}))) == 0
