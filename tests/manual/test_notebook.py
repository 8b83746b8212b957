"""The tutorial's notebook does what its page does, and runs in a real kernel, where an event loop is running."""

import json
import re
import shlex

import pytest

from tests.support.paths import ROOT

NOTEBOOK = ROOT / "docs" / "tutorial.ipynb"
PAGE = (ROOT / "docs" / "tutorial.md").read_text()

# The first cell of the test's copy. It shortens the run, and types for the person who plays.
PREPARE = """
import asyncio, functools, agentgym
asyncio.get_running_loop()
agentgym.train = functools.partial(agentgym.train, steps=1, tasks_per_step=1, eval={"tasks": 1})
agentgym.evaluate = functools.partial(agentgym.evaluate, limit=4)
typed = iter(['stock("brass bolts")', "874"])
get_ipython().kernel.raw_input = lambda prompt: next(typed)
"""


def stored_cells(kind):
    return [cell for cell in json.loads(NOTEBOOK.read_text())["cells"] if cell["cell_type"] == kind]


def sources(kind):
    return ["".join(cell["source"]) for cell in stored_cells(kind)]


def command_of(source):
    """The command that a cell stands for, if its first line names one."""
    first_line = source.splitlines()[0]
    return first_line.removeprefix("# ") if first_line.startswith("# agentgym ") else None


def test_it_has_the_headings_the_code_and_the_commands_of_the_page():
    headings = re.compile(r"^#+ .*", re.M)
    assert headings.findall("\n".join(sources("markdown"))) == headings.findall(PAGE)

    expected = []
    for language, file, code in re.findall(r"^```(\w+)(?: file=(\S+))?\n(.*?)\n```", PAGE, re.M | re.S):
        if file:
            expected.append(f"%%writefile {file}\n{code}")
        elif language == "python":
            expected.append(code)
        elif language == "bash":
            expected += code.splitlines()
    assert [command_of(source) or source for source in sources("code")] == expected


def test_each_call_has_the_arguments_of_its_command():
    for source in filter(command_of, sources("code")):
        _, name, *arguments = shlex.split(command_of(source))
        call = source.splitlines()[-1]
        assert f"agentgym.{name}" in call
        values = [argument.removeprefix("rollout.") for argument in arguments if not argument.startswith("--")]
        given = re.findall(r'"(.*?)"|(\w+=[\d.]+)', call)
        assert sorted(text or setting for text, setting in given) == sorted(values)


def test_it_stores_no_outputs():
    for cell in stored_cells("code"):
        assert (cell["outputs"], cell["execution_count"]) == ([], None)


@pytest.mark.slow
def test_it_runs_in_a_kernel(tiny_model, tmp_path, monkeypatch):
    import nbclient
    import nbformat

    for variable in ("JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR", "IPYTHONDIR"):  # so that none of your settings count
        monkeypatch.setenv(variable, str(tmp_path / "jupyter"))
    text = NOTEBOOK.read_text().replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny_model)
    notebook = nbformat.reads(text, as_version=4)
    nbformat.validate(notebook)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(PREPARE))

    nbclient.NotebookClient(notebook, timeout=300, resources={"metadata": {"path": str(tmp_path)}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = "".join(output.get("text") or output["data"].get("text/plain", "") for output in outputs)
    [report] = re.findall(r"^```text\n(passed .*?)^```", PAGE, re.M | re.S)
    assert report in shown
    assert "success, reward 1" in shown
    assert "After training" in shown
    assert "'difference'" in shown
    assert (tmp_path / "warehouse.html").is_file()
