import signal

import typer

import distrl
from distrl.cli.shared import ConfigArgument, OverridesArgument


def command(config: ConfigArgument, overrides: OverridesArgument = None) -> None:
    """Train an agent."""
    summary = distrl.train(config, overrides).summary
    if summary["status"] == "interrupted":
        raise typer.Exit(128 + signal.Signals[summary["stop_reason"]])
