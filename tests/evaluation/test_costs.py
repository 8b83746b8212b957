"""Tokens and their cost by role. The expected figures follow from the scripted servers' counts."""

import json

import pytest

import agentgym
from agentgym.models.served.replies import cached_tokens
from tests.support.chat_server import chat_server, completion, refusal

TASKS = [{"prompt": f"Say {number}", "answer": str(number)} for number in range(4)]
PRICES = {"policy": {"input": 2, "cached": 0.5, "output": 8}, "judge": {"input": 1, "output": 4}}


def counted(text, read, cached, written):
    status, body = completion(text, usage=(read, written))
    body["usage"]["prompt_tokens_details"] = {"cached_tokens": cached}
    return status, body


def serve(body):
    return counted("Verdict: yes", 300, 100, 5) if body["model"] == "judge" else counted("1", 1000, 600, 50)


def judged():
    return agentgym.ToolEnv([], TASKS, agentgym.Judge("judge", checklist=["It is right."]), heldout=0.0)


def evaluate(server, out, **options):
    models = {"judge": {"name": server.url, "model": "judge"}}
    [result] = agentgym.evaluate(judged, server.url, model="agent", models=models, out=out, **options)
    return result


def test_each_role_has_its_tokens_and_their_cost(tmp_path, capsys):
    with chat_server(serve) as server:
        usage = evaluate(server, tmp_path, prices=PRICES)["usage"]
    policy = {"calls": 4, "input_tokens": 4000, "cached_tokens": 2400, "output_tokens": 200}
    judge = {"calls": 4, "input_tokens": 1200, "cached_tokens": 400, "output_tokens": 20}
    assert usage["policy"] == policy | {"cost": pytest.approx(0.0032 + 0.0012 + 0.0016)}
    assert usage["judge"] == judge | {"cost": pytest.approx(0.0012 + 0.00008)}
    printed = capsys.readouterr().out
    assert "policy: 4,000 tokens in (2,400 cached) and 200 out, which cost 0.0060" in printed
    assert "Total cost: 0.0073" in printed
    assert next(agentgym.read_trees(tmp_path)).episodes[0].turns[0].action.cached_tokens == 600


def test_what_the_judge_used_before_a_stop_still_counts_after_resuming(tmp_path):
    refusing = [True]

    def script(body):
        if refusing and body["model"] == "agent" and "Say 2" in json.dumps(body):
            return refusal(401, "Wrong key.")
        return serve(body)

    with chat_server(script) as server:
        with pytest.raises(agentgym.ConfigError):
            evaluate(server, tmp_path, concurrency=1)
        refusing.clear()
        assert evaluate(server, tmp_path, resume=True)["usage"]["judge"]["input_tokens"] == 1200


def test_a_finished_evaluation_is_priced_without_a_request(tmp_path, capsys):
    with chat_server(serve) as server:
        assert "cost" not in evaluate(server, tmp_path)["usage"]["judge"]
        usage = evaluate(server, tmp_path, resume=True, prices={"judge": PRICES["judge"]})["usage"]
    assert (len(server.bodies), usage["judge"]["cost"]) == (8, pytest.approx(0.00128))
    assert "Total cost: 0.0013, without policy" in capsys.readouterr().out


def test_episodes_that_the_server_did_not_count_are_named(tmp_path):
    def script(body):
        return completion("1", usage=None) if "Say 2" in json.dumps(body) and body["model"] == "agent" else serve(body)

    with chat_server(script) as server:
        policy = evaluate(server, tmp_path)["usage"]["policy"]
    assert (policy["input_tokens"], policy["uncounted_episodes"]) == (3000, 1)


def test_the_command_takes_prices_and_names_a_role_that_used_nothing(cli, tmp_path, caplog):
    prices = [f"--prices={role}.{key}=1" for role in ("policy", "polcy") for key in ("input", "output")]
    with chat_server(serve) as server:
        agent = ["--agent", server.url, "--model", "m"]
        status, printed, _ = cli("eval", "Lookup-v1", *agent, "--limit", "2", "--out", tmp_path / "run", *prices)
    assert (status, "which cost 0.0021" in printed) == (0, True)
    assert '"polcy" has a price, but no tokens were counted for it. Did you mean "policy"?' in caplog.text


@pytest.mark.parametrize(
    ("price", "problem"),
    [(2, "must be a table"), ({"input": 1}, "output"), ({"input": -1, "output": 1}, "input"), ({"inptu": 1}, "input")],
)
def test_a_wrong_price_is_refused_before_anything_is_played(tmp_path, price, problem):
    with pytest.raises(agentgym.ConfigError, match=f'The price of "policy".*{problem}'):
        agentgym.evaluate("Lookup-v1", "oracle", prices={"policy": price}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("more", "count"), [({"prompt_cache_hit_tokens": 7}, 7), ({"prompt_tokens_details": None}, 0), ({}, 0)]
)
def test_other_servers_ways_to_report_cached_tokens(more, count):
    assert cached_tokens({"prompt_tokens": 10, "completion_tokens": 1, **more}) == count
