"""Showing a run's progress: live in a terminal or a notebook, and as plain lines elsewhere."""

import contextlib
import math
import sys
import time
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from distrl.experiments import formatting, notebook
from distrl.runtime.driver.recorder import Display
from distrl.storage.directory import LIVE, Curve, Summary

SECONDS_BETWEEN_LINES = 10
_BARS = "▁▂▃▄▅▆▇█"


def choose(path: Path, title: str) -> Display:
    console = Console()
    if console.is_jupyter:
        return Notebook(path)
    if sys.stdout.isatty() and not console.is_dumb_terminal:
        return Terminal(console, path, title)
    return Lines(path, title)


class Silent:
    def show(self, summary: Summary, curve: Curve) -> None:
        pass


class Lines:
    def __init__(self, path: Path, title: str) -> None:
        self._path, self._printed = path, -math.inf
        self._first_steps: str | None = None
        self._had_score = False
        _print(f"Training {title}, in {path}")

    def show(self, summary: Summary, curve: Curve) -> None:
        if self._first_steps is None:
            self._first_steps = formatting.done(summary)
        # Until a resumed run steps, its replay is still loading, and would look lost.
        has_stepped = formatting.done(summary) != self._first_steps
        has_score = summary["score"] is not None
        is_due = time.monotonic() - self._printed >= SECONDS_BETWEEN_LINES
        if summary["status"] not in LIVE:
            _print("\n".join(formatting.closing_lines(self._path, summary)))
        elif has_stepped and (is_due or has_score > self._had_score):
            self._printed, self._had_score = time.monotonic(), has_score
            _print(formatting.one_line(summary))


class Terminal:
    def __init__(self, console: Console, path: Path, title: str) -> None:
        self._path, self._title = path, title
        self._live = Live(console=console, auto_refresh=False)
        self._has_closed = False

    def show(self, summary: Summary, curve: Curve) -> None:
        try:
            if not self._has_closed:
                self._draw(summary, curve)
        except OSError:
            self._has_closed = self._live.console.quiet = True
            self._live.stop()

    def _draw(self, summary: Summary, curve: Curve) -> None:
        self._live.start()
        table = Table.grid(padding=(0, 2))
        table.add_column(style="dim", no_wrap=True)
        if summary["progress"] is not None:
            bar = Table.grid(padding=(0, 1))
            bar.add_row(ProgressBar(1, summary["progress"], width=40), f"{summary['progress']:.0%}")
            table.add_row("", bar)
        for label, words in formatting.facts(summary).items():
            text = Text(words)
            if label == formatting.metric_label(summary) and self._live.console.encoding.startswith(
                "utf"
            ):
                text.append(f"  {sparkline([score for _, score in curve])}", style="cyan")
            table.add_row(label, text)
        heading = Text.assemble((self._title, "bold"), f": {formatting.state(summary)}")
        self._live.update(Group(heading, table), refresh=True)
        if summary["status"] not in LIVE:
            self._live.stop()
            _print("\n".join(["", *formatting.closing_lines(self._path, summary)]))


class Notebook:
    def __init__(self, path: Path) -> None:
        from IPython.display import HTML, display

        self._path, self._html = path, HTML
        self._handle = display(HTML(""), display_id=True)

    def show(self, summary: Summary, curve: Curve) -> None:
        self._handle.update(self._html(notebook.as_html(self._path, summary, curve)))


def sparkline(scores: list[float], width: int = 30) -> str:
    """The whole curve in at most `width` characters, each the mean of its stretch."""
    count = min(width, len(scores))
    stretches = [
        scores[len(scores) * i // count : len(scores) * (i + 1) // count] for i in range(count)
    ]
    means = [sum(stretch) / len(stretch) for stretch in stretches]
    low, high = min(means, default=0), max(means, default=0)
    return "".join(
        _BARS[round((mean - low) / (high - low or 1) * (len(_BARS) - 1))] for mean in means
    )


def _print(text: str) -> None:
    """A reader that has gone, as `head` does, must not end the run."""
    with contextlib.suppress(OSError):
        print(text, flush=True)
