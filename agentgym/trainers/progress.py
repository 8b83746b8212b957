"""What a person sees while a run trains: a line for each step, and a live status under them."""

import contextlib
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from rich.console import Console
from rich.text import Text

from agentgym.base.terminal import printable
from agentgym.core.tree import Tree
from agentgym.rollout.terminal.transcript import transcript

_Column = tuple[str, str, str]  # heading, metric, format

_OBSERVATION_LOSS = ("obs loss", "observation_loss", ".3f")
_COLUMNS = [
    ("reward", "reward", ".3f"),
    ("success", "success_rate", ".0%"),
    ("entropy", "entropy", ".3f"),
    _OBSERVATION_LOSS,
    ("errors", "errors", ".0f"),
    ("tokens saved", "tokens/saved", ".0%"),
]
_STORED_COLUMNS = [("    loss", "loss", ".4f"), ("entropy", "entropy", ".3f"), ("tokens saved", "tokens/saved", ".0%")]


def _columns_for(metrics: Mapping[str, float]) -> list[_Column]:
    if "tokens/sampled" not in metrics:
        return _STORED_COLUMNS
    if "observation_loss" in metrics:
        return _COLUMNS
    return [column for column in _COLUMNS if column != _OBSERVATION_LOSS]


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


class Progress:
    def __init__(self, *, shown: bool) -> None:
        self._console = Console(quiet=not shown, highlight=False, soft_wrap=True)
        self._began = time.monotonic()
        self._columns: list[_Column] = []  # those of the last heading
        self._start = "before training"
        self._errors_shown: set[str] = set()

    def say(self, text: str, style: str = "") -> None:
        self._console.print(Text(printable(text), style))

    @contextlib.contextmanager
    def doing(self, text: str) -> Iterator[Callable[[Tree], None]]:
        """Show what is going on, on a terminal only. The function that it yields counts tasks as they finish."""
        text = printable(text)
        with self._console.status(Text(text)) as status:
            done = itertools.count(1)
            yield lambda tree: status.update(Text(f"{text}: {next(done)} tasks done"))

    def stage(self, text: str) -> None:
        self.say(f"\n{text}", "bold")
        self._columns = []

    def step(self, step: int, steps: int, metrics: Mapping[str, float], seconds_left: float) -> None:
        width = max(4, 2 * len(str(steps)) + 1)
        columns = _columns_for(metrics)
        has_new_column = any(column not in self._columns for column in columns)
        if has_new_column:
            self._columns = columns
            self.say("  ".join(["step".rjust(width), *(heading for heading, _, _ in columns), "time left"]), "bold")
        cells = [f"{step}/{steps}".rjust(width)]
        for heading, key, spec in self._columns:
            value = format(metrics[key], spec) if key in metrics else "-"
            cells.append(value.rjust(len(heading)))
        cells.append(_clock(seconds_left).rjust(9))
        if metrics["update_skipped"]:
            cells.append("(no update: nothing to train on, or a gradient that is not finite)")
        self.say("  ".join(cells))

    def warm_start(self, step: int, steps: int, metrics: Mapping[str, float]) -> None:
        """About ten lines, however many steps there are."""
        if step in (1, steps) or step % max(steps // 10, 1) == 0:
            self.say(f"Warm start {step}/{steps}: loss {metrics.get('loss', math.nan):.3f}")
            self._start = "after the warm start"

    def evaluation(self, step: int, tasks: int, metrics: Mapping[str, float]) -> None:
        when = f"after step {step}" if step else self._start
        if "loss" in metrics:
            accuracies = [f", accuracy {value:.0%}" for name, value in metrics.items() if name.endswith("/accuracy")]
            self.say(f"Held-out loss {when}: {metrics['loss']:.4f}{''.join(accuracies)}", "cyan")
        if not tasks:
            return
        rate = f"{metrics['success_rate']:.0%}" if "success_rate" in metrics else "unknown"
        errors = f", {metrics['errors']:.0f} errors left out" if metrics["errors"] else ""
        self.say(f"Held-out success {when}: {rate} of {tasks} tasks{errors}", "cyan")

    def errors(self, trees: Sequence[Tree]) -> None:
        """Each kind of error once, up to a screenful. All of them are in the saved trees."""
        counts = Counter(episode.error for tree in trees for episode in tree.episodes if episode.error is not None)
        for error, count in counts.most_common(3):
            if error not in self._errors_shown and len(self._errors_shown) < 20:
                self._errors_shown.add(error)
                self.say(f"{count} left out: {error[:300]}", "red")

    def compare(self, before: Sequence[Tree], after: Sequence[Tree]) -> None:
        """One held-out task on both sides of training: the first whose result changed, if any did."""
        if [(tree.env, tree.task) for tree in before] != [(tree.env, tree.task) for tree in after]:
            return  # the last stage was evaluated on other tasks
        pairs = [(old.episodes[0], new.episodes[0]) for old, new in zip(before, after, strict=True)]
        pair = next((pair for pair in pairs if pair[0].success != pair[1].success), pairs[0])
        for title, episode in zip(("Before training", "After training"), pair, strict=True):
            self.say(f"\n{title}", "bold")
            self._console.print(transcript(episode))

    def finished(self, text: str) -> None:
        self.say(f"\n{text} ({_clock(time.monotonic() - self._began)})")
