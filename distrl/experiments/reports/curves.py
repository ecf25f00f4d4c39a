"""A group's metrics, brought to one grid so that its seeds can be summed up."""

from typing import NamedTuple

import numpy as np

from distrl.arrays import Array
from distrl.experiments.reports.groups import Result
from distrl.storage.metrics import read_metric

GRID_POINTS = 120
ROLES = ("actors", "replay", "learner", "evaluator")


class Line(NamedTuple):
    x: Array
    y: Array
    is_solved: bool
    """Its run stopped because it had reached `stop.score`."""


def score_line(run: Result, axis: str) -> Line:
    """`axis` is `env_steps` or `seconds`."""
    table = read_metric(run.path, run.summary["score_metric"]).sort_by(axis)
    is_solved = run.summary["stop_reason"] == "stop.score"
    return Line(table[axis].to_numpy(), table["value"].to_numpy(), is_solved)


def aligned(lines: list[Line]) -> tuple[Array, Array]:
    """A grid [points] over the stretch that all lines cover, and their scores [lines, points].

    A solved run keeps its last score. Dropping it would leave only the worst seeds at the end.
    """
    first = max(line.x[0] for line in lines)
    unsolved = [line.x[-1] for line in lines if not line.is_solved]
    last = min(unsolved, default=max(line.x[-1] for line in lines))
    grid = np.linspace(first, last, GRID_POINTS if last > first else int(last == first))
    return grid, np.array([np.interp(grid, line.x, line.y) for line in lines])


def busy_shares(run: Result) -> list[float]:
    """For each of `ROLES`, the share of the run's time in which it worked."""
    shares = []
    for role in ROLES:
        table = read_metric(run.path, f"busy/{role}")
        spans = np.diff(table["seconds"].to_numpy(), prepend=0)
        shares.append(float(spans @ table["value"].to_numpy() / spans.sum()) if len(spans) else 0.0)
    return shares
