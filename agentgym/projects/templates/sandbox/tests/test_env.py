import pytest

import agentgym
from agentgym import ToolCall

ENV = "my_project:MyProject-v0"
TASK = {
    "prompt": "Remove the lines that mention pears from order.txt.",
    "file": "order.txt",
    "word": "pears",
    "lines": ["2 pears", "5 plums", "1 pears"],
}


@pytest.fixture
def env():
    with agentgym.make(ENV, data=[TASK], heldout=0) as env:
        env.reset(seed=0)
        yield env


def test_the_environment_passes_its_check():
    report = agentgym.check(ENV, episodes=1, strict=True)
    assert report.passed, str(report)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("grep -v pears order.txt > new.txt && mv new.txt order.txt", 1),
        ("grep -v pears order.txt", 0),
        ("sed -i 1d order.txt", 0),
        ("rm order.txt", 0),
    ],
)
def test_the_reward(env, command, expected):
    env.step(ToolCall("shell", {"command": command}))
    _, reward, *_ = env.step("Done.")
    assert reward == expected


def test_the_agent_cannot_read_your_files(env, tmp_path):
    private = tmp_path / "private.txt"
    private.write_text("secret")
    observation, *_ = env.step(ToolCall("shell", {"command": f"cat {private}"}))
    assert "No such file" in observation
