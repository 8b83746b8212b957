"""The small model on the smoke suite, in this process and through `transformers serve`."""

import pytest

import agentgym
from tests.support.transformers_server import served

pytestmark = pytest.mark.long


def replies(folder):
    return {
        (tree.env, tree.task): [turn.action.messages[0].text for turn in tree.episodes[0].turns]
        for tree in agentgym.read_trees(folder)
    }


def test_the_server_and_the_local_model_play_the_smoke_suite_alike(small_model, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    local = agentgym.evaluate("smoke", {"name": small_model, "device": "cpu"}, out=tmp_path / "local")
    with served(small_model, tmp_path / "server.log", "--device", "cpu", "--max-model-len", "400") as url:
        agent = {"name": url, "model": small_model, "tool_format": "compact"}
        remote = agentgym.evaluate("smoke", agent, out=tmp_path / "served", concurrency=4)
        [native] = agentgym.evaluate(
            "Lookup-v0", url, model=small_model, limit=2, max_turn_tokens=8, out=tmp_path / "native"
        )
        rows = [{"prompt": "many words " * 400, "answer": "x"}]
        [overflow] = agentgym.evaluate(agentgym.ToolEnv, agent, data=rows, out=tmp_path / "overflow")
        with pytest.raises(agentgym.ConfigError, match="usually ends in /v1"):
            agentgym.evaluate("smoke", url.removesuffix("/v1"), model=small_model, out=tmp_path / "wrong")

    assert [result["errors"] for result in (*local, *remote, native)] == [0] * 7
    assert overflow["endings"] == {"token_limit": 1}
    assert local[0]["successes"] + local[1]["successes"] > 0
    here, there = replies(tmp_path / "local"), replies(tmp_path / "served")
    # Both are greedy. The server encodes earlier replies again, which may tip a later turn.
    assert [turns[0] for turns in here.values()] == [there[task][0] for task in here]
    for result in agentgym.compare(tmp_path / "local", tmp_path / "served"):
        assert result["ci95"][0] < 0 < result["ci95"][1]
