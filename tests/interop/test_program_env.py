"""A program as an environment: its protocol, its failures, and what it leaves behind."""

import asyncio
import contextlib
import itertools
import json
import subprocess
import sys
import time

import httpx
import openai
import psutil
import pytest

import agentgym
from agentgym import ConfigError, ForkError, InfrastructureError, ProgramEnv, ToolCall
from tests.interop.test_program_tokens import DATA, ECHO, program, user

# For commands, since importing openai in each would take a second.
CLIENT = """
import http.client, json, os, subprocess, sys, time
def ask(text):
    connection = http.client.HTTPConnection(os.environ["OPENAI_BASE_URL"].split("/")[2])
    body = json.dumps({"messages": [{"role": "user", "content": text}]})
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    connection.request("POST", "/v1/chat/completions", body, headers)
    return json.load(connection.getresponse())["choices"][0]["message"]["content"]
"""
WITH_A_CHILD = "ask(f\"{os.getpid()} {subprocess.Popen(['sleep', '60']).pid}\")\n"


def command(code, *arguments):
    return [sys.executable, "-S", "-c", CLIENT + code, *arguments]


def play(source, agent=lambda messages, tools: "x", options=None, **rollout):
    [tree] = agentgym.collect(lambda: ProgramEnv(source, **{"data": DATA} | (options or {})), agent, **rollout)
    return tree.episodes[0] if len(tree.episodes) == 1 else tree


