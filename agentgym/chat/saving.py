"""Saves a tokenizer whose chat template gives the prompts that its model was trained on, and reads that record back."""

import copy
import json
from pathlib import Path
from typing import Any

from agentgym.chat.template import Template, after_prelude

_RECORD_KEY = "agentgym"  # in tokenizer_config.json


def save_tokenizer(template: Template, tool_format: str, folder: Path) -> None:
    """A template that was used as it is stays as it is, since other libraries recognise a model by its template."""
    sources = template.sources
    prelude = template.prelude
    if tool_format == "compact":
        sources = {"default": sources["default"]}
        prelude = _compact_prelude(template)
    options = json.loads(json.dumps(template.options, default=str))
    defaults = "".join(_default(name, value) for name, value in options.items() if name.isidentifier())
    saved = {name: after_prelude(defaults + prelude, source) for name, source in sources.items()}
    tokenizer = copy.copy(template.tokenizer)
    tokenizer.chat_template = saved if len(saved) > 1 else saved["default"]
    record = {"tool_format": tool_format, "template_options": options}
    tokenizer.init_kwargs = tokenizer.init_kwargs | {_RECORD_KEY: record}
    tokenizer.save_pretrained(folder)


def training_record(tokenizer: Any) -> dict[str, Any]:
    """The `tool_format` and `template_options` that a model was trained with. It is empty if we did not save it."""
    return dict(tokenizer.init_kwargs.get(_RECORD_KEY) or {})


def saved_by_first_release(tokenizer: Any) -> bool:
    """Whether a tokenizer is in the `model` folder of a run or a checkpoint, and yet has no record."""
    folder = Path(tokenizer.name_or_path).resolve()
    if training_record(tokenizer) or not tokenizer.name_or_path or folder.name != "model":
        return False
    above = folder.parent
    in_checkpoint = (above / "state.json").is_file() and above.parent.name == "checkpoints"
    return in_checkpoint or ((above / "config.json").is_file() and (above / "metrics.jsonl").is_file())


def _default(name: str, value: Any) -> str:
    """Jinja that gives a variable a value unless the caller does. It reads plain data as Python writes it."""
    return f"{{%- set {name} = {name} if {name} is defined else {value!r} %}}\n"


def _compact_prelude(template: Template) -> str:
    abilities = {
        "agentgym_system_role": template.has_system_role,
        "agentgym_late_system_role": template.has_late_system_role,
        "agentgym_wants_parts": template.wants_parts,
    }
    settings = "".join(f"{{%- set {name} = {value} %}}\n" for name, value in abilities.items())
    return settings + (Path(__file__).parent / "formats" / "compact.jinja").read_text(encoding="utf-8")
