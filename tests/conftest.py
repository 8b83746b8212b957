import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers fill the cores, and idle threads would spin on them

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """Importing the tests makes millions of lasting objects, which every full garbage collection would go through."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"Nothing may be skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True, scope="session")
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AGENTGYM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    """What a test registers or loads from a file is gone after it."""
    import sys

    from agentgym.gym import registry

    monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith("_agentgym_file_")]:
        del sys.modules[name]
    sys.modules.pop("higher_lower", None)  # verifiers imports a file by its own name, and tests copy this one


@pytest.fixture(scope="session")
def benchmark_file():
    def find(name):
        path = Path(os.environ.get("AGENTGYM_DATA", "data"), name)
        if not path.is_file():
            pytest.skip(f"needs {name} in the folder that AGENTGYM_DATA names")
        return path.resolve()

    return find


@pytest.fixture(scope="session")
def gsm8k(benchmark_file):
    return benchmark_file("gsm8k/test.jsonl")


@pytest.fixture(scope="session")
def sandboxed():
    from tests.support.sandbox_setup import need

    need("bubblewrap")


@pytest.fixture(scope="session")
def chromium():
    from agentgym.base.errors import ConfigError, require_extra
    from agentgym.envs.miniwob.programs import find_programs

    try:
        require_extra("miniwob", "MiniWoB-v0", "miniwob", "selenium")
        find_programs()
    except ConfigError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def java():
    from agentgym.base.errors import ConfigError, require_extra
    from agentgym.envs.adapters.scienceworld_jvm import find_java

    try:
        require_extra("scienceworld", "ScienceWorld-v0", "scienceworld")
        find_java()
    except ConfigError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def running_browser(chromium):
    """Keeps one episode open, so that the module's other episodes share its browser and start none."""
    import agentgym

    env = agentgym.make("MiniWoB-v0")
    env.reset(seed=0)
    yield
    env.close()


@pytest.fixture(params=["bubblewrap", pytest.param("docker", marks=pytest.mark.slow)])
def either_sandbox(request):
    """An environment's options for each back end that isolates."""
    from tests.support.sandbox_setup import need

    return {"sandbox": request.param, **need(request.param)}


@pytest.fixture(scope="session")
def small_model():
    from transformers import AutoTokenizer

    try:
        AutoTokenizer.from_pretrained(SMALL_MODEL)
    except OSError:
        pytest.skip(f"needs {SMALL_MODEL} from Hugging Face")
    return SMALL_MODEL


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A folder with a real, randomly initialised Llama and a ChatML tokenizer."""
    from tests.support import models

    folder = tmp_path_factory.mktemp("tiny-model")
    models.tiny("llama").save_pretrained(folder)
    models.tokenizer("smollm2").save_pretrained(folder)
    return str(folder)


@pytest.fixture
def own(tmp_path):
    from tests.support import runs

    (tmp_path / "own.py").write_text(runs.OWN_CODE)
    return tmp_path / "own.py"


@pytest.fixture
def train(tiny_model, tmp_path, own):
    """Two steps of the tiny model, with overrides."""
    import agentgym
    from tests.support import runs

    def run(*overrides, out="run", progress=False, resume=False):
        recipe = runs.small_recipe(tiny_model, own)
        return agentgym.train(recipe, overrides, out=tmp_path / out, progress=progress, resume=resume)

    return run


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command in this process, and returns its exit status, output and error output."""
    from agentgym.cli.main import main

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["agentgym", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capsys.readouterr()

    return run
