"""What `agentgym init` writes, and the names and folders that it refuses."""

import shlex
import sys
import tomllib
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "corner_shop"]:
        del sys.modules[name]


def everything():
    return {path.as_posix(): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_the_commands_that_it_prints_work_with_nothing_installed(cli, monkeypatch):
    _, printed, _ = cli("init", "Corner Shop")
    [_, folder], [_, *check] = [shlex.split(line) for line in printed.splitlines() if line.startswith("  ")]
    monkeypatch.chdir(folder)
    status, report, _ = cli(*check, "--strict", "--episodes", 1)
    assert status == 0, report
    assert "passed  oracle" in report


def test_a_command_from_the_folder_above_says_where_to_run_it(cli):
    cli("init", "corner_shop")
    status, _, error = cli("eval", "corner_shop/suite.toml", "--agent", "oracle")
    assert status == 2
    assert "run the command inside it, or install the project" in error


@pytest.mark.parametrize("template", ["tools", "sql", "conversation", "sandbox"])
def test_a_project_has_its_own_name_throughout_and_requires_no_package(cli, template):
    assert cli("init", "shop", "--template", template)[0] == 0
    files = {path: content for path, content in everything().items() if content}
    expected = [".gitignore", "README.md", "recipe.toml", "suite.toml", "shop/tasks.jsonl", "tests/test_env.py"]
    assert {f"shop/{name}" for name in expected} <= set(files)
    for placeholder in ("my_project", "my-project", "MyProject"):
        assert placeholder not in str(files)

    settings = tomllib.loads(files["shop/pyproject.toml"].decode())
    assert settings["project"]["dependencies"] == []
    assert "optional-dependencies" not in settings["project"]
    assert settings["build-system"]["requires"] == ["hatchling"]


@pytest.mark.parametrize(
    ("name", "distribution", "module", "id"),
    [
        ("My-Shop", "my-shop", "my_shop", "MyShop-v0"),
        ("SQLAgent", "sqlagent", "sqlagent", "SQLAgent-v0"),
        ("work/2027/shop.v2/", "shop-v2", "shop_v2", "ShopV2-v0"),
        ("café", "cafe", "cafe", "Cafe-v0"),
        ("_my_project_2", "my-project-2", "my_project_2", "MyProject2-v0"),
    ],
)
def test_an_awkward_name_is_spelt_as_each_tool_needs(cli, name, distribution, module, id):
    assert cli("init", name)[0] == 0
    project = tomllib.loads(Path(name, "pyproject.toml").read_text())["project"]
    assert project["name"] == distribution
    assert project["entry-points"] == {"agentgym.envs": {module: module}}
    assert f'"{id}"' in Path(name, module, "__init__.py").read_text()


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["2048"], 'cannot start with a digit. Choose another name, such as "my-2048".'),
        (["Class"], "class is a keyword"),
        (["json"], "already a module named json"),
        (["test"], "already a module named test"),
        (["AgentGym"], "already a module named agentgym"),
        (["tests"], "uses a folder named tests"),
        (["Markdown_It_Py"], "for the package markdown-it-py"),  # rich installs it, as the module markdown_it
        (["alfworld"], "alfworld"),  # an extra, which need not be installed
        (["sudoku"], "already an environment Sudoku-v"),
        (["仓库"], "only the letters a to z"),
        (["c++"], "only the letters a to z"),
        (["_"], "only the letters a to z"),
        (["~no-such-user/shop"], "There is no home folder ~no-such-user"),
        ([""], "The name is empty"),
        (["shop", "--template", "sqlite"], 'Did you mean "sql"?'),
    ],
)
def test_what_cannot_work_is_refused_and_nothing_is_written(cli, arguments, reason):
    status, _, error = cli("init", *arguments)
    assert status == 2
    assert reason in error
    assert everything() == {}


def test_a_dot_fills_the_working_folder_and_keeps_what_it_had(cli, monkeypatch):
    Path("shop/.venv").mkdir(parents=True)
    Path("shop/notes.txt").write_text("mine")
    monkeypatch.chdir("shop")
    status, printed, _ = cli("init", ".")
    assert status == 0
    assert "cd " not in printed
    assert Path("shop/env.py").is_file()
    assert Path("notes.txt").read_text() == "mine"


def test_an_empty_folder_on_the_import_path_is_not_taken_for_a_module(cli, monkeypatch, tmp_path):
    Path("shop").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert cli("init", "shop")[0] == 0


@pytest.mark.parametrize("own", ["README.md", "tests/test_mine.py", "shop/mine.py"])
def test_nothing_is_written_over_or_among_what_is_there(cli, own):
    file = Path("shop", own)
    file.parent.mkdir(parents=True)
    file.write_text("mine")
    before = everything()
    status, _, error = cli("init", "shop")
    assert status == 2
    assert f"shop already has {Path(own).parts[0]}, so nothing was written" in error
    assert everything() == before


def test_nothing_is_written_through_a_broken_link(cli, tmp_path):
    Path("shop").mkdir()
    Path("shop/recipe.toml").symlink_to(tmp_path / "elsewhere.toml")
    assert "already has recipe.toml" in cli("init", "shop")[2]
    assert not Path("elsewhere.toml").exists()


def test_a_file_in_place_of_the_folder_is_kept(cli):
    Path("shop").write_text("mine")
    status, _, error = cli("init", "shop")
    assert status == 2
    assert "cannot be written: Not a directory" in error
    assert everything() == {"shop": b"mine"}


def test_a_failure_half_way_leaves_nothing_behind(cli):
    too_long_for_a_folder = "x" * 300
    status, _, error = cli("init", f"new/folders/{too_long_for_a_folder}")
    assert status == 2
    assert "File name too long" in error
    assert everything() == {}
