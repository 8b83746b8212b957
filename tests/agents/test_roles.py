"""What a named model can do, in this process and on a server."""

import asyncio
import copy
import functools
import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

import agentgym
from agentgym import ConfigError, InfrastructureError, Judge, Model, ToolCall, ToolEnv
from agentgym.base.concurrency import gather, run_sync
from agentgym.models.local import loading
from tests.support import models
from tests.support.chat_server import chat_server, completion, refusal
from tests.support.trees import action, prompt

CHAT = [{"role": "user", "content": "Sky?"}, {"role": "assistant", "content": "Blue"}]
TASKS = [{"prompt": f"Q{number}", "answer": "a"} for number in range(3)]


@pytest.fixture(scope="module")
def plain(tiny_model):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_model), transformers.AutoTokenizer.from_pretrained(
        tiny_model
    )


def test_requests_that_wait_together_are_scored_as_one_tree(tiny_model, plain):
    model = Model(tiny_model)
    read = []
    embedding = model._find_role().local().model.module.model.embed_tokens
    embedding.register_forward_hook(lambda _, inputs, output: read.append(inputs[0].numel()))
    root = prompt(range(5, 35))
    actions = [action(root, [token, 6, 7]) for token in range(5, 9)]
    scores = run_sync(gather([model.score([each], temperature=0.5) for each in actions]))
    for each, [found] in zip(actions, scores, strict=True):
        assert found == pytest.approx(models.plain_logprobs(plain[0], root.tokens, each.tokens, 0.5).tolist(), abs=1e-5)
    assert read == [30 + 4 * 2]


def test_labels_are_weighed_by_all_their_tokens(tiny_model, plain):
    module, tokenizer = plain
    context = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True)["input_ids"]
    labels = ["yes", "yet"]
    logprobs = [models.plain_logprobs(module, context, tokenizer.encode(label)).sum() for label in labels]
    assert run_sync(Model(tiny_model).weigh("Sky?", labels)) == pytest.approx(
        torch.stack(logprobs).softmax(0).tolist(), abs=1e-5
    )


@pytest.mark.parametrize("pooling", [None, "mean_tokens", "cls_token", "lasttoken"])
def test_embeddings(plain, tmp_path, pooling):
    module, tokenizer = plain
    module.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    if pooling:
        (tmp_path / "1_Pooling").mkdir()
        (tmp_path / "1_Pooling" / "config.json").write_text(json.dumps({f"pooling_mode_{pooling}": True}))
    texts = ["a", "a longer text"]
    for text, found in zip(texts, run_sync(Model(tmp_path).embed(texts)), strict=True):
        states = module.model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0]
        expected = {"cls_token": states[0], "lasttoken": states[-1]}.get(pooling, states.mean(0))
        assert found == pytest.approx((expected / expected.norm()).tolist(), abs=1e-5)


def test_a_classifier_is_a_reward_model(tiny_model, plain, tmp_path):
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=1)
    classifier.save_pretrained(tmp_path)
    plain[1].save_pretrained(tmp_path)
    expected = classifier(**plain[1].apply_chat_template(CHAT, return_tensors="pt")).logits.item()
    assert run_sync(Model(tmp_path).scalar(CHAT)) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("source", "ask", "message"),
    [
        (lambda messages, tools: "", lambda model: model.embed(["a"]), "a function, which cannot embed"),
        (None, lambda model: model.scalar(CHAT), "no head"),
        (None, lambda model: model.scalar("Sky?"), "has no reply"),
        (None, lambda model: model.weigh("Sky?", "Yes"), "two or more labels"),
        ("judge", lambda model: model.chat("Sky?"), 'no model with the role "judge"'),
    ],
)
def test_what_cannot_be_done_is_refused(tiny_model, source, ask, message):
    with pytest.raises(ConfigError, match=message):
        run_sync(ask(Model(source or tiny_model)))


def test_an_endpoint_weighs_the_first_tokens_that_begin_one_label():
    def reply(**chances):
        top = [{"token": token.replace("_", " "), "logprob": math.log(chance)} for token, chance in chances.items()]
        return 200, {"choices": [{"logprobs": {"content": [{"top_logprobs": top}]}}]}

    replies = iter([reply(Yes=0.3, _Yes=0.1, N=0.2, Nev=0.1, The=0.3), reply(The=1.0)])
    with chat_server(lambda body: next(replies)) as server:
        model = Model({"name": server.url, "model": "m"})
        assert run_sync(model.weigh("Sky?", ["Yes", "No", "Never"])) == pytest.approx([0.8, 0, 0.2])
        with pytest.raises(InfrastructureError, match="begins a label"):
            run_sync(model.weigh("Sky?", ["Yes", "No"]))


