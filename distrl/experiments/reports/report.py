"""`distrl report`: one page that needs no other file, with its figures and its table beside it."""

import base64
import html
import json
from collections.abc import Sequence
from pathlib import Path

from pyarrow import parquet

from distrl.errors import InputError
from distrl.experiments import findings_from_logs
from distrl.experiments.formatting import duration, number, printable
from distrl.experiments.reports import curves, figures, tables
from distrl.experiments.reports.groups import Group, Result, as_text, find_runs, grouped
from distrl.experiments.reports.ranking import Verdict, ranked, verdicts
from distrl.experiments.reports.statistics import FEWEST_FOR_INTERVAL
from distrl.storage import files
from distrl.storage.filenames import TOURNAMENT, TRACE

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1b1f24; background: #fff;
  max-width: 72rem; margin: 0 auto; padding: 1rem; }
h1 { font-size: 1.6rem; overflow-wrap: anywhere; } h2 { font-size: 1.2rem; margin-top: 2rem; }
p { color: #4a525c; max-width: 48rem; } summary { cursor: pointer; margin-top: 1rem; }
.figures { display: grid; gap: 1rem; align-items: start;
  grid-template-columns: repeat(auto-fill, minmax(min(100%, 26rem), 1fr)); }
.winner { border-left: 4px solid #0072b2; padding-left: 1rem; overflow-wrap: anywhere; }
img { width: 100%; } .wide { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem 1.2rem .3rem 0; border-bottom: 1px solid #dde1e6; text-align: left;
  vertical-align: top; }
td.long { min-width: 11rem; overflow-wrap: anywhere; }
td:not(.long) { white-space: nowrap; }
"""


def write_report(
    places: list[str], page: Path, metric: str | None = None, baselines: figures.Baselines = ()
) -> list[Path]:
    """Returns the files that it wrote."""
    files.require_suffix(page, (".html", ".htm"), "a report")
    groups = ranked(grouped(find_runs(places)))
    metric = metric and curves.resolved(metric, groups)
    images = {
        "steps": figures.scores(groups, "env_steps", metric, baselines),
        "time": figures.scores(groups, "seconds", metric, baselines),
        "roles": figures.roles(groups),
    }
    contents = {page: _page(page.stem, groups, images, metric).encode(errors="replace")}
    contents[page.with_suffix(".csv")] = tables.as_csv(groups).encode(errors="replace")
    contents |= {page.with_name(f"{page.stem}-{name}.png"): png for name, png in images.items()}
    for file, data in contents.items():
        with files.replacing(file) as partial:
            partial.write_bytes(data)
    return list(contents)


def _page(title: str, groups: list[Group], images: dict[str, bytes], metric: str | None) -> str:
    differing, common = _settings(groups)
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{html.escape(title)}</title><style>{_STYLE}</style></head><body>
<h1>{html.escape(title)}</h1>
{"".join(map(_verdict, verdicts(groups)))}
<h2>Scores</h2>
<p>Groups are ranked by what their best policies score on the same episodes or, until every run has
played those, by their final score. A best score is measured on other episodes again, and has its
standard error beside it. Each figure of a group is the interquartile mean over its seeds. From
{FEWEST_FOR_INTERVAL} seeds up, brackets and bands give its 95% bootstrap interval.</p>
{_table(tables.score_rows(groups, metric))}
<p>Thin lines are seeds, and thick ones their interquartile mean, as far as every seed goes. A run
that stopped at <code>stop.score</code> keeps its last score.</p>
<div class="figures">{_image(images["steps"], "Score against steps")}
{_image(images["time"], "Score against seconds of training")}</div>
{"".join(_episode(one.run) for one in verdicts(groups))}
{_games(groups)}{_from_logs(groups)}
<h2>Where the time went</h2>
<p>The share of its time in which each role worked, as a mean over seeds. For the rest it waited for
another. The replay's is the time in which the learner's batches were fetched.</p>
<div class="figures">{_image(images["roles"], "Time that each role spent working")}</div>
<h2>Runs</h2>
{_table(_run_rows(groups))}
<h2>Settings</h2>
{_table(differing) if len(differing) > 1 else ""}
<details><summary>The settings that all groups share</summary>{_table(common)}</details>
</body></html>
"""


def _verdict(verdict: Verdict) -> str:
    label, text, policy = (
        html.escape(printable(str(one)))
        for one in (verdict.winner.label, verdict.text, verdict.policy)
    )
    return f"""<section class="winner"><h2>Winner: {label}</h2><p>{text}</p>
<p>The policy of its best seed is <code>{policy}</code></p></section>"""


def _episode(run: Result) -> str:
    """Of its best policy, once that has had its final evaluation."""
    if run.summary.get("best_is_provisional", True) or not (run.path / TRACE).exists():
        return ""
    try:
        steps = parquet.read_table(files.arrow_buffer(run.path / TRACE)).to_pydict()
    except ValueError:
        raise InputError(f"{run.path / TRACE} is damaged. Restore it, or remove it.") from None
    if not steps:
        return ""
    has_baseline, place = len(set(steps["played_by"])) > 1, html.escape(printable(run.place))
    what = "An episode of the best policy" + ", beside the baseline's" * has_baseline
    return f"""<h2>One episode</h2><p>{what}, from <code>{place}</code></p>
<div class="figures">{_image(figures.episode(steps), what)}</div>"""


def _from_logs(groups: list[Group]) -> str:
    """For each winner; or for every run, if none has a score."""
    runs = [one.run for one in verdicts(groups)] or [run for one in groups for run in one.runs]
    text = ""
    for run in (one for one in runs if one.summary.get("estimate")):
        estimate = run.summary["estimate"]
        words = " ".join(
            [findings_from_logs.verdict(estimate), *findings_from_logs.grounds(estimate)]
        )
        text += f"""<h2>The policy and the logs</h2>
<p><code>{html.escape(printable(run.place))}</code>:
{html.escape(words)}</p>{_table(tables.difference_rows(estimate["differences"]))}"""
    return text


def _games(groups: list[Group]) -> str:
    """The ratings of self-play, and the tournaments that the runs have kept."""
    text, runs = "", [run for group in groups for run in group.runs]
    if any(run.summary.get("rating") is not None for run in runs):
        curve = _image(figures.scores(groups, "env_steps", "eval/rating"), "Rating against steps")
        text = f"""<h2>Rating</h2><p>Each run's Elo rating comes from games against its own past
policies, of which the first has 0. So only a tournament compares runs.</p>
<div class="figures">{curve}</div>"""
    kept = {file.read_bytes(): file for run in runs if (file := run.path / TOURNAMENT).exists()}
    for contents, file in kept.items():
        try:
            table = json.loads(contents)
            legend, rows = tables.tournament_legend(table), tables.tournament_rows(table)
        except (ValueError, LookupError, TypeError):
            raise InputError(f"{file} is damaged. Run the tournament again.") from None
        text += f"<h2>Tournament</h2><p>{legend}</p>{_table(rows)}"
    return text


def _run_rows(groups: list[Group]) -> list[list[str]]:
    rows = [["run", "seed", "status", "steps", "time", "steps/s", "updates/s", "bottleneck"]]
    for run in (run for group in groups for run in group.runs):
        summary = run.summary
        rates = (summary["steps_per_second"], summary["updates_per_second"])
        rows.append(
            [
                run.place,
                as_text(run.settings.get("seed")),
                summary["status"],
                f"{summary['env_steps']:,}",
                duration(summary["seconds"]),
                *map(number, rates),
                summary["bottleneck"] or tables.NOTHING,
            ]
        )
    return rows


def _settings(groups: list[Group]) -> tuple[list[list[str]], list[list[str]]]:
    """The tables of those that differ, and of the others."""
    differing, common = [["setting", *(group.label for group in groups)]], [["setting", "value"]]
    runs = [run for group in groups for run in group.runs]
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        if any(key in group.settings for group in groups):
            values = (group.settings.get(key, tables.NOTHING) for group in groups)
            differing.append([key, *map(as_text, values)])
        else:
            held = (as_text(run.settings[key]) for run in runs if key in run.settings)
            common.append([key, "; ".join(dict.fromkeys(held))])
    return differing, common


def _table(rows: Sequence[Sequence[str]]) -> str:
    def cell(tag: str, text: str) -> str:
        kind = ' class="long"' if len(text) > 28 else ""
        return f"<{tag}{kind}>{html.escape(printable(text))}</{tag}>"

    lines = (
        f"<tr>{''.join(cell('td' if index else 'th', str(text)) for text in row)}</tr>\n"
        for index, row in enumerate(rows)
    )
    return f'<div class="wide"><table>\n{"".join(lines)}</table></div>'


def _image(png: bytes, description: str) -> str:
    return f'<img alt="{description}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
