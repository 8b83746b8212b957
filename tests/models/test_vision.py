"""Vision-language models, against plain transformers run on each whole row with its pixels."""

import json
from dataclasses import replace

import pytest
import torch
import transformers

import agentgym
from agentgym import Episode, Message, ToolCall
from agentgym.agents.model_agent import ModelAgent
from agentgym.core.tree import Turn
from agentgym.learner.rows import episode_row
from agentgym.models.local.loading import load_local_model, local_policy
from agentgym.models.local.scoring.walk import Scorer, Wanted
from agentgym.models.settings import ModelSettings
from tests.support import vision
from tests.support.vision import noise

QUICK = ["idefics3", "qwen3_vl", "gemma3"]
KINDS = [kind if kind in QUICK else pytest.param(kind, marks=pytest.mark.slow) for kind in vision.KINDS]
load = transformers.AutoModelForImageTextToText.from_pretrained


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {}
    return lambda kind: made.get(kind) or made.setdefault(kind, vision.write(tmp_path_factory.mktemp("model"), kind))


def branches(chat):
    """Four episodes whose token ids are all the same: two differ in their second picture, and two in their first."""
    episodes = []
    for first, second, advantage in [(1, 2, 1.0), (1, 3, -0.5), (4, 2, 0.3), (1, 2, 0.7)]:
        prompt = chat.prompt([Message("user", "What is this?", images=[noise(first)])], ())
        look = chat.written(prompt, Message("assistant", "hello world"), ())
        shown = Message("user", "And this one?", images=[noise(second, (32, 48))], image_spans=[(8, 8)])
        seen = chat.observation(look, [shown])
        answer = chat.written(seen, Message("assistant", "Where does Ada live?"), ())
        episodes.append(Episode(prompt, (Turn(look, seen), Turn(answer)), advantages=(advantage, advantage)))
    assert len({tuple(episode.turns[-1].action.context()) for episode in episodes}) == 1
    return episodes


def gradient(module):
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    flat = torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights])
    module.zero_grad()
    return flat


def packed_gradient(model, episodes, **settings):
    def losses(rows, scores):
        terms = [row.advantages[0] * logp[: len(row.tokens)].sum() for row, logp in zip(rows, scores.logp, strict=True)]
        return {"loss": sum(terms)}

    scorer = Scorer(1.0, **settings)
    pack = scorer.pack(model, [episode_row(episode, observations=False) for episode in episodes])
    scorer.backward(model, pack, Wanted(), losses)
    return gradient(model.module), pack.token_count


def count_encodings(model):
    calls = []
    model.module.get_encoder(modality="image").register_forward_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.parametrize("tower", ["frozen", "trained"])
@pytest.mark.parametrize("kind", KINDS)
def test_branches_that_differ_only_in_a_picture_get_the_gradient_of_plain_rows(kind, tower, folders):
    local = load_local_model(ModelSettings(name=folders(kind), vision=tower), training=True)
    assert local.model.kernel
    episodes = branches(local.chat)
    plain = load(folders(kind))
    for name, weight in plain.named_parameters():
        weight.requires_grad_(name in local.model.trained)
    rows = [[vision.plain_logprobs(folders(kind), plain, turn.action) for turn in each.turns] for each in episodes]
    assert (rows[0][1] - rows[1][1]).abs().max() > 1e-2, "the pictures must matter"
    sum(each.advantages[0] * torch.cat(row).sum() for each, row in zip(episodes, rows, strict=True)).backward()
    expected = gradient(plain)

    counts = []
    for settings in ({}, {"share": False}, {"piece_tokens": 7}):
        got, count = packed_gradient(local.model, episodes, **settings)
        assert (got - expected).norm() <= 2e-4 * expected.norm(), settings
        counts.append(count)
    assert counts[0] < 0.8 * counts[1]
    assert any("vis" in name for name in local.model.trained) == (tower == "trained")


@pytest.mark.parametrize("kind", KINDS)
def test_sampled_log_probs_are_those_of_plain_transformers(kind, folders, monkeypatch):
    monkeypatch.setattr("agentgym.models.local.caches.prefix._MAX_PASS_TOKENS", 11)
    trees = agentgym.collect(
        vision.Slides, folders(kind), limit=2, sampler={"name": "chain", "samples": 3}, max_turn_tokens=3
    )
    plain = load(folders(kind))
    actions = [turn.action for tree in trees for episode in tree.episodes for turn in episode.turns]
    assert len(actions) == 18
    readable = [each for each in actions if plain.config.image_token_id not in sampled_so_far(each)]
    assert len(readable) > 12
    with torch.no_grad():
        for action in readable:
            expected = vision.plain_logprobs(folders(kind), plain, action)
            assert action.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def sampled_so_far(action):
    """transformers refuses a row in which the model has itself written the token that stands for a picture."""
    return [token for node in action.path() if node.kind == "action" for token in node.tokens]


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl"])
def test_sampling_alone_gives_the_same_log_probs_with_a_picture_across_its_pieces(kind, folders):
    settings = ModelSettings(name=folders(kind))
    local = load_local_model(settings)
    alone = local_policy(local.model, local.chat, settings, solo=True)
    for padding in range(0, 36, 6):
        for question in ("a?", "Where does Ada live?"):
            shown = Message("user", "x" * padding + question, images=[noise(0)], image_spans=[(padding, padding)])
            prompt = local.chat.prompt([shown], ())
            agents = [ModelAgent(local.chat, policy) for policy in (alone, local.policy)]
            ours, usual = (each.policy.run(each.act(prompt, agentgym.Env(), 0, 2)) for each in agents)
            assert ours.logprobs == pytest.approx(usual.logprobs, abs=1e-4)


