import json
import re
import socket
import threading

import pytest

import agentgym
from agentgym import ConfigError, ToolEnv
from agentgym.models.served import http
from agentgym.rollout.metrics import summarise
from tests.support.chat_server import chat_server, completion, in_turn, refusal

KEY = "sk-test-0123456789abcdef"


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """What each retry was asked to wait, in place of the wait."""
    asked = []

    def note(tries, seconds):
        asked.append(seconds)
        return 0

    monkeypatch.setattr(http, "back_off", note)
    monkeypatch.setenv("OPENAI_API_KEY", KEY + "\n")
    return asked


def solver(body):
    """Plays Lookup-v0 from the last message alone."""
    last = body["messages"][-1]["content"]
    if city := re.search(r"lives in (\w+)", last):
        return completion(calls=[("answer", json.dumps({"city": city[1]}))], finish="tool_calls")
    name = re.search(r"(?:does|with) (\w+)", last)[1]
    return completion(calls=[("lookup", json.dumps({"name": name}))], finish="tool_calls", reasoning_content="Hm.")


def then(*replies, rest=solver):
    waiting = list(replies)
    return lambda body: waiting.pop(0) if waiting else rest(body)


def evaluate(server, folder, env="Lookup-v0", agent=(), **options):
    table = {"name": server.url, "model": "m", **dict(agent)}
    [result] = agentgym.evaluate(env, table, out=folder, **{"limit": 1} | options)
    return result


def stored(folder):
    return "".join(file.read_text() for file in folder.rglob("*") if file.is_file())


def test_native_tool_calls_are_played_and_counted_and_the_key_is_only_sent(cli, tmp_path):
    with chat_server(solver) as server:
        extra = ["model.extra_body.top_p=0.5", "model.extra_body.temperature=None"]
        command = ["eval", "Lookup-v0", *extra, "--agent", server.url + "/", "--model", "m", "--limit", 3]
        status, printed, _ = cli(*command, "--samples", 2, "--out", tmp_path)
    [result] = json.loads((tmp_path / "summary.json").read_text())["results"]
    assert [status, *(result[key] for key in ("successes", "turns", "input_tokens", "output_tokens"))] == [
        0,
        6,
        3,
        30,
        6,
    ]
    assert set(server.keys) == {f"Bearer {KEY}"}
    assert KEY[:8] not in stored(tmp_path) + printed
    last = server.bodies[-1]
    assert (last["model"], last["top_p"], "temperature" in last) == ("m", 0.5, False)
    assert last["tools"] == agentgym.make("Lookup-v0").tools
    assert last["messages"][-1]["tool_call_id"] == last["messages"][-2]["tool_calls"][0]["id"] == "id0"
    assert len({body["seed"] for body in server.bodies}) == 18
    tree = next(agentgym.read_trees(tmp_path))
    assert not any(node.tokens for node in tree.nodes())
    assert tree.episodes[0].turns[0].action.messages[0].reasoning == "Hm."


def test_a_busy_server_is_waited_for_as_long_as_it_asks(tmp_path, waits):
    with chat_server(then(refusal(429, "Slow down", {"retry-after": "7"}), refusal(503, "Starting"))) as server:
        assert evaluate(server, tmp_path, retries=0)["successes"] == 1
    assert waits == [7, None]


@pytest.mark.parametrize("options", [{"agent": {"timeout": 0.1, "retries": 1}}, {"episode_timeout": 0.2}])
def test_a_server_that_never_answers_is_an_error_and_not_a_failure(tmp_path, options):
    over = threading.Event()
    with chat_server(lambda body: over.wait(30) and completion("late")) as server:
        result = evaluate(server, tmp_path, retries=0, **options)
        over.set()
    assert (result["errors"], result["success_rate"]) == (1, None)


@pytest.mark.parametrize("padding", [0, 285])  # the second has the key cut in two
def test_an_error_that_quotes_the_key_is_stored_without_it(tmp_path, padding):
    with chat_server(lambda body: refusal(500, f"{'.' * padding} {KEY} broke")) as server:
        assert evaluate(server, tmp_path)["errors"] == 1
    assert "[key]" in stored(tmp_path)
    assert KEY[:8] not in stored(tmp_path)


def test_a_conversation_that_is_too_long_is_a_failure_and_one_that_barely_fits_goes_on(tmp_path):
    def script(body):
        if 10 * len(body["messages"]) + body["max_tokens"] > 125:
            return refusal(400, "This model's maximum context length is 125 tokens.")
        return solver(body)

    with chat_server(script) as server:
        result = evaluate(server, tmp_path / "a")
        assert (result["endings"], result["success_rate"], result["turns"]) == ({"token_limit": 1}, 0, 2)
    with chat_server(solver) as server:
        assert evaluate(server, tmp_path / "b", max_context_tokens=10)["endings"] == {"token_limit": 1}


