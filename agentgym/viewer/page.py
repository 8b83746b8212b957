"""The page as one piece of HTML: empty for the server to fill, or with the runs inside it."""

import base64
import hashlib
import itertools
import json
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

from agentgym.base.errors import ConfigError
from agentgym.viewer.feed import Entry
from agentgym.viewer.runs import Run

MAX_SAVED_BYTES = 50_000_000
_SCRIPTS = (
    "dom",
    "source",
    "curves",
    "why",
    "search",
    "episodes",
    "address",
    "layout",
    "tree",
    "pictures",
    "transcript",
    "reading",
    "open_tree",
    "runs",
    "save",
    "app",
)
_FORMAT = 1


@dataclass(frozen=True)
class SavedPage:
    html: bytes
    trees: int
    """How many trees the page holds."""
    of: int
    """How many trees the runs hold."""
    lacks_pictures: bool
    """Whether its trees are without their pictures, because not one fitted with them."""


def _static(name: str) -> str:
    return resources.files("agentgym.viewer").joinpath("static", name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def page(data: str = "") -> bytes:
    """Its policy lets only the page's own script run, and lets it reach nothing but the server that sent it."""
    style = _static("page.css")
    script = '"use strict";\n' + "\n".join(_static(f"{name}.js") for name in _SCRIPTS)
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; img-src data:; "
        "base-uri 'none'; form-action 'none'"
    )
    if not data:
        policy += "; connect-src 'self'"
    return _static("page.html").format(policy=policy, style=style, data=data, script=script).encode()


def _json(value: Any) -> str:
    """ASCII without "<", so that no text can end the element that holds it."""
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")


def _element(name: str, text: str) -> str:
    return f'<script type="application/json" id="{name}">{text}</script>\n'


def saved_page(runs: Sequence[Run], max_bytes: int = MAX_SAVED_BYTES) -> SavedPage:
    """Every curve, and as many trees as fit. Each is an element of its own, which is parsed when it is opened."""
    saved = _filled_page(runs, max_bytes, with_pictures=True)
    return saved if saved.trees or not saved.of else _filled_page(runs, max_bytes, with_pictures=False)


def _filled_page(runs: Sequence[Run], max_bytes: int, *, with_pictures: bool) -> SavedPage:
    """A tree goes in with all of its pictures or not at all. Each picture is held once, whichever trees show it."""
    held = [_without_trees(run) for run in runs]
    entries = [list(run.episodes.entries) for run in runs]
    room = max_bytes - len(page(_element("saved", _json({"format": _FORMAT, "runs": held}))))
    if room < 0:
        raise ConfigError(f"The curves alone exceed a saved page's {max_bytes / 1e6:g} MB. Save fewer runs at a time.")
    summaries = list(map(_numbered_summaries, entries))
    elements = []
    pictures: dict[str, str] = {}
    for number, index in _fair_order(list(map(len, entries))):
        entry = entries[number][index]
        items = held[number]["episodes"]["items"]
        if entry.length > room:
            continue
        sizes = runs[number].image_sizes(entry) if with_pictures else {}
        if sum(size * 4 // 3 for name, size in sizes.items() if name not in pictures) > room:  # as base64
            continue
        added = {}
        try:
            tree = runs[number].tree(entry)
            if tree and with_pictures:
                added = {name: _picture(runs[number], name) for name in tree["images"] if name not in pictures}
        except ConfigError as error:
            tree = {"problem": str(error)}
        element = _element(f"tree-{number}-{index}", _json(tree))
        cost = len(element) + len(_json(summaries[number][index])) + 1 + sum(map(len, added.values()))
        if tree is not None and cost <= room:
            room -= cost
            items.append(summaries[number][index])
            elements.append(element)
            pictures |= added
    for run in held:
        run["episodes"]["items"].sort(key=lambda item: item["index"])
    index_element = _element("saved", _json({"format": _FORMAT, "runs": held}))
    html = page("".join([index_element, *elements, *pictures.values()]))
    return SavedPage(html, len(elements), sum(map(len, entries)), bool(elements) and not with_pictures)


def _picture(run: Run, name: str) -> str:
    image = run.image(name)
    return _element(f"image-{name}", _json(image.url)) if image else ""


def _numbered_summaries(entries: Sequence[Entry]) -> list[dict[str, Any]]:
    """A link tells the trees of one task and step apart by `repeat`, which must not depend on which were saved."""
    seen: Counter[tuple[object, ...]] = Counter()
    summaries = []
    for index, entry in enumerate(entries):
        name = tuple(entry.summary[key] for key in ("step", "phase", "env", "task"))
        summaries.append({**entry.summary, "index": index, "repeat": seen[name]})
        seen[name] += 1
    return summaries


def _without_trees(run: Run) -> dict[str, Any]:
    """What the server would send about a run once it has read all of it, with the list of trees left empty."""
    while not (metrics := run.metrics_since())["whole"]:
        pass
    while not (episodes := run.episodes_since())["whole"]:
        pass
    return {
        "about": run.about(),
        "findings": run.findings(),
        "metrics": metrics,
        "episodes": {**episodes, "items": [], "of": len(episodes["items"])},
    }


def _fair_order(counts: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The runs in turn, and each one's trees at random, so that wherever this is cut the sample favours no step."""
    orders = [[(run, i) for i in random.Random(0).sample(range(count), count)] for run, count in enumerate(counts)]
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*orders)))
