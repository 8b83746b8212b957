"""The time and memory that Search-v0's index takes, at two sizes of corpus.

The corpora are made from HotpotQA's paragraphs, taken again and again until there are enough. In each further
copy, every word that is in only one paragraph gets that copy's suffix, so the vocabulary grows with the corpus,
and faster than a real one would. Each measurement is a fresh process with an empty cache. Linux only.
"""

import argparse
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import bm25s  # noqa: F401  (imported before the clock starts)

from agentgym.envs.search.documents import Document, read_corpus
from agentgym.envs.search.index import Index
from agentgym.envs.search.questions import load_questions

WORD = re.compile(r"\w\w+")


def write_corpus(paragraphs: list[Document], size: int, path: Path) -> None:
    counts = Counter(word for paragraph in paragraphs for word in set(WORD.findall(paragraph.contents.lower())))

    def varied(text: str, copy: int) -> str:
        return WORD.sub(lambda word: f"{word[0]}x{copy}" if copy and counts[word[0].lower()] == 1 else word[0], text)

    texts = (varied(paragraph.contents, copy) for copy in itertools.count() for paragraph in paragraphs)
    path.write_text("\n".join(json.dumps({"contents": text}) for text in itertools.islice(texts, size)))


def megabytes(field: str) -> float:
    """From /proc, since the peak that getrusage reports starts at the parent's."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(corpus: Path, data: str) -> dict[str, float]:
    """Reading the file, building the index and writing its cache; then the same from the cache; then searching."""
    before, began = megabytes("VmRSS"), time.perf_counter()
    Index(read_corpus(corpus))
    built, peak = time.perf_counter(), megabytes("VmHWM")
    index = Index(read_corpus(corpus))
    loaded = time.perf_counter()
    questions = [task.prompt for task in load_questions(data, None, None)]
    asked = time.perf_counter()
    for question in questions:
        index.search(question, 5)
    return {
        "paragraphs": len(index.documents),
        "corpus_megabytes": corpus.stat().st_size / 2**20,
        "index_seconds": built - began,
        "peak_megabytes_added": peak - before,
        "from_cache_seconds": loaded - built,
        "search_milliseconds": 1000 * (time.perf_counter() - asked) / len(questions),
    }


def in_fresh_process(corpus: Path, data: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, __file__, "--data", data, "--measure", str(corpus)]
        return json.loads(subprocess.check_output(command, env=os.environ | {"AGENTGYM_CACHE": cache}))


def compare(data: str, sizes: list[int], repeats: int) -> dict[str, object]:
    """Medians of alternating runs."""
    paragraphs = list(dict.fromkeys(d for task in load_questions(data, None, None) for d in task["documents"]))
    with tempfile.TemporaryDirectory() as folder:
        corpora = [Path(folder, f"{size}.jsonl") for size in sizes]
        for size, corpus in zip(sizes, corpora, strict=True):
            write_corpus(paragraphs, size, corpus)
        rounds = [[in_fresh_process(corpus, data) for corpus in corpora] for _ in range(repeats)]
    small, large = (
        {key: statistics.median(run[key] for run in runs) for key in runs[0]} for runs in zip(*rounds, strict=True)
    )
    return {"runs": [small, large], "ratios": {key: large[key] / small[key] for key in small if small[key]}}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="hotpotqa/hotpotqa_dev_500.jsonl")
    parser.add_argument("--sizes", type=int, nargs=2, default=[5_000, 50_000])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    result = measure(given.measure, given.data) if given.measure else compare(given.data, given.sizes, given.repeats)
    print(json.dumps(result, indent=2))