def all_end(pids):
    def alive(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 10
    while any(map(alive, pids.split())) and time.monotonic() < deadline:
        time.sleep(0.02)
    return len(pids.split()) == 2 and not any(map(alive, pids.split()))


def test_a_command_gets_its_task_as_text_and_neither_the_answer_nor_the_users_keys(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "ANTHROPIC_API_KEY", "A_COPY"):
        monkeypatch.setenv(name, "hidden-key" if name in ("OPENAI_API_KEY", "A_COPY") else "hidden-too")
    monkeypatch.setenv("SEARCH_API_KEY", "wanted")
    prompt = 'é "$(exit 1)"; {prompt}\n'
    data = [{"prompt": prompt, "answer": "hidden-answer", "hint": [1]}]
    code = "ask(json.dumps([sys.stdin.buffer.read().decode(), sys.argv[1], dict(os.environ)]))"
    options = {"data": data, "fields": ["hint"], "keep_env": ["SEARCH_API_KEY"]}
    tree = play(command(code, "{prompt}"), options=options, sampler={"samples": 2})
    first, second = (episode.prompt.messages[0].content for episode in tree.episodes)
    stdin, argument, environment = json.loads(first)
    assert (stdin, argument, "hidden-" in first) == (prompt, prompt, False)
    assert (json.loads(environment["AGENTGYM_FIELDS"]), environment["SEARCH_API_KEY"]) == ({"hint": [1]}, "wanted")
    assert environment["OPENAI_API_KEY"] != json.loads(second)[2]["OPENAI_API_KEY"]


@pytest.mark.parametrize("kept", [[], ["ANTHROPIC_API_KEY", "OPENAI_AGENTS_DISABLE_TRACING"]], ids=["usual", "kept"])
def test_a_command_is_pointed_away_from_anthropic_and_from_tracing_unless_the_user_keeps_those(monkeypatch, kept):
    own = {"ANTHROPIC_API_KEY": "own-key", "ANTHROPIC_AUTH_TOKEN": "own-token", "ANTHROPIC_BASE_URL": "own-url"}
    own |= {"OPENAI_AGENTS_DISABLE_TRACING": "0"}
    for name, value in (own | {"A_COPY": "own-key"}).items():
        monkeypatch.setenv(name, value)
    episode = play(command("ask(json.dumps(dict(os.environ)))"), options={"keep_env": kept})
    given = json.loads(episode.prompt.messages[0].content)
    usual = {
        "ANTHROPIC_API_KEY": given["OPENAI_API_KEY"],
        "ANTHROPIC_BASE_URL": given["OPENAI_BASE_URL"],
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
    }
    assert {name: given[name] for name in [*own, "A_COPY"] if name in given} == (own if kept else usual)


@pytest.mark.parametrize(
    ("code", "options", "rollout", "ending", "errors"),
    [
        ("print(ask('more'))", {}, {}, "terminated", []),
        ("print('x'); int(ask('a number'))", {}, {}, "terminated", ["raised"]),
        ("while True: ask('more')", {}, {"max_turns": 3}, "turn_limit", []),
        pytest.param("time.sleep(60)", {}, {"episode_timeout": 3}, "time_limit", [], marks=pytest.mark.slow),
        pytest.param("time.sleep(60)", {"timeout": 3}, {}, "truncated", ["timeout"], marks=pytest.mark.slow),
    ],
    ids=["answer", "crash", "turns", "episode time", "own time"],
)
def test_every_ending_is_the_agents_own_and_leaves_no_process(code, options, rollout, ending, errors):
    episode = play(command(WITH_A_CHILD + code), options=options, **rollout)
    assert (episode.ending, episode.turns[-1].errors, episode.error, episode.retries) == (ending, errors, None, 0)
    assert episode.success == bool(episode.reward) == code.startswith("print(ask")
    assert ("ValueError" in episode.messages()[-1].content) == ("raised" in errors)
    assert all_end(episode.prompt.messages[0].content)


@pytest.mark.slow
def test_a_run_that_is_killed_takes_its_programs_along():
    code = f"import agentgym\nenv = agentgym.ProgramEnv({command(WITH_A_CHILD)}, {DATA})\n"
    code += "print(env.reset()[0], flush=True)\ninput()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as run:
        pids = run.stdout.readline()
        run.kill()
    assert all_end(pids)


def test_only_the_end_of_a_flood_of_output_is_kept():
    lengths = []
    play(command("ask('a'); print('y' * 5_000_000, 'x')"), options={"reward": lambda out, _: lengths.append(out) or 0})
    assert [(len(out), out[-3:]) for out in lengths] == [(2**20 - 1, "y x")]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("no-such-program --flag", {}, "not on the PATH"),
        ([], {}, "give a command"),
        ("python 'open", {}, "not a command"),
        (["sh", "-c", "echo {prompt}"], {}, "by itself"),
        (command("import absent"), {}, "(?s)before its first request.*No module named 'absent'"),
        (command("print('x')"), {}, "OPENAI_BASE_URL"),
        (command("", "{prompt}"), {"data": [{"prompt": "a\0", "answer": "x"}]}, "could not be started"),
        (lambda prompt: "x", {}, r"function\(prompt, base_url, api_key\)"),
        (command(""), {"fields": ["answr"]}, 'Did you mean "answer"'),
        (command(""), {"data": [{"prompt": "a"}]}, 'no "answer"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_program_that_cannot_start_stops_the_run(source, options, message):
    with pytest.raises(ConfigError, match=message):
        play(source, options=options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 2}, "n=2"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": [ECHO], "tool_choice": "required"}, "tool_choice"),
        ({"extra_body": {"messages": [user([{"type": "image_url", "image_url": {"url": "x"}}])]}}, "fetches no URL"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_not_blamed_on_the_model(options, message):
    with pytest.raises(ConfigError, match=message):
        play(program(lambda ask: [ask(user("a")), ask(user("b"), **options)]))


def test_the_server_refuses_bad_requests_and_goes_on_and_is_gone_afterwards():
    seen = {}

    def run(prompt, base_url, api_key):
        url, good = f"{base_url}/chat/completions", {"messages": [user("a")]}
        with httpx.Client(headers={"Authorization": f"Bearer {api_key}"}, trust_env=False) as http:
            bad = [b"{", b"[]", b'{"messages": []}', b'{"messages": [{"role": "king"}]}', b" " * (64 * 2**20 + 1)]
            seen["replies"] = [http.post(url, content=content) for content in bad] + [
                http.post(url, json=good | {"max_tokens": 0}),
                http.post(url, json=good, headers={"Authorization": "Bearer other"}),
                http.post(f"{base_url}/embeddings", json=good),
            ]
        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            seen["models"], seen["url"] = [m.id for m in [*client.models.list(), client.models.retrieve("m")]], url
            with client.chat.completions.stream(model="m", stream_options={"include_usage": True}, **good) as stream:
                return stream.get_final_completion().choices[0].message.content

    episode = play(run)
    assert (episode.success, len(episode.turns), seen["models"]) == (True, 1, ["agentgym", "m"])
    assert [reply.status_code for reply in seen["replies"]] == [400, 400, 400, 400, 413, 400, 401, 400]
    assert "messages.0.role" in seen["replies"][3].json()["error"]["message"]
    assert seen["url"].startswith("http://127.0.0.1:")


def test_odd_values_in_a_request_are_refused_or_served_and_never_an_error(tiny_model):
    properties = {"a": {"type": "array", "items": True}, "b": {"anyOf": [True]}, "c": {"enum": None}, "d": {"$ref": 1}}
    loose_tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}
    extras = [{"max_tokens": float("nan")}, {"stop": "\ud800"}, {"tools": [loose_tool]}, {"max_tokens": 10**30}]
    statuses = []

    def run(prompt, base_url, api_key):
        with httpx.Client(headers={"Authorization": f"Bearer {api_key}"}, verify=False, timeout=None) as http:
            for extra in extras:
                body = json.dumps({"messages": [user("a")]} | extra)
                statuses.append(http.post(f"{base_url}/chat/completions", content=body).status_code)
        return "x"

    episode = play(run, tiny_model, max_turn_tokens=2, retries=0)
    assert (statuses, episode.error) == ([400, 400, 200, 200], None)


async def test_concurrent_requests_each_get_their_own_reply_and_continue_their_own_history():
    async def run(prompt, base_url, api_key):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:

            async def talk(name):
                messages = [user(name)]
                for _ in range(2):
                    reply = await client.chat.completions.create(model="m", messages=messages)
                    messages += [reply.choices[0].message, user("more")]
                return messages[-2].content

            return " ".join(await asyncio.gather(*map(talk, "abc")))

    episode = play(run, lambda messages, tools: f"{messages[0].content}{len(messages)}")
    assert episode.messages()[-1].content == "a3 b3 c3"
    assert sorted(len(turn.action.path()) for turn in episode.turns) == [2, 2, 2, 4, 4, 4]


async def test_a_request_whose_client_has_gone_takes_no_turn_and_closing_answers_the_rest():

    given = []

    async def run(prompt, base_url, api_key):
        given.append(openai.AsyncOpenAI(base_url=base_url, api_key=api_key, max_retries=0))
        await given[0].chat.completions.create(model="m", messages=[user("first")])
        await asyncio.Event().wait()

    env = ProgramEnv(run, DATA)
    await env.areset()
    create = given[0].chat.completions.create
    with pytest.raises(openai.APITimeoutError):
        await create(model="m", messages=[user("impatient")], timeout=0.3)
    await given[0].models.list()  # by when the server has seen the other connection close
    refused = asyncio.ensure_future(create(model="m", messages=[user("patient")]))
    assert (await env.astep("x"))[0] == "patient"
    await env.aclose()
    with pytest.raises(openai.BadRequestError, match="episode has ended"):
        await refused
    await given[0].close()


def test_calls_have_distinct_ids_and_one_that_cannot_be_read_is_never_an_answer():
    calls = []

    def talk(ask):
        messages = [user("a")]
        for _ in range(2):
            messages.append(ask(*messages, tools=[ECHO]).choices[0].message)
            calls.extend(messages[-1].tool_calls)
            messages += [{"role": "tool", "tool_call_id": call.id, "content": "?"} for call in messages[-1].tool_calls]
        calls.extend(ask(*messages, tools=[ECHO], parallel_tool_calls=False).choices[0].message.tool_calls)

    episode = play(program(talk), lambda messages, tools: [ToolCall("echo", {"a": {1}}), ToolCall("", error="broken")])
    assert len({call.id for call in calls}) == len(calls) == 5
    assert len(episode.turns[-1].action.path()) == 6
    with pytest.raises(json.JSONDecodeError):
        json.loads(calls[1].function.arguments)


def test_an_agent_in_text_never_sees_what_it_wrote_past_a_stop_string():
    def talk(ask):
        first = ask(user("a"), stop="Result:").choices[0].message
        return ask(user("a"), first, user("b")).choices[0].message.content

    episode = play(program(talk), lambda messages, tools: messages[1].content if messages[1:] else "xResult: made up")
    assert episode.success


def test_a_graders_failure_an_outage_and_a_program_that_never_asks_are_errors():
    assert "ZeroDivisionError" in play(program(lambda ask: ask(user("a"))), options={"reward": lambda *_: 1 / 0}).error

    def outage(ask):
        ask(user("a"))
        raise InfrastructureError("The search service is down.")

    assert play(program(outage), retries=0).error == "The search service is down."
    with pytest.raises(InfrastructureError, match=r"no request in 0\.1 s"):
        ProgramEnv(["sleep", "60"], DATA, timeout=0.1).reset()


def test_tree_sampling_needs_replay_and_then_shares_turns_across_a_compaction():
    draws = itertools.count()

    def talk(ask):
        first = ask(user("a")).choices[0].message.content
        history = [user(f"notes {first}"), ask(user(f"notes {first}")).choices[0].message]
        return ask(*history, user("end")).choices[0].message.content

    def agent(messages, tools):
        return f"draw{next(draws)}"

    sampler = {"name": "tree", "trees": 1, "branches": 8}
    with pytest.raises(ForkError, match="neither forked nor replayed"):
        play(program(talk), agent, sampler=sampler)
    assert next(draws) == 0
    tree = play(program(talk), agent, {"replayable": True}, sampler=sampler)
    assert {len(set(episode.turns) & set(tree.episodes[0].turns)) for episode in tree.episodes} == {0, 1, 2, 3}
    for first, second, third in (episode.turns for episode in tree.episodes):
        seen = [message.content for node in third.action.parent.path() for message in node.messages]
        assert seen == [f"notes {first.action.text}", second.action.text, "end"]
        assert second.action in third.action.path()


def test_a_replay_that_differs_before_its_last_message_is_caught():
    draws = itertools.count()
    talk = program(lambda ask: [ask(user("a")), ask(user(str(next(draws))), user("same")), ask(user("end"))])
    tree = play(talk, options={"replayable": True}, sampler={"name": "tree", "trees": 1, "branches": 8}, retries=0)
    shared = [episode for episode in tree.episodes[1:] if episode.turns[:2] == tree.episodes[0].turns[:2]]
    assert shared
    assert all("replay took another course" in episode.error for episode in shared)