@pytest.mark.parametrize(
    ("reply", "remedy"),
    [
        (refusal(401, f"Incorrect key {KEY[:5]}***{KEY[-4:]}"), r"refused the key in \$OPENAI_API_KEY"),
        (refusal(404, "The model m does not exist"), 'that it serves "m"'),
        (refusal(400, '"auto" tool choice requires --enable-auto-tool-choice'), "model.tool_format"),
        (refusal(404, "No endpoints found that support tool use."), "model.tool_format"),
        ((404, "<html><div class='tooltip'>Not found</div></html>"), "Check the URL"),
        ((200, {"error": "Unexpected endpoint or method. (POST /chat/completions)"}), "Check the URL"),
        ((400, [{"error": {"code": 400, "message": f"API key not valid: {KEY[-4:]}"}}]), "refused the key"),
        (refusal(400, "max_tokens is too large: 512"), "rollout.max_turn_tokens"),
        (refusal(400, "Unsupported value: 'top_k'"), "model.extra_body"),
        ((200, "<html>Welcome</html>"), "Check the URL"),
    ],
)
def test_a_mistake_stops_at_once_and_the_folder_can_be_used_again(tmp_path, reply, remedy):
    with chat_server(lambda body: reply) as server, pytest.raises(ConfigError, match=remedy) as raised:
        evaluate(server, tmp_path, limit=100, concurrency=1)
    assert len(server.bodies) <= 2
    assert KEY[-4:] not in str(raised.value)
    with chat_server(solver) as server:
        assert evaluate(server, tmp_path)["successes"] == 1


def test_a_refusal_of_one_conversation_is_that_episode_s_error(tmp_path):
    rows = [{"prompt": prompt, "answer": "ok"} for prompt in ("forbidden", "fine \ud800")]

    def script(body):
        return (
            refusal(400, "Filtered") if body["messages"][-1]["content"] == "forbidden" else completion("ok", usage=None)
        )

    with chat_server(script) as server:
        result = evaluate(server, tmp_path, ToolEnv, data=rows, limit=2)
    assert (result["errors"], result["successes"], result["output_tokens"]) == (1, 1, None)


