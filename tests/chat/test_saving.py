"""A saved model gives plain transformers the prompt that it was trained on, and a stored run keeps its format."""

import json
import shutil

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import agentgym
from agentgym import Message, ToolCall
from agentgym.chat.chat import Chat
from agentgym.core.entries import native_entry
from agentgym.gym.tools import Tool
from tests.chat.test_chat import echo, play, tool_env
from tests.support import families, models


def search(query: str, limit: int = 3, tags: list[str] | None = None, order: str = "né"):
    """Look  it
    up."""


TOOLS = [Tool(echo).schema, Tool(search).schema]
CONVERSATION = [
    Message("system", "Be brief."),
    Message("user", "Try."),
    Message(
        "assistant", "Wait.", [ToolCall("echo", {"text": 'a "b"\né'}, "c0"), ToolCall("search", {"tags": ["x"]}, "c1")]
    ),
    Message("tool", "one", call_id="c0"),
    Message("tool", "two", call_id="c1"),
    Message("assistant", "Done."),
    Message("user", "Go."),
]
SMALL_RUN = {
    "env": "Lookup-v1",
    "tasks_per_step": 1,
    "sampler": {"name": "chain", "samples": 2},
    "rollout": {"max_turn_tokens": 2, "max_turns": 1},
    "eval": {"tasks": 0},
}


def reloaded(chat, folder):
    chat.save(folder)
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def plain_prompt(tokenizer, messages, tools, **options):
    entries = list(map(native_entry, messages))
    return tokenizer.apply_chat_template(entries, tools=tools, add_generation_prompt=True, tokenize=False, **options)


@pytest.mark.parametrize(
    ("template", "tool_format"),
    [("smollm2", "auto"), ("gemma", "auto"), ("qwen3", "compact"), ("deepseekv3_v5", "auto"), ("lfm2", "auto")],
)
def test_a_saved_template_renders_the_prompt_of_training(template, tool_format, tmp_path):
    chat = Chat(families.tokenizer(template), tool_format=tool_format)
    saved = reloaded(chat, tmp_path)
    late_system = [*CONVERSATION[:-1], Message("system", "Now this."), CONVERSATION[-1]]
    conversations = [CONVERSATION, CONVERSATION[1:], CONVERSATION[:2], CONVERSATION[:5]]
    for messages in conversations + [late_system] * (chat.tool_format == "compact"):
        assert plain_prompt(saved, messages, TOOLS) == chat.prompt(messages, TOOLS).text
    assert plain_prompt(saved, CONVERSATION[:2], None) == chat.prompt(CONVERSATION[:2], []).text


def test_a_saved_template_renders_the_later_turns_of_an_episode(tmp_path):
    tokenizer = families.tokenizer("smollm2")
    _, (_, second) = play(tokenizer, 'echo("hi")<|im_end|>', "x")
    call = Message("assistant", tool_calls=[ToolCall("echo", {"text": "hi"})])
    history = [Message("system", "Be brief."), Message("user", "Go."), call, Message("tool", "you said hi")]
    saved = reloaded(Chat(tokenizer), tmp_path)
    assert plain_prompt(saved, history, tool_env()().tools) == tokenizer.decode(second.tokens)


values = st.none() | st.booleans() | st.integers() | st.floats(0, 9) | st.text("a\"'é\n<", max_size=3)
schemas = st.recursive(
    st.sampled_from([{}, {"type": "string"}, {"type": ["integer", "null"]}, {"$ref": "#/$defs/Row"}, {"type": "array"}])
    | st.fixed_dictionaries({"enum": st.lists(values, max_size=2)}),
    lambda inner: (
        st.fixed_dictionaries({"type": st.just("array"), "items": inner | st.just(True)})
        | st.fixed_dictionaries({"anyOf": st.lists(inner, max_size=2)})
    ),
    max_leaves=3,
)
notes = st.fixed_dictionaries({}, optional={"description": st.text("a \n"), "default": values | st.lists(values)})


@pytest.fixture(scope="module")
def compact(tmp_path_factory):
    chat = Chat(families.tokenizer("smollm2"))
    return chat, reloaded(chat, tmp_path_factory.mktemp("compact"))


@pytest.mark.slow
@settings(max_examples=40)
@given(st.dictionaries(st.sampled_from(["items", "type", "x"]), st.builds(dict.__or__, schemas, notes)), st.booleans())
def test_a_saved_template_describes_any_schema_as_training_did(compact, properties, has_types):
    chat, saved = compact
    parameters = {"properties": properties} | ({"$defs": {"Row": {"title": "é"}}} if has_types else {})
    tools = [{"function": {"name": "f", "parameters": parameters}}, {"function": {"name": "g"}}]
    assert plain_prompt(saved, CONVERSATION[:2], tools) == chat.prompt(CONVERSATION[:2], tools).text


