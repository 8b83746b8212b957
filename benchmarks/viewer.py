"""How long a large run takes to open in the viewer. Needs Playwright, `tokenizers`, and Chromium on PATH.

Each repeat has a new server and a new browser, and the run's files are first dropped from the page cache. The clock
is the browser's, from the start of navigation to the first frame that has the curves, every episode in the list,
and a tree with its tokens.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import huggingface_hub
import tokenizers
from playwright.sync_api import sync_playwright

from agentgym import Episode, Message, Tree
from agentgym.core.run_folder import RunFolder
from agentgym.core.tree import Node, Turn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP, TASKS_A_STEP, TURNS = 8, 10, 5
TOKENS = {"prompt": 600, "action": 100, "observation": 150}
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
OPENED = """(count) => new Promise((resolve) => {
  const check = () =>
    document.querySelector("#count").textContent.startsWith(`${count} episodes ·`)
    && document.querySelector(".curve") && document.querySelector(".text .token")
      ? requestAnimationFrame(() => resolve(performance.now() / 1000)) : requestAnimationFrame(check);
  check();
})"""


def write_run(path, episodes):
    """Independent episodes, which share nothing but the prompt and so make the largest files."""
    tokenizer = tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download(MODEL, "tokenizer.json"))
    prose = "".join(page.read_text() for page in sorted(Path(__file__).parent.parent.glob("docs/*.md")))
    corpus, rng = tokenizer.encode(prose.encode("ascii", "ignore").decode()).ids, random.Random(0)

    def node(parent, kind):
        start = rng.randrange(len(corpus) - TOKENS[kind])
        ids = tuple(corpus[start : start + TOKENS[kind]])
        text, sampled = tokenizer.decode(list(ids), skip_special_tokens=False), kind == "action"
        logprobs = tuple(-rng.expovariate(2) for _ in ids) if sampled else ()
        return Node(parent, kind, (Message("assistant" if sampled else "user", text),), text, ids, logprobs)

    def episode(root):
        turns, context, success = [], root, rng.random() < 0.5
        for _ in range(TURNS):
            context = node(action := node(context, "action"), "observation")
            turns.append(Turn(action, context, {"progress": rng.random()}, rng.random(), rng.random()))
        advantages = tuple(rng.gauss() for _ in turns)
        return Episode(root, tuple(turns), {"outcome": float(success)}, success, advantages=advantages)

    with RunFolder(path, {"recipe": {"model": {"name": MODEL}}}) as folder:
        for task in range(episodes // GROUP):
            step, root = task // TASKS_A_STEP + 1, node(None, "prompt")
            tree = Tree("Bench-v0", str(task), tuple(episode(root) for _ in range(GROUP)), step)
            folder.write_trees(step, "train", [tree])
            if task % TASKS_A_STEP == 0:
                names = ["success_rate", "reward", "entropy", "turns", "loss", *(f"other/{n}" for n in range(25))]
                folder.write_metrics({"step": step} | {name: rng.random() for name in names})
    last = max((path / "trees").iterdir())
    with last.open("ab") as file:
        file.write(last.read_bytes()[:50_000])  # a half-written line, as a live run has


def drop_from_cache(path):
    for file in path.rglob("*.json*"):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def open_once(playwright, path, episodes):
    with playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET) as browser:
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        drop_from_cache(path)
        began = time.perf_counter()
        command = [sys.executable, "-m", "agentgym", "view", str(path), "--no-browser"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = next(word for word in server.stdout.readline().split() if word.startswith("http"))
                started = time.perf_counter() - began
                page.goto(url)
                return {"open": page.evaluate(OPENED, f"{episodes:,}"), "command_start": started}
            finally:
                server.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    count = options.episodes // GROUP * GROUP
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as driver:
        write_run(run := Path(scratch, "run"), count)
        megabytes = sum(file.stat().st_size for file in run.rglob("*.jsonl")) / 1e6
        times = [open_once(driver, run, count) for _ in range(options.repeats)]
    seconds = {name: [round(each[name], 2) for each in times] for name in times[0]}
    medians = {f"{name}_median": round(statistics.median(values), 2) for name, values in seconds.items()}
    print(json.dumps({"episodes": count, "megabytes": round(megabytes), "seconds": medians | seconds}, indent=2))
