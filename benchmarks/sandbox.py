"""Sandbox speed and memory against GEM's Python tool and Docker, as one JSON object.

Needs bubblewrap, a Docker daemon with the image of sandboxes/python, and an otherwise idle machine.
GEM and the SymPy source are downloaded to a temporary folder.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import docker
import psutil

import agentgym
from agentgym.sandboxes import bubblewrap

CODE = "print(sum(range(1000)))"
EDIT = "echo '# changed' >> sympy/core/add.py; echo note > notes.txt"
LOOK = "tail -n 1 sympy/core/add.py"


def download(folder: Path) -> Path:
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "install", "--target", folder / "gem", "gem-llm==0.1.0"], check=True)
    sys.path.append(str(folder / "gem"))
    subprocess.run([*pip, "download", "--no-deps", "--no-binary", "sympy", "-d", folder, "sympy==1.11.1"], check=True)
    with tarfile.open(next(folder.glob("sympy*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    return folder / "sympy-1.11.1"


async def alternate(rounds: int, **contenders) -> dict[str, float]:
    """Median milliseconds, taking turns after one warm-up. Each may return a clean-up, which is not timed."""
    times = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            began = time.perf_counter()
            clean_up = await contender()
            times[name].append(1000 * (time.perf_counter() - began))
            if clean_up:
                await clean_up()
    return {f"{name}_ms": statistics.median(values[1:]) for name, values in times.items()}


async def python_call() -> dict[str, float]:
    from gem.tools.python_code_tool import PythonCodeTool

    # GEM starts `python` from the path. It gets the real interpreter, and not a slower shim.
    os.environ["PATH"] = f"{Path(sys.base_prefix, 'bin')}:{os.environ['PATH']}"
    tool = PythonCodeTool(sandbox_type="none")
    env = agentgym.make("Math-v0", data=[{"question": "q", "answer": 1}], sandbox="bubblewrap", max_turns=1000)
    await env.areset()

    async def ours():
        assert (await env.astep(agentgym.ToolCall("python", {"code": CODE})))[0] == "499500"

    async def gem():
        assert "499500" in tool.execute_action(f"<python>{CODE}</python>")[2]

    result = await alternate(100, agentgym=ours, gem=gem)
    await env.aclose()
    return result | {"speedup": result["gem_ms"] / result["agentgym_ms"]}


async def fork(source: Path, image: str) -> dict[str, float]:
    """Each side forks an edited workspace and reads the edit back. Docker has the source in a lower layer."""
    client = docker.from_env()
    options = {"network_mode": "none", "working_dir": "/workspace"}
    loader = client.containers.create(image, "true", **options)
    loader.put_archive("/workspace", subprocess.check_output(["tar", "-C", source, "-cf", "-", "."]))
    base = loader.commit()
    loader.remove()
    parent = client.containers.run(base.id, ["sh", "-c", f"{EDIT}; exec sleep 600"], detach=True, **options)

    async def by_docker():
        snapshot = parent.commit()
        twin = client.containers.run(snapshot.id, LOOK, detach=True, **options)
        assert next(twin.logs(stream=True, follow=True)).startswith(b"#")

        async def clean_up():
            twin.remove(force=True)
            client.images.remove(snapshot.id, noprune=True)

        return clean_up

    def by_sandbox(box):
        async def contender():
            twin = await box.fork()
            assert (await twin.run(LOOK)).output == "# changed\n"
            return twin.close

        return contender

    try:
        async with agentgym.make_sandbox("bubblewrap", source=source) as box:
            await box.run(EDIT)
            result = await alternate(15, agentgym=by_sandbox(box), docker=by_docker)
    finally:
        parent.remove(force=True)
        client.images.remove(base.id, noprune=True)
    return result | {"speedup": result["docker_ms"] / result["agentgym_ms"], "overlay": bubblewrap.has_overlay()}


async def many(count: int) -> dict[str, float]:
    """Each has a live Python session. Memory is proportional set size, so shared pages count once."""
    boxes = [agentgym.make_sandbox("bubblewrap") for _ in range(count)]
    began = time.perf_counter()
    await asyncio.gather(*(box.python(f"mine = {number}") for number, box in enumerate(boxes)))
    seconds = time.perf_counter() - began
    answers = await asyncio.gather(*(box.python("mine") for box in boxes))
    assert [int(answer.output) for answer in answers] == list(range(count))
    memory = sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True))
    await asyncio.gather(*(box.close() for box in boxes))
    return {"sandboxes": count, "start_all_seconds": seconds, "mb_each": memory / count / 2**20}


async def main(image: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        source = download(Path(folder))
        results = {"python_call": await python_call(), "fork": await fork(source, image), "live": await many(64)}
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", default="agentgym-python")
    asyncio.run(main(parser.parse_args().image))
