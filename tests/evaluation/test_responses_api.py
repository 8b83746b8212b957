"""Evaluations through the Responses API: choosing it, its costs, resuming, and a real server."""

import json

import pytest

import agentgym
from agentgym import ConfigError, ToolEnv
from tests.support.chat_server import chat_server, completion, in_turn
from tests.support.endpoints import Doubling
from tests.support.responses_server import call, reasoning, response, responses_server
from tests.support.transformers_server import served


def stored_agent(folder):
    return json.loads((folder / "config.json").read_text())["evaluation"]["agent"]


def test_an_evaluation_through_chat_completions_is_stored_as_earlier_releases_stored_it(tmp_path):
    with chat_server(in_turn(completion("4"))) as server:
        first = agentgym.evaluate(Doubling, server.url, model="m", out=tmp_path)
        assert stored_agent(tmp_path) == {"name": server.url, "model": "m"}
        named = {"name": server.url, "model": "m", "api": "chat"}
        assert agentgym.evaluate(Doubling, named, out=tmp_path, resume=True) == first
        with pytest.raises(ConfigError, match=r"agent\.api"):
            agentgym.evaluate(Doubling, server.url + "/responses", model="m", out=tmp_path, resume=True)
    assert len(server.bodies) == 1


@pytest.mark.parametrize(
    ("route", "setting", "remedy"),
    [
        ("/responses", "model.api=chat", "Take one of them out"),
        ("/chat/completions", "model.api=responses", "Take one of them out"),
        ("", "model.api=response", "'chat' or 'responses'"),
        ("/responses", "model.extra_body.reasoning_effort=low", "model.extra_body.reasoning.effort"),
        ("/responses", "model.extra_body.max_tokens=None", "model.extra_body.max_output_tokens"),
    ],
)
def test_settings_that_do_not_fit_the_api_are_refused_before_any_request(cli, tmp_path, route, setting, remedy):
    with chat_server(None) as server:
        command = ["eval", "Lookup-v0", setting, "--agent", server.url + route, "--model", "m"]
        status, _, error = cli(*command, "--out", tmp_path)
    assert (status, remedy in error, server.bodies) == (2, True, []), error


@pytest.mark.slow
def test_the_command_prices_an_evaluation_and_resumes_it_under_either_spelling(cli, tmp_path):
    script = in_turn(response(call("answer", '{"city": "Oslo"}'), usage=(1000, 100), cached=400))
    prices = ["--prices", "policy.input=2", "--prices", "policy.cached=0.5", "--prices", "policy.output=8"]
    command = ["eval", "Lookup-v0", "model.extra_body.reasoning.effort=low", "--model", "m", "--limit", 1, *prices]
    with responses_server(script) as server:
        status, printed, _ = cli(*command, "--agent", server.url + "/responses/", "--out", tmp_path)
        assert (status, "left out of requests: seed" in printed) == (0, True)
        assert cli(*command, "model.api=responses", "--agent", server.url, "--out", tmp_path, "--resume")[0] == 0
    [body] = server.bodies
    assert body["reasoning"] == {"effort": "low"}
    [result] = json.loads((tmp_path / "summary.json").read_text())["results"]
    assert result["usage"]["policy"]["cost"] == pytest.approx((600 * 2 + 400 * 0.5 + 100 * 8) / 1e6)


@pytest.mark.slow
def test_a_simulated_user_and_a_judge_are_counted_under_their_roles(tmp_path):
    script = in_turn(
        response(reasoning("I want the hours."), "When are you open?"),
        response("Thanks! ###STOP###"),
        response("Verdict: yes", usage=(30, 5), cached=20),
    )
    heard = []

    def agent(messages, tools):
        heard.append(messages[-1].content)
        return "From 9 to 12."

    def make_env():
        judge = agentgym.Judge("judge", checklist=["It gives the hours"])
        return ToolEnv(data=[{"goal": "Find out the opening hours."}], reward=judge, user="user")

    with responses_server(script) as server:
        user = {"name": server.url + "/responses", "model": "m"}
        judge = {"name": server.url, "model": "m", "api": "responses"}
        [result] = agentgym.evaluate(make_env, agent, models={"user": user, "judge": judge}, out=tmp_path)
    assert (heard, result["reward"]) == (["When are you open?"], 1)
    assert result["usage"]["user"] == {"calls": 2, "input_tokens": 20, "cached_tokens": 0, "output_tokens": 4}
    assert result["usage"]["judge"] == {"calls": 1, "input_tokens": 30, "cached_tokens": 20, "output_tokens": 5}


@pytest.mark.slow
def test_each_sample_is_sent_its_own_reasoning_and_the_trees_keep_it(tmp_path):
    seals = iter(["one", "two"])

    def script(body):
        if body["input"][-1]["type"] == "function_call_output":
            return response("4")
        return response(reasoning("Hm.", encrypted=next(seals)), call("double", "{}"))

    def seals_in(items):
        return [item["encrypted_content"] for item in items if item["type"] == "reasoning"]

    with responses_server(script) as server:
        agentgym.evaluate(Doubling, server.url + "/responses", model="m", samples=2, out=tmp_path)
    assert sorted(seals_in(body["input"]) for body in server.bodies) == [[], [], ["one"], ["two"]]
    [tree] = agentgym.read_trees(tmp_path)
    stored = [episode.turns[0].action.reasoning_fields["reasoning_items"] for episode in tree.episodes]
    assert sorted(map(seals_in, stored)) == [["one"], ["two"]]


def actions(folder):
    [tree] = agentgym.read_trees(folder)
    return [(turn.action.text, turn.action.stop_reason, turn.action.usage) for turn in tree.episodes[0].turns]


@pytest.mark.slow
def test_transformers_serve_gives_the_same_episode_through_both_apis(tiny_model, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    short = {"limit": 1, "max_turns": 3, "max_turn_tokens": 16}
    with served(tiny_model, tmp_path / "server.log", "--device", "cpu", "--max-model-len", "1500") as url:
        for api in ("chat", "responses"):
            agent = {"name": url, "model": tiny_model, "api": api}
            agentgym.evaluate("GuessNumber-v1", agent, out=tmp_path / api, **short)
        [with_tools] = agentgym.evaluate("Lookup-v0", agent, out=tmp_path / "tools", **short)
        rows = [{"prompt": "many words " * 400, "answer": "x"}]
        [overflow] = agentgym.evaluate(ToolEnv, agent, data=rows, out=tmp_path / "overflow")

    played = actions(tmp_path / "responses")
    assert played == actions(tmp_path / "chat")
    assert [stop_reason for _, stop_reason, _ in played] == ["length"] * 3
    assert (with_tools["errors"], overflow["endings"]) == (0, {"token_limit": 1})