def test_a_server_embeds_and_rates():
    vectors = [{"index": 1, "embedding": [0, 2]}, {"index": 0, "embedding": [3, 4]}]
    routes = {
        "/v1/embeddings": lambda body: (200, {"data": vectors}),
        "/classify": lambda body: (200, {"data": [{"probs": [-2.5]}]}),
    }
    with chat_server(lambda body: refusal(500, "Down"), routes) as server:
        model = Model({"name": server.url, "model": "m", "engine": "vllm", "retries": 0})
        assert np.allclose(run_sync(model.embed(["a", "b"])), [[0.6, 0.8], [0, 1]])
        assert (run_sync(model.scalar(CHAT)), server.bodies[-1]["use_activation"]) == (-2.5, False)
        with pytest.raises(InfrastructureError, match="Down"):
            run_sync(model.chat("Sky?"))


def vllm_routes(module, tokenizer):
    def completions(body):
        first, *rest = body["prompt"]
        logprobs = models.plain_logprobs(module, [first], rest).tolist()
        entries = [{str(token): {"logprob": logprob}} for token, logprob in zip(rest, logprobs, strict=True)]
        return 200, {"choices": [{"prompt_logprobs": [None, *entries]}]}

    return {
        "/v1/completions": completions,
        "/tokenize": lambda body: (200, {"tokens": tokenizer.encode(body["prompt"])}),
    }


def test_a_teacher_on_vllm_teaches_as_a_local_one_does(train, plain, tmp_path):
    teacher, tokenizer = copy.deepcopy(plain)
    teacher.lm_head.weight.data *= 3
    teacher.save_pretrained(tmp_path / "teacher")
    tokenizer.save_pretrained(tmp_path / "teacher")
    keys = ["preset=distill", "eval.tasks=0", "deterministic=true", "steps=1"]
    [local] = train(*keys, f"models.teacher={tmp_path / 'teacher'}", out="local").metrics
    served = ["models.teacher.model=m", "models.teacher.engine=vllm"]
    with chat_server(None, vllm_routes(teacher, tokenizer)) as server:
        [remote] = train(*keys, *served, f"models.teacher={server.url}").metrics
    assert (remote["teacher_kl"], remote["grad_norm"]) == pytest.approx(
        (local["teacher_kl"], local["grad_norm"]), rel=1e-4
    )
    assert local["teacher_kl"] > 0.01
    other = {"/tokenize": lambda body: (200, {"tokens": [1, 2, 3]})}
    with chat_server(None, other) as server, pytest.raises(ConfigError, match="needs the same tokenizer"):
        train(*keys, *served, f"models.teacher={server.url}", out="other")


def test_a_judge_by_role_is_counted_and_stored_with_an_evaluation(tmp_path, cli):
    (tmp_path / "env.py").write_text(
        "import agentgym\njudge = agentgym.Judge('judge', checklist=['Fine'])\n"
        f"agentgym.register('E-v0', agentgym.ToolEnv, data={TASKS}, reward=lambda a, t: judge.score(a, t))"
    )
    command = [
        "eval",
        tmp_path / "env.py",
        "--agent",
        "random",
        "--split",
        "all",
        "--out",
        tmp_path / "run",
        "--resume",
    ]
    status, _, error = cli(*command, "--models", "jugde=no/such-model")
    assert (status, 'no model with the role "judge". Did you mean "jugde"?' in error) == (2, True)
    with chat_server(lambda body: completion("Verdict: yes", usage=(10, 2))) as server:
        assert cli(*command, "--models", f"judge={server.url}", "--models", "judge.model=m")[0] == 0
        assert (
            "models.judge.model was" in cli(*command, "--models", f"judge={server.url}", "--models", "judge.model=n")[2]
        )
    lines = [json.loads(line) for line in (tmp_path / "run" / "models.jsonl").read_text().splitlines()]
    totals = [
        sum(line[f"models/judge/{unit}"] for line in lines) for unit in ("calls", "input_tokens", "output_tokens")
    ]
    assert totals == [3, 30, 6]


