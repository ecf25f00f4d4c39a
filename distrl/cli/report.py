from pathlib import Path
from typing import Annotated

import typer


def command(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Runs, or folders of runs.")],
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="The page to write.")],
) -> None:
    """Compare runs on one HTML page, with its figures as PNG and its table as CSV."""
    from distrl.experiments.reports.report import write_report

    print(*(f"Wrote {file}" for file in write_report(runs, out.expanduser())), sep="\n")