def test_a_template_that_was_used_as_it_is_is_saved_as_it_is(tmp_path):
    assert reloaded(Chat(families.tokenizer("qwen3")), tmp_path).chat_template == families.source("qwen3")


def test_template_options_are_saved_as_defaults(tmp_path):
    saved = reloaded(Chat(families.tokenizer("qwen3"), template_options={"enable_thinking": False}), tmp_path)
    asked = [Message("user", "a")]
    assert plain_prompt(saved, asked, None).endswith("<think>\n\n</think>\n\n")
    assert Chat(saved).prompt(asked, []).text.endswith("<think>\n\n</think>\n\n")
    assert plain_prompt(saved, asked, None, enable_thinking=True).endswith("assistant\n")


def test_a_saved_model_keeps_its_format_and_saving_it_again_changes_nothing(tmp_path):
    saved = reloaded(Chat(families.tokenizer("qwen3"), tool_format="compact"), tmp_path / "first")
    assert agentgym.parse_reply('echo("hi")<|im_end|>', saved, [echo]).tool_calls[0].arguments == {"text": "hi"}
    assert reloaded(Chat(saved), tmp_path / "second").chat_template == saved.chat_template
    assert reloaded(Chat(saved, tool_format="hermes"), tmp_path / "third").chat_template == families.source("qwen3")


@pytest.fixture
def coder(tmp_path):
    """A tiny model whose template the first release could not read, and so showed the compact format."""
    models.tiny("llama").save_pretrained(tmp_path / "coder")
    models.tokenizer("qwen3_coder").save_pretrained(tmp_path / "coder")
    return tmp_path / "coder"


def first_prompt(trees_file):
    return next(agentgym.read_trees(trees_file)).episodes[0].prompt.text


@pytest.mark.parametrize(("recorded", "instruction"), [(True, "<function="), (False, "reply with only the call")])
def test_a_run_resumes_in_the_format_that_it_began_with(recorded, instruction, coder, tmp_path):
    recipe = SMALL_RUN | {"model": str(coder)}
    run = agentgym.train(recipe, steps=1, out=tmp_path / "run", progress=False).path
    if not recorded:  # the first release saved the tokenizer as it had loaded it
        shutil.copy(coder / "tokenizer_config.json", run / "checkpoints/000001/model")
    agentgym.train(recipe, steps=2, out=run, resume=True, progress=False)
    assert instruction in first_prompt(run / "trees/000002-train.jsonl")
    saved = transformers.AutoTokenizer.from_pretrained(run / "model")
    assert instruction in plain_prompt(saved, CONVERSATION[:2], TOOLS)


@pytest.mark.slow
@pytest.mark.parametrize("recorded", [True, False])
def test_a_merged_adapter_keeps_the_format_that_it_was_trained_in(recorded, coder, tmp_path):
    model = {"name": str(coder), "tool_format": "compact", "lora_rank": 2}
    run = agentgym.train(SMALL_RUN | {"model": model}, steps=1, out=tmp_path / "run", progress=False).path
    if not recorded:
        for name in ("tokenizer_config.json", "chat_template.jinja"):
            shutil.copy(coder / name, run / "model")
    merged = transformers.AutoTokenizer.from_pretrained(agentgym.merge(run, tmp_path / "merged"))
    assert Chat(merged).tool_format == "compact"
    assert "reply with only the call" in plain_prompt(merged, CONVERSATION[:2], TOOLS)


def test_an_evaluation_resumes_in_the_format_that_it_began_with(coder, tmp_path):
    options = {"limit": 2, "max_turn_tokens": 1, "max_turns": 1, "out": tmp_path / "eval", "progress": False}
    agentgym.evaluate("Lookup-v1", {"name": str(coder), "tool_format": "compact"}, **options)
    config = json.loads((tmp_path / "eval/config.json").read_text())
    del config["evaluation"]["agent"]["tool_format"]  # which the first release chose by itself
    (tmp_path / "eval/config.json").write_text(json.dumps(config))
    [trees] = (tmp_path / "eval/trees").iterdir()
    trees.write_text(trees.read_text().splitlines(keepends=True)[0])
    agentgym.evaluate("Lookup-v1", str(coder), resume=True, **options)
    prompts = [tree.episodes[0].prompt.text for tree in agentgym.read_trees(trees)]
    assert ["reply with only the call" in prompt for prompt in prompts] == [True, True]
