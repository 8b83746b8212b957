"""Numbers from the methods' own code, each run through the plug-ins that a recipe selects.

Every case of every file in `vectors/` is run. A file whose method has no runner here fails.
"""

import importlib
import json
import pkgutil
from pathlib import Path

import pytest

from tests import support

FILES = [json.loads(path.read_text()) for path in sorted((Path(__file__).parent / "vectors").glob("*.json"))]
RUNNERS = {}
for module in pkgutil.iter_modules(support.__path__):
    if module.name.endswith("_runners"):
        RUNNERS |= vars(importlib.import_module(f"tests.support.{module.name}"))


def assert_close(got, expected, tolerance):
    if isinstance(expected, dict):
        assert got.keys() == expected.keys()
        for key in expected:
            assert_close(got[key], expected[key], tolerance)
    elif isinstance(expected, list):
        for pair in zip(got, expected, strict=True):
            assert_close(*pair, tolerance)
    elif expected is None or isinstance(expected, str):
        assert got == expected
    else:
        assert abs(got - expected) <= tolerance["abs"] + tolerance["rel"] * abs(expected)


@pytest.mark.parametrize(
    ("file", "case"), [pytest.param(f, case, id=f"{f['method']}: {case['name']}") for f in FILES for case in f["cases"]]
)
def test_matches_the_reference(file, case):
    run = RUNNERS[file["method"]]
    assert_close(run(case["params"], case["inputs"]), case["expected"], file["tolerance"])