def test_a_frozen_tower_encodes_each_picture_once_for_sampling_updating_and_copies(folders):
    local = load_local_model(ModelSettings(name=folders("idefics3")), training=True)
    calls = count_encodings(local.model)
    episodes = branches(local.chat)
    agent = ModelAgent(local.chat, local.policy)
    for episode in episodes:
        local.policy.run(agent.act(episode.turns[0].observation, agentgym.Env(), 0, 2))
    packed_gradient(local.model, episodes, piece_tokens=7)
    packed_gradient(local.model.snapshot(), episodes, share=False)
    assert len(calls) == 4


def test_the_features_that_are_kept_are_bounded(folders, monkeypatch):
    monkeypatch.setattr("agentgym.models.local.vision.MOST_KEPT_BYTES", 1)
    local = load_local_model(ModelSettings(name=folders("idefics3")), training=True)
    calls = count_encodings(local.model)
    first, _ = packed_gradient(local.model, branches(local.chat))
    second, _ = packed_gradient(local.model, branches(local.chat))
    assert len(calls) >= 7
    assert torch.equal(first, second)


@pytest.mark.parametrize("kind", KINDS)
def test_a_tools_picture_is_shown_and_never_scored(kind, folders):
    chat = load_local_model(ModelSettings(name=folders(kind))).chat
    tools = agentgym.ToolEnv([noise_tool], [{"prompt": "a", "answer": "a"}]).tools
    prompt = chat.prompt([Message("user", f"Say {chat.images.mark}")], tools)
    action = chat.written(prompt, Message.from_action(ToolCall("noise_tool")), tools)
    result = Message(
        "tool", "hello world", call_id="call_0", images=[noise(0), noise(1)], image_spans=[(5, 5), (11, 11)]
    )
    seen = chat.observation(action, [result])
    picture_id = transformers.AutoConfig.from_pretrained(folders(kind)).image_token_id
    assert (picture_id in prompt.tokens, len(seen.image_spans)) == (False, 2)
    assert (
        "".join(chat.template.decode(seen.tokens[start:end]) for start, end in seen.body).replace(" ", "")
        == "helloworld"
    )
    episode = Episode(prompt, (Turn(action, seen),), advantages=(1.0,))
    assert picture_id not in episode_row(episode, observations=True, template=True).tokens


def noise_tool():
    """Show noise."""


def test_a_tools_description_may_spell_the_token_of_a_picture(folders):
    chat = load_local_model(ModelSettings(name=folders("qwen3_vl"))).chat
    tool = {"type": "function", "function": {"name": "look", "description": "Gives <|image_pad|>."}}
    prompt = chat.prompt([Message("user", "What?", images=[noise(0)])], [tool])
    [(start, end)] = prompt.image_spans
    assert prompt.tokens.count(prompt.tokens[start]) == end - start
    assert "Gives <|image_pad|>." in prompt.text


def test_a_fault_in_the_image_options_is_not_blamed_on_the_template(tmp_path):
    scan = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8, "pan_and_scan_max_num_crops": 2}
    scan["pan_and_scan_min_ratio_to_activate"] = 1.2
    folder = vision.write(tmp_path, "gemma3")
    file = tmp_path / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | scan))
    chat = load_local_model(ModelSettings(name=folder)).chat
    with pytest.raises(agentgym.ConfigError, match="pan and scan is not supported"):
        chat.prompt([Message("user", "What?", images=[noise(0)])], ())


def test_gemma_3s_tokens_are_those_of_its_own_processor(folders):
    local = load_local_model(ModelSettings(name=folders("gemma3")))
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folders("gemma3"), extra_special_tokens=names)
    images = vision.AutoImageProcessor.from_pretrained(folders("gemma3"))
    processor = transformers.Gemma3Processor(images, tokenizer, tokenizer.chat_template, image_seq_length=9)
    chat = [{"role": "user", "content": [{"type": "image", "image": noise(0)}, {"type": "text", "text": "What?"}]}]
    expected = processor.apply_chat_template(chat, tokenize=True, add_generation_prompt=True, return_dict=True)
    assert list(local.chat.prompt([Message.from_dict(chat[0])], ()).tokens) == list(expected["input_ids"][0])


