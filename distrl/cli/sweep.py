import contextlib
import re
import shlex
import signal
from pathlib import Path
from typing import Annotated

import typer

from distrl.errors import InputError
from distrl.storage import filenames


def command(
    words: Annotated[
        list[str],
        typer.Argument(metavar="CONFIG... [KEY=V1,V2]...", help="Configs, and values to try."),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for all runs.")],
    seeds: Annotated[int, typer.Option(min=1, metavar="N", help="Seeds of each variant.")] = 1,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Runs at once; by default, those that fit."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only print each run's command.")
    ] = False,
) -> None:
    """Train configs × a grid of settings × seeds. The same command resumes it."""
    from distrl.cli import shared
    from distrl.experiments import formatting
    from distrl.experiments.reports import groups, ranking, tables
    from distrl.experiments.sweeps.grid import jobs_of, shown
    from distrl.experiments.sweeps.pool import Pool
    from distrl.experiments.sweeps.shares import share_out

    if re.match(r"\w[\w+.-]+:/", str(out)):
        raise InputError("a sweep's --out must be a local folder, and not a URL. Give one.")
    out = out.expanduser()
    every = jobs_of(words, seeds, out)
    if dry_run:
        for job in every:
            print(
                formatting.command(),
                shlex.join(shown(w, job.variant.config) for w in job.arguments),
            )
        return
    with shared.others_to_stderr():
        shares = share_out(every, jobs, _say)
    _say(f"Runs: {len(every)}, {shares.slots} at a time, in {out}")
    for name, variant in {job.variant.folder.name: job.variant for job in every}.items():
        if kept := [shown(word, variant.config) for word in variant.kept]:
            _say(f"{name} keeps the settings of its first run: {shlex.join(kept)}")
    pool = Pool(every, shares, _say)
    pool.run()
    ran = (job.run_dir for job in every if (job.run_dir / filenames.SUMMARY).exists())
    if results := list(map(groups.read_result, ran)):
        ranked = ranking.ranked(groups.grouped(results))
        _say("\n" + tables.as_plain_text(tables.score_rows(ranked)))
        for verdict in ranking.verdicts(ranked):
            _say("\n" + formatting.printable(f"{verdict.text} The best policy is {verdict.policy}"))
        report = shlex.join(["report", str(out), "--out", str(out / "report.html")])
        _say(f"\nSee the curves: {formatting.command()} {report}")
    if pool.failed:
        _say(f"{len(pool.failed)} of {len(every)} failed. The same command tries them again.")
    if pool.stop_signal:
        _say("The same command resumes the sweep.")
        raise typer.Exit(128 + signal.Signals[pool.stop_signal])
    raise typer.Exit(int(bool(pool.failed)))


def _say(text: str) -> None:
    """A reader that has gone must not end the sweep."""
    with contextlib.suppress(OSError):
        print(text, flush=True)
