import contextlib
import math
from pathlib import Path
from typing import Annotated

import typer

from distrl.errors import InputError


def command(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Runs, or folders of runs.")],
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="The page to write.")],
    metric: Annotated[
        str | None, typer.Option(metavar="KEY", help="The curve to draw, in place of the score.")
    ] = None,
    baseline: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A reference line. May be repeated."),
    ] = None,
) -> None:
    """Compare runs on one HTML page, with its figures as PNG and its table as CSV."""
    from distrl.experiments.reports.report import write_report

    written = write_report(runs, out.expanduser(), metric, list(map(_level, baseline or ())))
    print(*(f"Wrote {file}" for file in written), sep="\n")


def _level(word: str) -> tuple[str, float]:
    name, _, text = word.rpartition("=")
    with contextlib.suppress(ValueError):
        if name.strip() and math.isfinite(value := float(text.replace("−", "-"))):
            return name.strip(), value
    raise InputError(f"--baseline {word} is not NAME=NUMBER. Write it as in heuristic=-79200.5.")
