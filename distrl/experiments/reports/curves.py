"""A group's metrics, brought to one grid so that its seeds can be summed up."""

from typing import NamedTuple

import numpy as np

from distrl.arrays import Array
from distrl.errors import InputError, did_you_mean
from distrl.experiments.reports.groups import Group, Result
from distrl.experiments.reports.statistics import interquartile_mean
from distrl.storage.metrics import read_metric

GRID_POINTS = 120
FARTHEST_SPANS = 5
ROLES = ("actors", "replay", "learner", "evaluator")


class Line(NamedTuple):
    x: Array
    y: Array
    is_solved: bool
    """Its run stopped because it had reached `stop.score`."""


def resolved(metric: str, groups: list[Group]) -> str:
    """The full name of a metric, which may lack its `eval/` or `train/`."""
    tables = (read_metric(run.path) for group in groups for run in group.runs)
    known = {name for table in tables for name in table["name"].unique().to_pylist()}
    for name in (metric, f"eval/{metric}", f"train/{metric}", f"learner/{metric}"):
        if name in known:
            return name
    hint = did_you_mean(f"eval/{metric}", known) or f" They have: {', '.join(sorted(known)):.400}."
    raise InputError(f"no run has the metric {metric}.{hint}")


def final(group: Group, metric: str) -> float | None:
    lines = [score_line(run, "env_steps", metric) for run in group.runs]
    lasts = np.array([line.y[-1] for line in lines if len(line.y)])
    return float(interquartile_mean(lasts)) if len(lasts) else None


def limits(lines: list[Array], levels: list[float], sign: int) -> tuple[float, float] | None:
    """For an axis, if some lines would squeeze the rest into a sliver of it.

    Nothing is cut off on the better side. `sign` is 1 if that is the top, and 0 if it is unknown.
    """
    if len(lines) < 2:
        return None
    lows, highs = sorted(one.min() for one in lines), sorted(one.max() for one in lines)
    low = min([lows[0 if sign < 0 else len(lows) // 2], *levels])
    high = max([highs[-1 if sign > 0 else (len(highs) - 1) // 2], *levels])
    reach = (FARTHEST_SPANS if sign else FARTHEST_SPANS**3) * (high - low)
    if reach <= 0 or (lows[0] >= low - reach and highs[-1] <= high + reach):
        return None
    low = min([low, *(one for one in lows if one >= low - reach)])
    high = max([high, *(one for one in highs if one <= high + reach)])
    return low - 0.1 * (high - low), high + 0.1 * (high - low)


def score_line(run: Result, axis: str, metric: str | None = None) -> Line:
    """`axis` is `env_steps` or `seconds`."""
    table = read_metric(run.path, metric or run.summary["score_metric"]).sort_by(axis)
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
