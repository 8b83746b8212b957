"""The MkDocs hook that writes the reference of recipe keys, methods and commands from the source.

Each of those pages has a head that is written by hand, and then the line `PLACEHOLDER`, which is replaced here.
The other reference pages are filled by mkdocstrings.
"""

import dataclasses
import functools
import inspect
import json
import re
from pathlib import Path

import griffe
import pydantic
import typer.main

from agentgym.base.settings import Settings
from agentgym.cli.main import app
from agentgym.methods import BUILT_IN
from agentgym.plugins.catalogue import list_methods
from agentgym.plugins.loading import find_plugin, load_plugin, option_parameters
from agentgym.seams import ModelOption, Needs, Nested
from agentgym.trainers.recipes.files import presets
from agentgym.trainers.recipes.recipe import PluginChoice, Recipe

PLACEHOLDER = "*`make docs` writes the rest of this page from the source.*"
ROOT = Path(__file__).parents[2]


def on_page_markdown(markdown, page, **_):
    """MkDocs calls this with the text of each page, and builds the text that it returns."""
    path = page.file.src_uri
    writers = {
        "reference/recipe-keys.md": recipe_keys,
        "reference/methods.md": methods,
        "reference/commands.md": commands,
    }
    generated = "\n\n".join(writers[path]()) if path in writers else ""
    markdown = markdown.replace(PLACEHOLDER, generated)
    # The tests read what follows a block's language, as in "```python file=NAME". The page shows it as a title.
    return re.sub(r"^(```\w+) (?:file=)?(.+)$", r"\1 title='\2'", markdown, flags=re.MULTILINE)


# Recipe keys. This and the other writers yield one Markdown block at a time.


def recipe_keys():
    header = ["Key", "Default", "Values", "Meaning"]
    general = []
    plugins = []
    tables = {}
    for name, field in Recipe.model_fields.items():
        if name in BUILT_IN:
            plugins.append(plugin_key_row(name, field))
        elif inspect.isclass(field.annotation) and issubclass(field.annotation, Settings):
            tables[name] = field.annotation
        else:
            general.append(key_row(Recipe, name, key=name))

    yield "## The run"
    yield table(header, general)
    yield "## The method"
    yield (
        "Each of these keys chooses plug-ins by a built-in name or an import path, and a plug-in's other keys are its "
        "options. Where several can be chosen, each has a table under a label, and the label is the plug-in's name "
        "unless the table has a `name`."
    )
    yield table(header, plugins)
    for name, settings in tables.items():
        yield f"## {name}"
        yield inspect.getdoc(settings)
        yield table(header, [key_row(settings, key, key=f"{name}.{key}") for key in settings.model_fields])


def key_row(settings, name, key):
    field = settings.model_fields[name]
    default = "required" if field.is_required() else default_cell(field.get_default(call_default_factory=True))
    return [f"`{key}`", default, allowed_values(field.rebuild_annotation()), field_docstring(settings, name)]


def plugin_key_row(seam, field):
    names = ", ".join(map(method_link, BUILT_IN[seam]))
    meaning = field_docstring(Recipe, seam)
    if field.annotation is PluginChoice:
        return [f"`{seam}.name`", default_cell(field.default.name), f"one of {names}", meaning]
    if field.default is None:
        return [f"`{seam}`", default_cell(None), f"one of {names}", meaning]
    return [f"`{seam}`", default_cell({}), f"any of {names}", meaning]


def field_docstring(settings, name):
    """The string under a field. Python does not keep it, so it is read from the source."""
    module = settings.__module__.removeprefix("agentgym.")
    docstring = package_source()[f"{module}.{settings.__name__}.{name}"].docstring
    return docstring.value if docstring else ""


@functools.cache
def package_source():
    return griffe.load("agentgym", search_paths=[ROOT])


# Presets and methods.


def methods():
    yield "## Presets"
    yield "A preset sets the keys below. The method's other keys keep their [defaults](recipe-keys.md#the-method)."
    yield table(["Preset", "What it sets"], [preset_row(name, keys) for name, keys in presets().items()])

    yield "## Methods that are no single plug-in"
    others = [method for method in list_methods() if not method["seam"]]
    columns = ("summary", "source", "provenance", "uses")
    rows = [[f"`{method['name']}`", *(method[column] or "" for column in columns)] for method in others]
    yield table(["Name", "Summary", "Source", "Provenance", "Played with"], rows)

    yield "## Methods by seam"
    rows = [method_row(seam, name) for seam, names in BUILT_IN.items() for name in names]
    yield table(["Name", "Seam", "Summary", "Source", "Provenance", "Checked against"], rows)

    for seam, names in BUILT_IN.items():
        yield f"## {seam}"
        for name in names:
            yield from method_section(seam, name)


