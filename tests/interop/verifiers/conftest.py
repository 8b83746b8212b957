"""verifiers is imported only by fixtures and tests, since the main environment collects this folder without it."""

import asyncio
import contextlib
import json
import sys

import pytest

from tests.support.chat_server import chat_server, completion


@pytest.fixture
def vf(monkeypatch, tmp_path):
    """verifiers, with its working files in the test's folder and no account."""
    module = pytest.importorskip("verifiers.v1", reason="needs the environment of `make test-verifiers`")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PRIME_RUNS_MODE", "disabled")
    monkeypatch.setenv("VF_RUN_ID", "test")  # or its runner would set this for good
    monkeypatch.setattr("verifiers.v1.runtimes.subprocess.CACHE_DIR", tmp_path / "cache")

    async def with_this_python(runtime, script, env=None, *, activate=True):
        """verifiers would download uv and the script's packages, which this environment has."""
        (tmp_path / "program.py").write_text(script)
        return [sys.executable, str(tmp_path / "program.py")]

    monkeypatch.setattr("verifiers.v1.runtimes.base.Runtime.prepare_uv_script", with_this_python)
    return module


@pytest.fixture
def endpoint():
    """Serves `model(messages)`, which gives a text or a list of calls, each a name and its arguments' JSON."""
    with contextlib.ExitStack() as servers:
        yield lambda model: servers.enter_context(chat_server(lambda body: _respond(model, body)))


def _respond(model, body):
    reply = model(body["messages"])
    if isinstance(reply, tuple):  # a refusal
        return reply
    status, whole = completion(reply) if isinstance(reply, str) else completion(calls=reply, finish="tool_calls")
    [choice] = whole["choices"]
    calls = choice["message"].get("tool_calls", [])
    for call in calls:
        call["id"] += f"-{len(body['messages'])}"
    whole |= {"id": "reply", "object": "chat.completion", "created": 0, "model": body["model"]}
    whole["usage"]["total_tokens"] = 12
    if not body.get("stream"):
        return status, whole
    for index, call in enumerate(calls):
        call["index"] = index
    choice["delta"] = choice.pop("message")
    return status, f"data: {json.dumps(whole | {'object': 'chat.completion.chunk'})}\n\ndata: [DONE]\n\n"


@pytest.fixture
def their_runner(vf, tmp_path):
    """What `vf-eval` runs, against a server on loopback. It gives the episodes."""
    from verifiers.v1.cli.eval.runner import run_eval
    from verifiers.v1.configs.cli.eval import EvalConfig

    def run(env, server, **more):
        client = {"type": "eval", "base_url": server.url, "api_key_var": "NO_SUCH_KEY"}
        local = {"push": False, "rich": None, "output_dir": tmp_path / "outputs", "model": "scripted", "client": client}
        config = EvalConfig.model_validate({"env": env, **local, **more})
        return asyncio.run(asyncio.wait_for(run_eval(config), 90))

    return run