def test_a_model_that_every_environment_names_is_loaded_once(tiny_model, monkeypatch):
    loads = []
    load = loading.load_local_model
    monkeypatch.setattr(loading, "load_local_model", lambda *args, **keys: loads.append(1) or load(*args, **keys))
    trees = agentgym.collect(lambda: ToolEnv([], TASKS, Judge(tiny_model, checklist=["Fine"], max_tokens=1)), "random")
    assert (len(trees), len(loads)) == (3, 1)


def test_a_model_that_fails_in_a_tool_is_not_blamed_on_the_agent():
    async def ask(role: str) -> str:
        """Ask."""
        return (await Model(role).chat("Sky?")).content

    async def broken(messages, tools):
        await asyncio.sleep(0)
        raise OSError("down")

    def play(role):
        call = ToolCall("ask", {"role": role})
        return agentgym.collect(lambda: ToolEnv([ask], TASKS), lambda *_: call, models={"expert": broken}, limit=1)

    assert 'The model "expert" failed: OSError: down' in play("expert")[0].episodes[0].error
    with pytest.raises(ConfigError, match='Did you mean "expert"'):
        play("export")


def rewards(make_env, **keys):
    trees = agentgym.collect(make_env, lambda messages, tools: "x", **keys)
    return [episode.reward for tree in trees for episode in tree.episodes]


def test_runs_in_two_threads_each_ask_their_own_judge():
    both_are_playing = threading.Barrier(2, timeout=10)
    judge = Judge("judge", rubric="Fine")

    def reward(answer, task):
        both_are_playing.wait()
        score = judge.score(answer, task)
        both_are_playing.wait()
        return score

    def run(verdict):
        return rewards(lambda: ToolEnv([], TASKS, reward), models={"judge": lambda *_: verdict}, limit=1)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, ["2", "9"])) == [[0.2], [0.9]]


def test_a_function_that_each_episode_makes_anew_adds_no_role(tmp_path):
    def make_env():
        return ToolEnv([], TASKS, Judge(lambda *_: "3", rubric="Fine"))

    agentgym.evaluate(make_env, "random", split="all", out=tmp_path / "run", progress=False)
    assert not (tmp_path / "run" / "models.jsonl").exists()


def test_a_word_is_a_folder_only_if_that_holds_a_model(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "judge").mkdir()
    (tmp_path / "policy").symlink_to(tiny_model)
    judge = Judge("judge", rubric="Fine")
    assert rewards(lambda: ToolEnv([], TASKS, judge), models={"judge": lambda *_: "4"}, limit=1) == [0.4]
    assert run_sync(Model("policy").embed(["a"])).shape == (1, 32)


def test_a_judge_may_be_subclassed_and_wrapped_without_a_transcript():
    class Doubled(Judge):
        async def __call__(self, answer, task):
            return 2 * await super().__call__(answer, task)

    judge = Doubled(lambda *_: "3", rubric="Fine")

    @functools.wraps(judge.score)
    def logged(answer, task):
        return judge.score(answer, task)

    assert rewards(lambda: ToolEnv([], TASKS, logged), limit=1) == [0.6]


def test_a_judge_raises_the_error_of_its_function():
    [task, *_] = ToolEnv([], TASKS).tasks
    with pytest.raises(KeyError, match="missing"):
        Judge(lambda *_: {}["missing"], rubric="Fine").score("x", task)


def test_a_judge_sends_the_seeds_that_the_first_release_sent():
    [task] = ToolEnv([], [{"prompt": "Q<1>", "answer": "a"}]).tasks
    replies = iter(["hmm", "7"])
    with chat_server(lambda body: completion(next(replies))) as server:
        Judge(server.url, model="m", rubric="r").score("x", task)
    assert [body["seed"] for body in server.bodies] == [1499749115, 1233530721]


def test_an_embedding_model_with_layers_after_its_pooling_is_refused(plain, tmp_path):
    for part in plain:
        part.save_pretrained(tmp_path)
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling" / "config.json").write_text('{"pooling_mode_mean_tokens": true}')
    (tmp_path / "modules.json").write_text('[{"type": "sentence_transformers.models.Dense"}]')
    with pytest.raises(ConfigError, match="has a Dense layer"):
        run_sync(Model(tmp_path).embed(["a"]))


def test_a_role_in_a_recipes_spelling_is_shown_the_flag(cli):
    assert "write --models judge=VALUE" in cli("eval", "Lookup-v1", "--agent", "random", "models.judge=a/b")[2]
