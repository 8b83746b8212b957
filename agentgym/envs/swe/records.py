"""Reads SWE-bench records."""

import json
import re

from agentgym.core.tasks import Layout, Task


def patched_paths(patch: str) -> list[str]:
    """The files that a patch makes, changes or deletes."""
    pairs = re.findall(r"^--- (?:a/(.+?)|/dev/null)\t?\n\+\+\+ (?:b/(.+?)|/dev/null)\t?$", patch, re.MULTILINE)
    pairs += re.findall(r"^diff --git a/(.+?) b/(.+)$", patch, re.MULTILINE)
    return list(dict.fromkeys(path for pair in pairs for path in pair if path))


def _record(row: Task) -> Task:
    fields = {name: row[name] for name in ("instance_id", "patch", "test_patch")}
    fields |= {name: row[name] for name in ("repo", "base_commit", "split") if row.get(name)}
    fields["version"] = str(row.get("version") or "")
    for name in ("FAIL_TO_PASS", "PASS_TO_PASS"):
        tests = json.loads(row[name]) if isinstance(row[name], str) else row[name]
        if not isinstance(tests, list) or not all(isinstance(test, str) for test in tests):
            raise ValueError(f"{name} must be a list of test names")
        fields[name] = tests
    if not fields["FAIL_TO_PASS"]:
        raise ValueError("FAIL_TO_PASS is empty, so doing nothing would solve it")
    return Task(row["instance_id"], row.prompt, fields)


LAYOUT = Layout(("problem_statement",), _record)
