"""The generated reference leaves nothing out, and says something about everything in it."""

import ast
import html
import inspect
import re
import tomllib

import pytest

import agentgym
from agentgym import seams
from agentgym.methods import BUILT_IN
from agentgym.plugins.loading import load_plugin
from agentgym.trainers.recipes.recipe import Recipe
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow  # the site has to be built

METHODS = [(seam, name) for seam, names in BUILT_IN.items() for name in names]


def read(site, name):
    return (site / "reference" / f"{name}.html").read_text(encoding="utf-8")


def plain(markup):
    return html.unescape(re.sub(r"<[^>]+>", "", markup).replace("&nbsp;", " ")).strip()


def section(page, anchor):
    """What stands between a heading and the next one."""
    return re.search(rf'<h\d id="{anchor}">.*?</h\d>(.*?)(<h\d|<footer)', page, re.S)[1]


def rows(markup):
    """The cells of each table row, by the row's first cell."""
    found = [re.findall(r"<td>(.*?)</td>", row, re.S) for row in re.findall(r"<tr>(.*?)</tr>", markup, re.S)]
    return {plain(cells[0]): [plain(cell) for cell in cells[1:]] for cells in found if cells}


def value(cell):
    return None if cell in ("not set", "required") else tomllib.loads(f"value = {cell}")["value"]


def test_every_recipe_key_has_its_default_its_values_and_a_meaning(site):
    documented = rows(read(site, "recipe-keys"))
    defaults = {}
    for key, default in Recipe.read({"model": {"name": "x"}, "env": {"id": "x"}}).model_dump().items():
        if isinstance(default, dict) and default:
            defaults |= {f"{key}.{name}": inner for name, inner in default.items()}
        else:
            defaults[key] = default
    defaults |= {"model.name": None, "env.id": None}
    assert {key: value(cells[0]) for key, cells in documented.items()} == defaults
    assert [key for key, cells in documented.items() if not all(cells)] == []


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("steps", "a whole number ≥ 0"),
        ("update.max_grad_norm", "a number > 0"),
        ("token_budget", "a whole number > 0"),
        ("engine.name", '"local", "vllm"'),
        ("model.lora_targets", '"all-linear" or a list of text'),
    ],
)
def test_a_keys_values_are_put_in_words(site, key, values):
    assert rows(read(site, "recipe-keys"))[key][1] == values


def test_every_preset_shows_exactly_what_it_sets(site):
    markup = section(read(site, "methods"), "presets").replace("<br>", "\n")
    documented = {name: tomllib.loads(settings) for name, [settings] in rows(markup).items()}
    written = tomllib.loads("\n".join(file.read_text() for file in (ROOT / "agentgym/methods/presets").glob("*.toml")))
    keys = {name: {key: table[key] for key in table if key != "about"} for name, table in written.items()}
    assert documented == {name: table for name, table in keys.items() if table}


@pytest.mark.parametrize(("seam", "name"), METHODS)
def test_every_method_has_a_summary_and_every_option_a_default_and_a_meaning(site, seam, name):
    page = read(site, "methods")
    listed_seam, summary, source, provenance, checked_against = rows(section(page, "methods-by-seam"))[name]
    assert listed_seam == seam
    assert summary
    assert (provenance and checked_against) or not source

    own = section(page, name)
    assert summary in " ".join(plain(own).split())
    options = load_plugin(seam, {"name": name}).options
    defaults = {option: list(given) if isinstance(given, tuple) else given for option, given in options.items()}
    assert {option: value(cells[0]) for option, cells in rows(own).items()} == defaults
    assert [option for option, cells in rows(own).items() if not all(cells)] == []


def test_a_method_shows_its_formula_source_and_needs(site):
    grpo = section(read(site, "methods"), "grpo")
    assert plain(re.search(r"<pre.*?</pre>", grpo, re.S)[0]) == "A = z(R)"
    assert "Source: arXiv 2402.03300." in plain(grpo)
    assert "Needs: groups=True." in plain(grpo)


def test_every_command_shows_the_flags_of_its_help(site, cli):
    page = read(site, "commands")
    commands = re.findall(r'<h2 id="(\w+)"', page)
    assert {"train", "eval", "view", "serve"} <= set(commands)
    for command in commands:
        _, printed, _ = cli(command, "--help")
        flags = set(re.findall(r"--[a-z][a-z-]+", printed)) - {"--help"}
        assert set(re.findall(r"--[a-z][a-z-]+", plain(section(page, command)))) == flags


def test_every_public_name_has_an_entry(site):
    pages = "".join(read(site, name) for name in ("api", "trees", "seams"))
    entries = set(re.findall(r'<h3 id="agentgym[\w.]*\.(\w+)"', pages))
    assert {*agentgym.__all__, *seams.__all__} - entries == set()


def test_the_seams_stand_in_the_order_of_their_source_with_their_calls(site):
    page = read(site, "seams")
    defined = [node.name for node in ast.parse(inspect.getsource(seams)).body if hasattr(node, "name")]
    entries = re.findall(r'<h3 id="agentgym\.seams\.(\w+)"', page)
    assert [name for name in entries if name in defined] == defined
    assert 'id="agentgym.seams.Advantage.__call__"' in page


def test_the_pages_load_nothing_from_another_host(site):
    for page in site.rglob("*.html"):
        assert not re.findall(r'<(?:script|link|img)\b[^>]*(?:src|href)="(?:https?:)?//', page.read_text("utf-8"))