def test_a_text_model_is_refused_before_an_episode_is_played(tiny_model):
    class Unplayed(vision.Slides):
        def step(self, action):
            raise AssertionError

    with pytest.raises(agentgym.ConfigError, match="Choose a vision-language model"):
        agentgym.collect(Unplayed, tiny_model, limit=1)
    Unplayed.shows_images = False
    with pytest.raises(agentgym.ConfigError, match="reads only text"):
        agentgym.collect(Unplayed, tiny_model, limit=1)


def test_a_text_model_reads_the_words_that_stand_for_a_picture(tiny_model):
    chat = load_local_model(ModelSettings(name=tiny_model)).chat
    message = Message("user", "See [a dot].", images=[noise(0)], image_spans=[(4, 11)])
    assert chat.prompt([message], ()).tokens == chat.prompt([replace(message, images=())], ()).tokens


def test_a_command_changes_how_many_tokens_a_picture_takes(folders, cli, tmp_path):
    options = ["model.image_options.do_image_splitting=false", "model.image_options.max_image_size.longest_edge=8"]
    limits = ["--limit", "1", "rollout.max_turn_tokens=1"]
    assert cli("eval", "Zoom-v0", "--agent", folders("idefics3"), *options, *limits, "--out", tmp_path / "run")[0] == 0
    [(start, end)] = next(agentgym.read_trees(tmp_path / "run")).episodes[0].prompt.image_spans
    assert end - start == 1


def test_a_misspelt_image_option_is_named(folders):
    with pytest.raises(agentgym.ConfigError, match='Did you mean "do_image_splitting"'):
        load_local_model(ModelSettings(name=folders("idefics3"), image_options={"do_image_spliting": False}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "model", "more"),
    [
        ("idefics3", {"image_options": {"do_image_splitting": False}}, {"auxiliary": {"echo": True, "kl": True}}),
        ("qwen3_5", {"lora_rank": 2}, {"sampler": {"name": "tree", "trees": 2, "branches": 2}}),
        ("qwen3_vl", {"lora_rank": 2, "vision": "trained"}, {"deterministic": True}),
        ("gemma3", {"vision": "trained"}, {"staleness": 1}),
        ("gemma4", {"lora_rank": 2}, {"rollout": {"max_turn_tokens": 3, "context": {"name": "mask", "turns": 1}}}),
    ],
)
def test_it_trains_and_resumes_and_plain_transformers_gives_the_saved_models_log_probs(
    kind, model, more, folders, tmp_path
):
    recipe = {"model": {"name": folders(kind), **model}, "env": "Slides-v0", "tasks_per_step": 2}
    recipe |= {"rollout": {"max_turn_tokens": 3}, "eval": {"tasks": 0}, "update": {"learning_rate": 1e-2}} | more
    agentgym.register("Slides-v0", vision.Slides)
    agentgym.train(recipe | {"steps": 1}, out=tmp_path / "run", progress=False)
    run = agentgym.train(recipe | {"steps": 2}, out=tmp_path / "run", resume=True, progress=False)
    assert max(line["logprob_gap"] for line in run.metrics) < 1e-3
    saved = agentgym.merge(run.path, tmp_path / "merged") if "lora_rank" in model else run.path / "model"
    after = load(saved)
    before = load(folders(kind)).state_dict()
    changed = [name for name, weight in after.state_dict().items() if not torch.equal(weight, before[name])]
    assert any("vis" in name for name in changed) == (model.get("vision") == "trained")
    assert changed
    [tree] = agentgym.collect(
        vision.Slides, run.path / "model", limit=1, sampler={"name": "chain", "samples": 1}, max_turn_tokens=3
    )
    action = tree.episodes[0].turns[0].action
    assert action.logprobs == pytest.approx(vision.plain_logprobs(saved, after, action).tolist(), abs=1e-3)
    assert (
        json.loads((saved / "preprocessor_config.json").read_text()).items() >= model.get("image_options", {}).items()
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"do_image_splitting": False}, {"size": {"longest_edge": 640}}])
@torch.no_grad()
def test_smolvlm_gives_the_tokens_and_log_probs_of_its_own_processor_over_three_turns(options):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    agent = {"name": name, "image_options": options}
    [tree] = agentgym.collect(
        vision.Slides, agent, limit=1, sampler={"name": "chain", "samples": 1}, max_turn_tokens=24, temperature=0
    )
    processor = transformers.AutoProcessor.from_pretrained(name, **options)
    chat = []
    for message in tree.episodes[0].messages()[:-1]:
        parts = [
            {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p.open()}
            for p in message.parts
        ]
        chat.append({"role": message.role, "content": parts})
    inputs = processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt")
    actions = [turn.action for turn in tree.episodes[0].turns]
    ours = actions[-1].context()
    assert inputs["input_ids"][0, : len(ours)].tolist() == ours
    logprobs = load(name, dtype=torch.float32)(**inputs).logits[0].log_softmax(-1)
    for action in actions:
        places = range(action.parent.length - 1, action.length - 1)
        assert action.logprobs == pytest.approx(logprobs[places, action.tokens].tolist(), abs=1e-3)
