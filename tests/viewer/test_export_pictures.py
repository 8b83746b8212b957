"""Exported pictures, as TRL and our own training read them."""

import json

import pytest

import agentgym
from agentgym.trainers.recipes.recipe import EpisodesSettings
from agentgym.trainers.sources.stored import read_stored
from tests.support.picture_files import BLUE, RED, data_url
from tests.support.viewer_runs import picture_tree, plain_tree, write_run

both_formats = pytest.mark.parametrize("tool_format", ["native", "compact"])


def exported(folder, trees, **options):
    agentgym.export(write_run(folder / "run", trees), out=folder / "chat.jsonl", **options)
    return [json.loads(line) for line in (folder / "chat.jsonl").read_bytes().splitlines()]


def text(words):
    return {"type": "text", "text": words}


def test_every_row_has_trls_layout_if_any_has_a_picture(tmp_path):
    plain, _, row = exported(tmp_path, [plain_tree("a"), picture_tree("b", RED, BLUE)])
    assert (plain["images"], plain["messages"][0]["content"]) == ([], [text("Task a")])
    assert (row["images"], row["format"]) == ([data_url(RED)], 2)
    assert row["messages"][0]["content"] == [text("🙂 Before."), {"type": "image"}, text("After.")]
    inline = {"type": "image", "alt": "[a note]", "image": data_url(BLUE)}
    assert row["messages"][2]["content"] == [text("Seen: "), inline, text(".")]


def test_a_file_without_pictures_stays_text(tmp_path):
    [row] = exported(tmp_path, [plain_tree("a"), picture_tree("b", RED, BLUE)], successes=True)
    assert ("images" in row, row["format"], row["messages"][0]["content"]) == (False, 1, "Task a")


def test_a_picture_that_the_agent_did_not_see_is_exported_as_its_note(tmp_path):
    [row] = exported(tmp_path, [picture_tree("a", RED, BLUE, tokens=(1, 2))])
    assert row["messages"][2]["content"] == [text("Seen: [a note].")]


def test_conversations_that_differ_only_in_a_picture_are_not_repeats(tmp_path):
    trees = [picture_tree("a", RED, RED), picture_tree("b", BLUE, RED), picture_tree("c", RED, RED)]
    assert [row["task"] for row in exported(tmp_path, trees, unique=True)] == ["a", "b"]


@both_formats
def test_an_export_is_read_back_with_its_pictures_and_their_notes(tmp_path, tool_format):
    exported(tmp_path, [picture_tree("a", RED, BLUE)], tool_format=tool_format)
    [tree] = read_stored(EpisodesSettings(data=str(tmp_path / "chat.jsonl")), None).train
    asked, _, result, _ = tree.episodes[0].messages()
    assert asked.parts == ["🙂 Before.", RED, "After."]
    assert (result.parts, result.content) == (["Seen: ", BLUE, "."], "Seen: [a note].")


@pytest.mark.slow
@both_formats
def test_training_on_an_export_gives_the_tokens_and_loss_of_training_on_its_run(tmp_path, tool_format):
    from tests.support import vision

    model = vision.write(tmp_path / "model", "idefics3")
    exported(tmp_path, [picture_tree("a", RED, BLUE), picture_tree("b", BLUE, RED)], tool_format=tool_format)
    found = []
    for source in ("run", "chat.jsonl"):
        recipe = {"model": model, "episodes": str(tmp_path / source), "preset": "sft", "steps": 1, "tasks_per_step": 2}
        run = agentgym.train(recipe, out=tmp_path / f"from-{source}", progress=False)
        last = {tree.task: tree.episodes[0].turns[-1].action for tree in agentgym.read_trees(run.path)}
        assert [len(node.image_spans) for node in last["a"].path()] == [1, 0, 1, 0]
        found.append(({task: action.context() for task, action in last.items()}, run.metrics[-1]["loss"]))
    assert found[1] == (found[0][0], pytest.approx(found[0][1], abs=1e-6))


@pytest.mark.slow
@both_formats
def test_trls_collator_finds_each_picture_in_its_order(tmp_path, monkeypatch, tool_format):
    import datasets
    import transformers
    from transformers.models.auto.image_processing_auto import AutoImageProcessor
    from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

    from tests.support import vision

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    model = vision.write(tmp_path / "model", "idefics3")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, pad_token="<end_of_utterance>")
    images = AutoImageProcessor.from_pretrained(model, do_image_splitting=False)
    processor = transformers.Idefics3Processor(images, tokenizer, 4, chat_template=tokenizer.chat_template)
    exported(tmp_path, [plain_tree("a"), picture_tree("b", RED, BLUE)], tool_format=tool_format)
    data = datasets.Dataset.from_json(str(tmp_path / "chat.jsonl"), cache_dir=str(tmp_path / "cache"))
    collate = DataCollatorForVisionLanguageModeling(processor)
    batch = collate([data[2]])
    assert batch["pixel_values"][0].mean((2, 3)).argmax(1).tolist() == [0, 2]  # red, then blue
    assert (batch["input_ids"] == tokenizer.convert_tokens_to_ids("<image>")).sum() == 8
    assert "Task a" in tokenizer.decode(collate([data[0]])["input_ids"][0])
