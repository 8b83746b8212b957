import importlib
import sys

import pytest

import agentgym


def test_both_directions_name_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "verifiers", None)
    monkeypatch.delitem(sys.modules, "agentgym_verifiers", raising=False)
    with pytest.raises(agentgym.ConfigError, match=r"\[verifiers\]"):
        agentgym.make("Verifiers-v0", taskset="gsm8k")
    with pytest.raises(agentgym.ConfigError, match=r"\[verifiers\]"):
        importlib.import_module("agentgym_verifiers")
