"""`check` finds state that episodes share, even if doing a thing twice is the same as doing it once."""

import agentgym
from agentgym import ToolCall


class Lamp(agentgym.ToolEnv):
    """Only the reward shows whether the lamp is lit."""

    def setup(self, task):
        self.room = {"lit": False}
        return "Light the lamp."

    @agentgym.tool
    def light(self) -> str:
        """Light the lamp."""
        self.room["lit"] = True
        return "Done."

    def grade(self, answer):
        return self.room["lit"]

    def oracle(self):
        return "It is lit." if self.room["lit"] else ToolCall("light")


class SharedLamp(Lamp):
    room = {}  # noqa: RUF012

    def setup(self, task):
        self.room["lit"] = False
        return "Light the lamp."


class SharedNote(agentgym.ToolEnv):
    """No action changes the note, and only the start of an episode does."""

    desk = {}  # noqa: RUF012

    def setup(self, task):
        self.desk["note"] = str(self.np_random.integers(10**9))
        return "What does the note say?"

    def grade(self, answer):
        return answer == self.desk["note"]

    def oracle(self):
        return self.desk["note"]


def fork_finding(env):
    [finding] = [each for each in agentgym.check(env).findings if each.name == "fork"]
    return finding


def test_state_on_self_passes():
    assert fork_finding(Lamp).status == "passed"


def test_a_win_in_a_fork_must_not_be_a_win_in_its_parent():
    finding = fork_finding(SharedLamp)
    assert finding.status == "failed"
    assert "playing a fork changed its parent" in finding.detail


def test_the_start_of_one_episode_must_not_change_another():
    finding = fork_finding(SharedNote)
    assert finding.status == "failed"
    assert "starting another episode changed this one" in finding.detail
