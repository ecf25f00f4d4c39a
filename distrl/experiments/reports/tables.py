"""The table of final scores: as text, and as CSV."""

import csv
import io
from typing import Any

import numpy as np

from distrl.experiments.formatting import best_figure, duration, number, printable
from distrl.experiments.reports import curves
from distrl.experiments.reports.groups import Group, as_text
from distrl.experiments.reports.ranking import shared_episodes, standings, verdicts
from distrl.experiments.reports.statistics import interquartile_mean, interval

NOTHING = "–"
_OF_RUN = ("status", "score_metric", "env_steps", "updates", "seconds", "steps_per_second")
_OF_BEST = ("best_stderr", "best_is_provisional", "best_failed_episodes", "best_cutoff_steps")
_OF_GAIN = ("gain", "gain_stderr", "wins", "best_excess")


def across_seeds(group: Group, key: str) -> tuple[float | None, float | None, float | None]:
    """The interquartile mean of a summary's value, and its interval, over runs that have one."""
    values = np.array([value for run in group.runs if (value := run.summary.get(key)) is not None])
    if not len(values):
        return None, None, None
    bounds = interval(values)
    low, high = map(float, bounds) if bounds else (None, None)
    return float(interquartile_mean(values)), low, high


def score_rows(groups: list[Group], metric: str | None = None) -> list[list[str]]:
    """A heading, and a row for each of the ranked groups. `metric` gets a column of its own."""
    names = {group.contest[1].partition("/")[2] for group in groups}
    name, winners = (
        names.pop() if len(names) == 1 else "score",
        [one.winner for one in verdicts(groups)],
    )
    has_shared = any(shared_episodes(group, groups) for group in groups)
    rows = [
        [
            "rank",
            "group",
            *(["on the same episodes"] if has_shared else []),
            f"final {name}",
            "final, by seed",
            f"best {name}, by seed",
            *([f"final {metric}"] if metric else []),
            "steps",
            "time",
            "steps/s",
            "random policy",
        ]
    ]
    for group in groups:
        final, low, high = across_seeds(group, "score")
        rivals = [one for one in groups if one.contest == group.contest]
        by_seed = [
            _shown(run.summary["score"])
            + ("" if (status := run.summary["status"]) == "finished" else f" ({status})")
            for run in group.runs
        ]
        rows.append(
            [
                f"{rivals.index(group) + 1}{' (winner)' * (group in winners and len(rivals) > 1)}",
                group.label,
                *([_on_shared(group, groups)] if has_shared else []),
                _shown(final) + ("" if low is None else f" ({_shown(low)} to {_shown(high)})"),
                "; ".join(by_seed),
                "; ".join(
                    NOTHING if run.summary["best_score"] is None else best_figure(run.summary)
                    for run in group.runs
                ),
                *([_shown(curves.final(group, metric))] if metric else []),
                _shown(across_seeds(group, "env_steps")[0]),
                duration(across_seeds(group, "seconds")[0] or 0),
                _shown(across_seeds(group, "steps_per_second")[0]),
                _shown(across_seeds(group, "random_score")[0]),
            ]
        )
    return rows


def _on_shared(group: Group, groups: list[Group]) -> str:
    scores = standings(group, groups)[:, 1]
    has_any = len(scores) and shared_episodes(group, groups)
    return _shown(float(interquartile_mean(scores)) if has_any else None)


def difference_rows(differences: list[dict[str, Any]]) -> list[list[str]]:
    heading = ["where", "is", "share of steps", "the logs do", "the policy does", "they differ in"]
    return [heading] + [
        [
            x["column"],
            x["range"],
            f"{x['steps']:.0%}",
            x["logged"],
            x["policy"],
            f"{x['differing']:.0%}",
        ]
        for x in differences
    ]


def tournament_rows(table: dict[str, Any]) -> list[list[str]]:
    cells, rated = {}, table["ratings"]
    for one in table["results"]:
        cells[one["policy"], one["opponent"]] = f"{one['won']}–{one['drawn']}–{one['lost']}"
        cells[one["opponent"], one["policy"]] = f"{one['lost']}–{one['drawn']}–{one['won']}"
    return [
        ["", "policy", "rating", *(f"against {rank + 1}" for rank in range(len(rated)))],
        *(
            [
                str(rank + 1),
                one["policy"],
                f"{one['rating']:+.0f} ({one['low']:+.0f} to {one['high']:+.0f})",
                *(cells.get((one["policy"], other["policy"]), "") for other in rated),
            ]
            for rank, one in enumerate(rated)
        ),
    ]


def tournament_legend(table: dict[str, Any]) -> str:
    return (
        f"Each cell has the games won, drawn and lost, of {table['games']:,}. Ratings are Elo's, "
        "with a mean of 0 and 95% intervals."
    )


def as_plain_text(rows: list[list[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def as_csv(groups: list[Group]) -> str:
    """A row for each run, with its group's figures beside its own."""
    keys = list(dict.fromkeys(key for group in groups for key in group.settings))
    text = io.StringIO()
    writer = csv.writer(text)
    heading = ["group", "run", "seed", "final_score", "best_score", *_OF_RUN]
    heading += [
        "group_final_iqm",
        "group_final_low",
        "group_final_high",
        *keys,
        *_OF_BEST,
        *_OF_GAIN,
    ]
    writer.writerow(map(_inert, heading))
    for group in groups:
        final = across_seeds(group, "score")
        for run in group.runs:
            row = [group.label, run.place, run.settings.get("seed")]
            row += [run.summary[key] for key in ("score", "best_score", *_OF_RUN)]
            row += [*final, *(as_cell(group.settings, key) for key in keys)]
            row += [run.summary.get(key) for key in (*_OF_BEST, *_OF_GAIN)]
            writer.writerow(map(_inert, row))
    return text.getvalue()


def as_cell(settings: dict[str, Any], key: str) -> Any:
    value = settings.get(key, "")
    return value if type(value) in (int, float) else as_text(value)


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    return f"'{printable(value)}" if value.lstrip().startswith(tuple("=+-@")) else printable(value)


def _shown(value: float | None) -> str:
    return NOTHING if value is None else number(value)
