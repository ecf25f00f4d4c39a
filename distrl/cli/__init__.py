"""The command line. Each command imports what it needs when it runs, so `--help` is quick."""

import gc
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

import distrl
from distrl.cli import (
    check,
    estimate,
    evaluate,
    export,
    play,
    presets,
    report,
    resume,
    scale,
    status,
    sweep,
    tournament,
    train,
)
from distrl.config import extras
from distrl.errors import DistrlError, InputError

app = typer.Typer(
    help="Distributed actor-learner reinforcement learning. Start with: train cartpole",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("train")(train.command)
app.command("resume")(resume.command)
app.command("check")(check.command)
app.command("presets")(presets.command)
app.command("eval")(evaluate.command)
app.command("estimate")(estimate.command)
app.command("play")(play.command)
app.command("tournament")(tournament.command)
app.command("status")(status.command)
app.command("scale")(scale.command)
app.command("sweep")(sweep.command)
app.command("report")(report.command)
app.command("export")(export.command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"distrl {distrl.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def _install_and_repeat(extra: str | None, folder: Path, environment: dict[str, str]) -> None:
    """Under scripts/run, which can install it. It returns if that has been tried."""
    script, tried = environment.get("DISTRL_SCRIPT"), environment.get("DISTRL_EXTRAS", "")
    if script and extra and extra not in tried.split():
        os.chdir(folder)
        os.execve(
            script, [script, *sys.argv[1:]], environment | {"DISTRL_EXTRAS": f"{tried} {extra}"}
        )


def main() -> None:
    # Collecting garbage at the usual rate takes a sixth of the time of importing torch.
    gc.set_threshold(50_000)
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    folder, environment = Path.cwd(), dict(os.environ)
    try:
        app(prog_name=os.environ.get("DISTRL_COMMAND", "distrl"))
    except DistrlError as error:
        _install_and_repeat(extras.lacked_by(error), folder, environment)
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
