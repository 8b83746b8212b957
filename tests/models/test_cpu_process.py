"""OpenMP reads its settings once, so each test loads torch in a process of its own."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP")

LOAD_TORCH = """
import os
from agentgym.models.local.cpu.process import import_torch

import_torch()
print(os.environ.get("GOMP_SPINCOUNT"))
"""


@pytest.mark.parametrize(
    ("chosen", "spins", "inherited"),
    [({}, "2500", "None"), ({"OMP_WAIT_POLICY": "PASSIVE"}, "0", "None"), ({"GOMP_SPINCOUNT": "7"}, "7", "7")],
)
def test_a_users_spin_count_is_kept_and_ours_is_not_inherited(chosen, spins, inherited):
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_", "MKL_"))}
    variables |= {"OMP_DISPLAY_ENV": "VERBOSE", "OMP_NUM_THREADS": "2", **chosen}
    ran = subprocess.run([sys.executable, "-c", LOAD_TORCH], env=variables, capture_output=True, text=True, timeout=120)
    assert ran.returncode == 0, ran.stderr
    assert f"GOMP_SPINCOUNT = '{spins}'" in ran.stderr
    assert ran.stdout.strip() == inherited