def preset_row(name, keys):
    settings = []
    for key, value in dotted(keys).items():
        setting = f"`{key} = {json.dumps(value)}`"
        seam, _, rest = key.partition(".")
        # A plug-in is named by the value in `advantage = "rloo"`, and by the key in `auxiliary.kl.weight = 0.01`.
        method = value if rest in ("", "name") else rest.partition(".")[0]
        settings.append(f"[{setting}](#{method})" if method in BUILT_IN.get(seam, ()) else setting)
    return [f"`{name}`", "<br>".join(settings)]


def dotted(keys, prefix=""):
    """Nested tables as one table whose keys have dots."""
    flat = {}
    for key, value in keys.items():
        if isinstance(value, dict) and value:
            flat |= dotted(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def method_row(seam, name):
    text, _ = read_docstring(find_plugin(seam, name, seam))
    paragraphs = text.split("\n\n")

    def labelled(label):
        found = [paragraph for paragraph in paragraphs if paragraph.startswith(label)]
        return found[0].removeprefix(label).removesuffix(".") if found else ""

    origin = map(labelled, ("Source:", "Provenance:", "Checked against:"))
    return [method_link(name), f"`{seam}`", paragraphs[0], *origin]


def method_section(seam, name):
    target = find_plugin(seam, name, seam)
    text, meanings = read_docstring(target)
    yield f"### {name}"
    yield re.sub(r"^(Source|Provenance|Checked against|Where we differ):", r"**\1:**", text, flags=re.MULTILINE)

    needs = load_plugin(seam, {"name": name}).needs
    declared = [need_link(needs, field.name) for field in dataclasses.fields(Needs) if is_set(needs, field)]
    if declared:
        yield "**Needs:** " + ", ".join(declared) + "."

    rows = []
    for option, parameter in option_parameters(target).items():
        is_table = parameter.annotation in (Nested, ModelOption)
        values = "a name or a table" if is_table else allowed_values(parameter.annotation)
        rows.append([f"`{option}`", default_cell(parameter.default), values, meanings.get(option, "")])
    yield table(["Option", "Default", "Values", "Meaning"], rows) if rows else "It has no options."


def read_docstring(target):
    """A docstring's prose, and what its `Args` section says of each name."""
    prose = []
    meanings = {}
    for section in griffe.Docstring(target.__doc__ or "").parse("google", warnings=False):
        if section.kind is griffe.DocstringSectionKind.parameters:
            meanings = {parameter.name: parameter.description for parameter in section.value}
        elif section.kind is griffe.DocstringSectionKind.text:
            prose.append(section.value)
        else:
            raise ValueError(f"The reference cannot show the {section.kind.value} section of {target.__name__}.")
    return "\n\n".join(prose), meanings


def is_set(needs, field):
    return getattr(needs, field.name) != field.default


def need_link(needs, name):
    value = getattr(needs, name)
    shown = f"{name}={value!r}" if isinstance(value, int | str) else name  # a callback has no value to show
    return f"[`{shown}`](seams.md#agentgym.seams.Needs.{name})"


def method_link(name):
    return f"[`{name}`](methods.md#{name})"


# Commands.


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        usage = ["agentgym", name]
        rows = []
        for parameter in command.params:
            if parameter.param_type_name == "argument":
                label = parameter.metavar or parameter.name.upper()
                if parameter.nargs == -1 and not label.endswith("..."):
                    label += "..."
                usage.append(label)
            else:
                label = " / ".join([*parameter.opts, *parameter.secondary_opts])
            default = "required" if parameter.required else default_cell(parameter.default)
            rows.append([f"`{label}`", default, parameter.help or ""])
        if any(parameter.param_type_name == "option" for parameter in command.params):
            usage.append("[OPTIONS]")

        yield f"## {name}"
        yield command.help
        yield f"```text\n{' '.join(usage)}\n```"
        if rows:
            yield table(["Argument", "Default", "Meaning"], rows)


# Tables and their cells.


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(" ".join(cell.split()) for cell in line) + " |" for line in lines)


def default_cell(value):
    """A default as a recipe would write it. TOML has no None, so that is shown as a key that is not set."""
    return "not set" if value is None else f"`{json.dumps(value)}`"


def allowed_values(annotation):
    """What a type allows, in words."""
    return describe_schema(pydantic.TypeAdapter(annotation).json_schema())


def describe_schema(schema):
    if "anyOf" in schema:
        return " or ".join(describe_schema(choice) for choice in schema["anyOf"] if choice.get("type") != "null")
    if "const" in schema:
        return default_cell(schema["const"])
    if "enum" in schema:
        return ", ".join(map(default_cell, schema["enum"]))
    if "prefixItems" in schema:
        return f"a list of {', then '.join(map(describe_schema, schema['prefixItems']))}"
    if schema["type"] == "array":
        return f"a list of {describe_schema(schema['items'])}"
    kinds = {
        "boolean": "`true`, `false`",
        "integer": "a whole number",
        "number": "a number",
        "object": "a table",
        "string": "text",
    }
    signs = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
    bounds = " and ".join(f"{sign}&nbsp;{schema[keyword]:g}" for keyword, sign in signs.items() if keyword in schema)
    return f"{kinds[schema['type']]} {bounds}".strip()
