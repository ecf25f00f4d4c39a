"""A report's figures, as PNG. A group has the same colour in all of them."""

import io
import textwrap
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, PercentFormatter

from distrl.arrays import Array
from distrl.experiments.formatting import is_offline, printable
from distrl.experiments.reports import curves
from distrl.experiments.reports.groups import Group
from distrl.experiments.reports.statistics import interquartile_mean, interval

WIDTH, PANEL_HEIGHT, LEGEND_LINE = 5.6, 3.3, 0.22
"""Inches."""
LETTERS_IN_LINE, MOST_PANELS, MOST_ACTION_PANELS = 56, 8, 3
_COLOURS = "#0072b2 #d55e00 #009e73 #cc79a7 #e69f00 #56b4e9 #222222 #8c564b".split()  # noqa: SIM905
Baselines = Sequence[tuple[str, float]]
_PLAIN = FuncFormatter(lambda value, _: f"{value + 0:,.10f}".rstrip("0").rstrip("."))
_DASHES = ("-", "--", ":", "-.")
_STYLE = {
    "text.parse_math": False,  # A user's `$` is no formula.
    "text.usetex": False,
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
}


def scores(
    groups: list[Group], axis: str, metric: str | None = None, baselines: Baselines = ()
) -> bytes:
    """A panel for each env and metric, since their scores cannot be compared."""
    kinds = [(group.env, metric or group.contest[1]) for group in groups]
    shown = list(dict.fromkeys(kinds))

    def draw(panels: list[Axes]) -> None:
        for (env, name), axes in zip(shown, panels, strict=True):
            own = {i: group for i, group in enumerate(groups) if kinds[i] == (env, name)}
            lines = [y for i, group in own.items() for y in _draw_group(axes, group, axis, name, i)]
            axes.set_title(_wrapped(env), fontsize="medium")
            clock = (
                "updates"
                if all(is_offline(one.runs[0].summary) for one in own.values())
                else "steps"
            )
            axes.set(xlabel=clock if axis == "env_steps" else axis, ylabel=_wrapped(name))
            axes.set_xlim(left=0)
            axes.xaxis.set_major_formatter(EngFormatter(sep="") if axis == "env_steps" else _PLAIN)
            axes.yaxis.set_major_formatter(_PLAIN)
            if not lines:
                axes.text(0.5, 0.5, "no score yet", ha="center", transform=axes.transAxes)
            levels = _random_level(own.values(), name) | dict(baselines)
            for label, level in levels.items():
                _draw_level(axes, label, level)
            sign = next((group.sign for group in own.values() if group.contest[1] == name), 0)
            if bounds := curves.limits(lines, list(levels.values()), sign):
                axes.set_ylim(bounds)
                axes.set_title(f"{_wrapped(env)} (a run leaves the axis)", fontsize="medium")

    return _png([group.label for group in groups], len(shown), draw)


def roles(groups: list[Group]) -> bytes:
    def draw(panels: list[Axes]) -> None:
        axes, places, width = panels[0], np.arange(len(curves.ROLES)), 0.8 / len(groups)
        for number, group in enumerate(groups):
            shares = np.mean(list(map(curves.busy_shares, group.runs)), axis=0)
            left = places - 0.4 + number * width
            axes.bar(left, shares, 0.92 * width, align="edge", color=_pen(number)[0])
        axes.set_xticks(places, curves.ROLES)
        axes.set(ylabel="time spent working", ylim=(0, max(1, axes.get_ylim()[1])))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(False, axis="x")

    return _png([group.label for group in groups], 1, draw)


def episode(steps: dict[str, list[Any]]) -> bytes:
    """A panel for each action, the return, and what else varies. `steps` is a trace's table."""
    names = [name for name in steps if name.startswith("action")][:MOST_ACTION_PANELS]
    others = [name for kind in ("info.", "observation") for name in steps if name.startswith(kind)]
    names = [*names, "reward", *(one for one in others if len(set(steps[one])) > 1)][:MOST_PANELS]
    players = list(dict.fromkeys(steps["played_by"]))

    def draw(panels: list[Axes]) -> None:
        for name, axes in zip(names, panels, strict=True):
            for number, player in enumerate(players):
                values = np.array(steps[name], float)[np.equal(steps["played_by"], player)]
                values = values.cumsum() if name == "reward" else values
                axes.plot(
                    values, color=_pen(number)[0], linewidth=1.2, marker="." * (len(values) < 9)
                )
            label = "score so far" if name == "reward" else name
            axes.set_title(_wrapped(label), fontsize="small", loc="left")
        panels[-1].set(xlabel="step")

    return _png(players, len(names), draw, PANEL_HEIGHT / 2.5)


def _random_level(groups: Iterable[Group], metric: str) -> dict[str, float]:
    summaries = [run.summary for group in groups for run in group.runs]
    scores = [one.get("random_score") for one in summaries if one["score_metric"] == metric]
    known = [score for score in scores if score is not None]
    return {"random": float(np.mean(known))} if known else {}


def _draw_level(axes: Axes, label: str, level: float) -> None:
    axes.axhline(level, color="#555555", linestyle=":")
    where = axes.get_yaxis_transform()
    axes.text(
        0.99, level, _wrapped(label), ha="right", va="bottom", transform=where, color="#555555"
    )


def _draw_group(axes: Axes, group: Group, axis: str, metric: str, number: int) -> list[Array]:
    """Returns the values of each seed."""
    colour, dashes = _pen(number)
    lines = [line for run in group.runs if len((line := curves.score_line(run, axis, metric)).x)]
    for line in lines:
        marker = "." if len(line.x) == 1 else ""
        axes.plot(line.x, line.y, color=colour, linewidth=0.8, alpha=0.35, marker=marker)
    if lines and len((aligned := curves.aligned(lines))[0]):
        grid, seeds = aligned
        middle, marker = interquartile_mean(seeds), "o" if len(grid) == 1 else ""
        axes.plot(grid, middle, color=colour, linestyle=dashes, linewidth=2.2, marker=marker)
        if bounds := interval(seeds):
            axes.fill_between(grid, *bounds, color=colour, alpha=0.15, linewidth=0)
    return [line.y for line in lines]


def _png(
    names: list[str], panels: int, draw: Callable[[list[Axes]], None], each: float = PANEL_HEIGHT
) -> bytes:
    labels, image = list(map(_wrapped, names)), io.BytesIO()
    height = panels * each + LEGEND_LINE * sum(1.2 + one.count("\n") for one in labels)
    # A letter that the font lacks is drawn as a box, and the page's table has it right.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
        figure = Figure((WIDTH, height), layout="constrained")
        draw(list(figure.subplots(panels, squeeze=False)[:, 0]))
        pens = map(_pen, range(len(names)))
        handles = [Line2D([], [], color=one, linestyle=dash, linewidth=2.2) for one, dash in pens]
        figure.legend(handles, labels, loc="outside lower left", frameon=False, fontsize="small")
        figure.savefig(image, format="png", dpi=170)
    return image.getvalue()


def _pen(number: int) -> tuple[str, Any]:
    return _COLOURS[number % len(_COLOURS)], _DASHES[number // len(_COLOURS) % len(_DASHES)]


def _wrapped(text: str) -> str:
    return textwrap.fill(printable(text), LETTERS_IN_LINE, max_lines=4, placeholder="…")
