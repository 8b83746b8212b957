"""Each template, as a newcomer meets it: written by the installed wheel, tested, installed and trained on."""

import compileall
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import agentgym
from agentgym.projects.writing import TEMPLATES
from tests.support.chat_server import chat_server, completion
from tests.support.paths import ROOT

ONE_SMALL_STEP = {
    "steps": 1,
    "tasks_per_step": 1,
    "sampler.samples": 2,
    "eval.tasks": 0,
    "rollout.max_turn_tokens": 4,
    "warm_start.steps": 1,
    "warm_start.tasks_per_step": 1,
    "auxiliary.entropy.weight": 0.01,  # a random model earns nothing, so only this gives it a gradient
}


def run(*command, cwd):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    variables |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def assert_took_a_step(metrics):
    assert metrics["step"] == 1
    assert metrics["errors"] == 0
    assert metrics["update_skipped"] == 0
    assert metrics["grad_norm"] > 0


@pytest.fixture(autouse=True)
def forget_the_project():
    """Every project here is named "shop"."""
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "shop"]:
        del sys.modules[name]


@pytest.fixture
def new_project(cli, tmp_path, monkeypatch):
    """Writes a project in this process, and goes into its folder."""

    def write(template):
        assert cli("init", tmp_path / "shop", "--template", template)[0] == 0
        monkeypatch.chdir(tmp_path / "shop")

    return write


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    """The programs of a new environment that has agentgym from its wheel, and borrows other packages from this one."""
    folder = tmp_path_factory.mktemp("installed")
    python = folder / "venv" / "bin" / "python"
    venv.create(folder / "venv", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-compile", "hatchling", cwd=folder)
    run(python, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=ROOT)
    [wheel] = folder.glob("agentgym-*.whl")
    run(*pip, "install", "--no-compile", "--no-deps", wheel, cwd=folder)
    [packages] = folder.glob("venv/lib/*/site-packages")
    compileall.compile_dir(packages / "agentgym" / "projects", quiet=True)  # as pip would have
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # whose own .pth files are not read
    return python.parent


@pytest.mark.slow
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_project_from_the_wheel_passes_its_tests_and_trains(
    template, tools, sandboxed, tiny_model, tmp_path, monkeypatch
):
    run(tools / "agentgym", "init", "shop", "--template", template, cwd=tmp_path)
    project = tmp_path / "shop"
    assert (project / ".gitignore").is_file()
    assert not list(project.rglob("__pycache__"))
    tested = run(tools / "python", "-m", "pytest", "-v", "--basetemp", tmp_path / "inner", cwd=project)
    assert "test_the_environment_passes_its_check PASSED" in tested  # which is the strict check

    monkeypatch.chdir(project)
    assert_took_a_step(agentgym.train("recipe.toml", ONE_SMALL_STEP, model=tiny_model).metrics[-1])


@pytest.mark.slow
def test_a_project_may_have_the_name_of_its_test_file(cli, tmp_path):
    assert cli("init", tmp_path / "test-env")[0] == 0
    run(sys.executable, "-m", "pytest", "-k", "test_the_reward", cwd=tmp_path / "test-env")


@pytest.mark.slow
def test_an_installed_project_is_found_by_its_id_and_brings_no_other_package(tools, tmp_path):
    run(tools / "agentgym", "init", "records", "--template", "sql", cwd=tmp_path)
    run(tools / "python", "-m", "pip", "install", "--no-index", "--no-build-isolation", "./records", cwd=tmp_path)
    shutil.rmtree(tmp_path / "records")
    [installed] = tools.parent.glob("lib/*/site-packages/records-*.dist-info/METADATA")
    assert "Requires-Dist" not in installed.read_text()
    assert "passed  oracle" in run(tools / "agentgym", "check", "Records-v0", "--strict", "--episodes", 1, cwd=tmp_path)


@pytest.mark.slow
def test_a_model_takes_the_customers_place_as_the_readme_says(new_project, cli, tiny_model):
    new_project("conversation")
    [block] = re.findall(r"^```sh\n(agentgym train .*?)^```", Path("README.md").read_text(), re.M | re.S)
    [with_an_endpoint] = [line for line in block.splitlines() if "localhost" in line]
    small = [f"{key}={value}" for key, value in ONE_SMALL_STEP.items()]
    with chat_server(lambda body: completion("Never mind. ###STOP###")) as server:
        _, *arguments = shlex.split(with_an_endpoint.replace("http://localhost:8000/v1", server.url))
        status, printed, error = cli(*arguments, *small, f"model={tiny_model}", "warm_start.steps=0")
    assert status == 0, printed + error
    assert server.bodies[0]["messages"][0]["content"].startswith("You are booking a table")

    [evaluation] = [line for line in block.splitlines() if " eval " in line]
    with chat_server(lambda body: completion("Never mind. ###STOP###")) as server:
        endpoint = f"customer.name={server.url} --models customer.model=any"
        evaluation = evaluation.replace("customer=Qwen/Qwen3-8B", endpoint).replace("runs/first/model", "oracle")
        _, *arguments = shlex.split(evaluation)
        status, printed, error = cli(*arguments, "--limit", 1)
    assert status == 0, printed + error
    assert len(server.bodies) == 1


@pytest.mark.slow
def test_the_commands_of_the_readme_run(new_project, cli, tiny_model, monkeypatch):
    new_project("tools")
    monkeypatch.setattr("sys.stdin", io.StringIO("/oracle\n" * 3))
    small = [f"{key}={value}" for key, value in (ONE_SMALL_STEP | {"model": tiny_model}).items()]
    extra = {"train": small, "eval": ["--limit", 2], "check": ["--episodes", 1]}
    printed = {}
    for block in re.findall(r"^```bash\n(.*?)^```", Path("README.md").read_text(), re.M | re.S):
        for line in block.splitlines():
            _, *arguments = shlex.split(line)
            status, printed[line], error = cli(*arguments, *extra.get(arguments[0], []))
            assert status == 0, printed[line] + error
    assert "success, reward 1" in printed["agentgym play shop:Shop-v0"]
    assert "100.0%" in printed["agentgym eval suite.toml --agent oracle"]
    assert Path("runs/first.html").is_file()


@pytest.mark.long
@pytest.mark.parametrize("template", TEMPLATES)
def test_each_recipe_takes_a_step_on_its_real_model(template, new_project, cli, small_model, sandboxed):
    new_project(template)
    status, report, _ = cli("check", "shop:Shop-v0", "--strict")
    assert status == 0, report
    assert_took_a_step(agentgym.train("recipe.toml", steps=1).metrics[-1])
