"""`SWE-v0`."""

import os
from pathlib import Path
from typing import Any, Literal

from agentgym.base.concurrency import in_thread
from agentgym.base.errors import ConfigError, InfrastructureError, require_extra, suggest
from agentgym.base.validation import SandboxSeconds, validate
from agentgym.core.messages import Action
from agentgym.core.tasks import Data, Task, load_laid_out
from agentgym.envs.editor import EditorEnv
from agentgym.envs.options import DefaultFloat, warn_of_unused
from agentgym.envs.sandbox_env import MAX_COMMAND_BYTES
from agentgym.envs.swe import grading, official, repairs, runners, similarity
from agentgym.envs.swe.records import LAYOUT, patched_paths
from agentgym.envs.swe.verdict import Results, unmet_tests
from agentgym.envs.swe.workspace import FRESH_HISTORY, local_workspace
from agentgym.gym.tools import tool
from agentgym.sandboxes.backends import choose_backend
from agentgym.sandboxes.sandbox import Sandbox
from agentgym.sandboxes.spec import SandboxEnded

_MAX_COMPARED_FILES = 200
_TEST_SECONDS = DefaultFloat(1800)
_true_fixes: dict[tuple[Task, str], Results] = {}  # the runs that resolved their task, by task and set-up


class SWE(EditorEnv):
    """Change a repository so that hidden tests pass.

    Args:
        data: SWE-bench records. Without it, a few built-in repairs.
        source: A local tree or clone to use in place of the official image. It, `python` and `image` may
            hold `{instance_id}`, `{repo}` and `{version}`.
        grading: "tests", or "similarity" for SWE-RL's likeness to the true fix.
        grade_time_limit: Seconds for the tests.
    """

    system_prompt = "Fix the problem in the repository in the working folder, then submit. Hidden tests will check it."

    def __init__(
        self,
        data: Data | None = None,
        *,
        heldout: float | Data | None = None,
        source: str | os.PathLike[str] | None = None,
        grading: Literal["tests", "similarity"] = "tests",
        grade_time_limit: float = _TEST_SECONDS,
        max_turns: int = 50,
        max_observation_chars: int = 8000,
        **options: Any,
    ) -> None:
        super().__init__(max_turns=max_turns, max_observation_chars=max_observation_chars, **options)
        if grading not in ("tests", "similarity"):
            raise ConfigError(f'There is no grading "{grading}". {suggest(str(grading), ["tests", "similarity"])}')
        if source is not None and data is None:
            raise ConfigError("source is where the records' code is. Give the records as data too.")
        if data is None:
            warn_of_unused("data", heldout=heldout)
        self._by_tests = grading == "tests"
        if not self._by_tests:
            warn_of_unused('grading="tests"', grade_time_limit=grade_time_limit)
        self.grade_time_limit = validate("grade_time_limit", grade_time_limit, SandboxSeconds)
        self._templates = {name: self._given.pop(name) for name in ("python", "image") if name in self._given}
        self._source = source and os.fspath(source)
        self._is_built_in = data is None
        self._is_official = data is not None and source is None
        self.tasks = repairs.repair_tasks() if data is None else load_laid_out(data, heldout, LAYOUT)
        if self._is_official:
            require_extra("swe", "SWE-v0 without a local source", "swebench")
            choose_backend(self._backend, needs_docker=True)

    def _find_workspace(self, task: Task) -> dict[str, Any]:
        """The sandbox options that give it the task's repository and Python."""

        def filled(template: str) -> str:
            for name in ("instance_id", "repo", "version"):
                template = template.replace(f"{{{name}}}", str(task.get(name, "")))
            return template

        given: dict[str, Any] = {name: filled(template) for name, template in self._templates.items()}
        if self._is_official:
            offline = {} if self._given.get("network") else {"PIP_NO_INDEX": "1"}  # or pip retries for minutes
            return {"image": official.image(task), "workdir": official.WORKDIR, "env": offline} | given
        source = Path(filled(self._source)).expanduser().absolute() if self._source else None
        if source is not None and not source.is_dir():
            raise ConfigError(f"{source}: no such folder for task {task.id}. Check source, or leave the record out.")
        folder = local_workspace(task, source)
        env = {"PYTHONPATH": "/workspace/src:src"} if (folder / "src").is_dir() else {}
        return {"source": folder, "env": env} | given

    def sandbox_options(self, task: Task) -> dict[str, Any]:
        return {"time_limit": 120.0, "processes": 256, "memory_mb": 4096, "disk_mb": 2048} | self._workspace_options

    async def setup(self, task: Task) -> None:
        self._workspace_options = await in_thread(self._find_workspace, task)
        self._start = await self._prepare(self.sandbox)
        if self._is_official:
            await self.sandbox.run(official.ACTIVATE)

    async def _prepare(self, sandbox: Sandbox) -> str:
        """Returns the id of the repository's only commit."""
        script = f"{FRESH_HISTORY if self._is_official else ''}git rev-parse HEAD"
        result = await sandbox.execute(["sh", "-c", script], timeout=600)
        if not result.ok:
            reason = result.stderr.decode(errors="replace").strip()[-300:]
            raise InfrastructureError(f"git failed in the sandbox of {self.task.id}: {reason}")
        return result.output.strip()

    @tool
    async def submit(self) -> None:
        """Hand in the repository as it stands."""
        self.finish()

    async def grade(self, answer: str) -> float:
        await self.sandbox.stop_processes()
        result = await grading.changes_since(self.sandbox, self._start, self.task)
        if not result.ok or len(result.stdout) > grading.MAX_DIFF_BYTES:
            return 0.0  # the agent has wrecked its repository, or filled it
        if self._by_tests:
            return await self._grade_by_tests(result.stdout)
        return await self._grade_by_similarity(result.stdout, answer)

    @property
    def _true_fix(self) -> str:
        """git refuses a patch that has lost its last line break."""
        return str(self.task["patch"]).removesuffix("\n") + "\n"

    async def _test(self, diff: str | bytes) -> Results:
        async with self.fresh_sandbox() as sandbox:
            await self._prepare(sandbox)
            if self._is_built_in:
                applied = await grading.apply_diff(sandbox, diff) is not None
                run_tests = repairs.run_tests
            else:
                applied = await grading.apply_with_tests(sandbox, self.task, diff, is_official=self._is_official)
                run_tests = runners.run_official if self._is_official else runners.run_local
            if not applied:
                return Results(problem="It does not apply to the source.")
            return await run_tests(sandbox, self.task, self.grade_time_limit)

    async def _grade_by_tests(self, diff: bytes) -> float:
        run = await self._test(diff)
        if not unmet_tests(self.task, run):
            return 1.0
        return float(not unmet_tests(self.task, run, await self._test_true_fix()))

    async def _test_true_fix(self) -> Results:
        """A failure is the agent's only where the true fix succeeds. Otherwise this raises an error."""
        key = (self.task, repr([self._backend, self._workspace_options, self._given, self.grade_time_limit]))
        if key in _true_fixes:
            return _true_fixes[key]
        try:
            run = await self._test(self._true_fix)
        except SandboxEnded as error:
            run = Results(problem=str(error))
        if unmet := unmet_tests(self.task, run, run):
            raise InfrastructureError(
                f"Even the true fix of {self.task.id} fails {len(unmet)} of its tests, such as {unmet[0]}. "
                f"{run.problem or self._likely_causes()}"
            )
        _true_fixes[key] = run
        return run

    def _likely_causes(self) -> str:
        network = "" if self._given.get("network") else " If the tests need the network, set network=true."
        return f"Check that its Python has pytest and the project's dependencies.{network}"

    async def _grade_by_similarity(self, diff: bytes, answer: str) -> float:
        """Compares the true fix with the repository's changes, or if there are none with a reply in SWE-RL's format."""
        async with self.fresh_sandbox() as ours, self.fresh_sandbox() as theirs:
            for sandbox in (ours, theirs):
                await self._prepare(sandbox)
            if await grading.apply_diff(theirs, self._true_fix) is None:
                raise InfrastructureError(f"The true fix of {self.task.id} does not apply to its source.")
            fixed = await _texts(theirs, patched_paths(self.task["patch"]), "")
            if not diff and answer.strip():
                edits = similarity.parse_edits(answer)
                originals = await _texts(theirs, [*fixed, *(path for path, _, _ in edits)], "HEAD")
                return await in_thread(similarity.reward_for_edits, edits, originals, fixed)
            changes = await grading.apply_diff(ours, diff)
            if changes is None or len(changes) > _MAX_COMPARED_FILES:
                return 0.0
            originals = await _texts(theirs, [*fixed, *changes], "HEAD")
            edited = await _texts(ours, list(changes), "")
        return await in_thread(similarity.similarity, originals, edited, fixed)

    def oracle(self) -> Action:
        patch = self._true_fix
        if len(patch.encode()) > MAX_COMMAND_BYTES:
            return self._next_command_on(patch.encode(), "git apply -")
        return self._next_command([f"git apply - <<'END_OF_THE_FIX'\n{patch}END_OF_THE_FIX"])


async def _texts(sandbox: Sandbox, paths: list[str], revision: str) -> dict[str, str]:
    """Files as they are in a commit, or with no revision in the index. A missing one is empty."""
    return {path: (await grading.git(sandbox, "show", f"{revision}:{path}")).output for path in dict.fromkeys(paths)}