def test_bad_addresses_are_refused_before_a_folder_is_made(cli, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{closed.getsockname()[1]}/v1"
        for words, remedy in [
            ([f"http://{place}", "--model", "m"], "cannot be reached"),
            ([f"http://{place}"], "Add --model"),
            ([f"http://me:hunter2@{place}", "--model", "m"], "put the key in"),
            ([f"http://{place}?key=hunter2", "--model", "m"], "put the key in"),
            ([f"htp://me:hunter2@{place}", "--model", "m"], "cannot be read"),
            ([f"me:hunter2@{place}", "--model", "m"], "starts with http://"),
            ([f"http://{place}", "--model", "m", "model.api_key_env=hunter2"], "not the key"),
        ]:
            status, _, error = cli("eval", "Lookup-v0", "--out", tmp_path / "a", "--agent", *words)
            assert (status, remedy in error, "hunter2" in error) == (2, True, False), error
    assert not (tmp_path / "a").exists()


def test_fields_that_a_server_refuses_are_renamed_or_dropped(tmp_path):
    def script(body):
        if "max_tokens" in body:
            return refusal(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        return refusal(400, 'Unknown name "seed"') if "seed" in body else solver(body)

    with chat_server(script) as server:
        assert evaluate(server, tmp_path, retries=0)["successes"] == 1
    assert (len(server.bodies), server.bodies[-1]["max_completion_tokens"]) == (3 + 2, 512)


def test_results_name_a_dropped_temperature_and_still_do_after_resuming(tmp_path, capsys):
    def script(body):
        if "temperature" in body:
            return refusal(400, "Unsupported value: 'temperature' does not support 0 with this model.")
        return solver(body)

    with chat_server(script) as server:
        result = evaluate(server, tmp_path, limit=2, concurrency=1)
        assert "left out of requests: temperature" in capsys.readouterr().out
        assert evaluate(server, tmp_path, limit=2, resume=True) == result
    assert (result["successes"], result["dropped_fields"]) == (2, ["temperature"])
    assert sum("temperature" in body for body in server.bodies) == 1


def test_replies_that_hold_no_answer_are_counted_apart_from_wrong_answers(tmp_path, capsys):
    replies = {
        "right": completion("4"),
        "wrong": completion("5"),
        "right, and cut": completion("4", finish="length"),
        "wrong, and cut": completion("5", finish="length"),
        "still thinking": completion(None, finish="length", reasoning_content="Maybe 4"),
        "filtered": completion(None, finish="content_filter"),
    }
    rows = [{"prompt": prompt, "answer": "4"} for prompt in replies]
    with chat_server(lambda body: replies[body["messages"][-1]["content"]]) as server:
        result = evaluate(server, tmp_path, ToolEnv, data=rows, limit=6)
        printed = capsys.readouterr().out
        (tmp_path / "episodes.jsonl").unlink()  # the trees alone hold it all
        assert evaluate(server, tmp_path, ToolEnv, data=rows, limit=6, resume=True) == result
    assert result["endings"] == {"terminated": 4, "reply_limit": 1, "content_filter": 1}
    assert result["cut_replies"] == {"length": 3, "content_filter": 1}
    assert (result["successes"], result["errors"], "dropped_fields" in result) == (2, 0, False)
    assert "1 failed by running out of tokens before any answer. Raise rollout.max_turn_tokens" in printed
    assert "1 failed by a reply that the endpoint filtered or refused" in printed
    assert summarise(list(agentgym.read_trees(tmp_path)))["cut_replies"] == 3


def test_an_empty_account_stops_the_evaluation_and_it_can_be_resumed(tmp_path, capsys):
    rows = [{"prompt": prompt, "answer": "4"} for prompt in "ab"]
    options = {"data": rows, "limit": 2, "concurrency": 1}
    with chat_server(in_turn(completion("4"), refusal(402, "Insufficient Balance"), completion("4"))) as server:
        with pytest.raises(ConfigError, match="Insufficient Balance"):
            evaluate(server, tmp_path, ToolEnv, **options)
        assert "--resume" in capsys.readouterr().out
        assert evaluate(server, tmp_path, ToolEnv, resume=True, **options)["successes"] == 2
    assert len(server.bodies) == 3


def test_bad_calls_are_observations_and_go_back_in_a_form_that_servers_accept(tmp_path):
    script = then(
        completion(calls=[("lookup", '{"name": "Hi')]),
        completion('<tool_call>{"name": "lookup"'),
        completion(calls=[("lookup", '{"name": "A"}'), ("lookup", '{"name": "B"}')]),
        completion("<think>No idea.</think>Paris"),
    )
    with chat_server(script) as server:
        evaluate(server, tmp_path, env_options={"max_calls": 1})
    [episode] = next(agentgym.read_trees(tmp_path)).episodes
    assert [turn.errors for turn in episode.turns] == [["malformed"], ["malformed"], [], []]
    assert episode.messages()[-1].content == "Paris"
    sent = server.bodies[-1]["messages"]
    for index, message in enumerate(sent):
        for offset, call in enumerate(message.get("tool_calls", ()), 1):
            assert re.fullmatch(r"\w+", call["function"]["name"])
            assert isinstance(json.loads(call["function"]["arguments"]), dict)
            assert sent[index + offset]["tool_call_id"] == call["id"]


def test_compact_calls_give_the_server_the_text_that_a_local_model_reads(tiny_model):
    from transformers import AutoTokenizer

    with chat_server(then(completion('lookup("A") and more'), completion('answer("Oslo")'))) as server:
        agent = {"name": server.url, "model": "m", "tool_format": "compact"}
        [remote] = agentgym.collect("Lookup-v0", agent, limit=1, stop=[")", "\n"])
    [local] = agentgym.collect("Lookup-v0", tiny_model, limit=1, max_turns=1, max_turn_tokens=1)
    first, second = server.bodies
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    text = tokenizer.apply_chat_template(first["messages"], tokenize=False, add_generation_prompt=True)
    assert (text, "tools" in first, first["stop"]) == (local.episodes[0].prompt.text, False, ["\n"])
    assert [message["content"] for message in second["messages"][-2:]] == ['lookup("A")', "No record of A."]
    assert remote.episodes[0].ending == "terminated"


def test_a_field_inside_a_table_of_the_request_is_given_with_dots(cli, tmp_path):
    extra = ["model.extra_body.chat_template_kwargs.enable_thinking=false", "model.extra_body.top_p=0.5"]
    with chat_server(solver) as server:
        command = ["eval", "Lookup-v0", *extra, "--agent", server.url, "--model", "m", "--limit", 1, "--out", tmp_path]
        assert cli(*command)[0] == 0
        assert cli(*command, "--resume")[0] == 0
    first = server.bodies[0]
    assert (first["chat_template_kwargs"], first["top_p"]) == ({"enable_thinking": False}, 0.5)
    assert "chat_template_kwargs.enable_thinking" not in first


def test_an_evaluation_that_began_with_a_dot_in_a_fields_name_goes_on_as_it_began(tmp_path, caplog):
    as_once_stored = {"extra_body": {"a.b": 1}, "retries": 0}
    with chat_server(in_turn(refusal(503, "Busy."), completion("Oslo"))) as server:
        first = evaluate(server, tmp_path, agent=as_once_stored, retries=0, max_turns=1)
        resumed = evaluate(server, tmp_path, agent={"extra_body": {"a": {"b": 1}}}, resume=True, max_turns=1)
        with pytest.raises(ConfigError, match="cannot be resumed"):
            evaluate(server, tmp_path, agent={"extra_body": {"a": {"b": 2}}}, resume=True, max_turns=1)
    assert (first["errors"], resumed["errors"]) == (1, 0)
    assert [(body.get("a.b"), body.get("a")) for body in server.bodies] == [(1, None)] * 2
    assert "a.b" in caplog.text
