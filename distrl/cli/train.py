from typing import Annotated

import typer

import distrl
from distrl.cli import shared
from distrl.cli.shared import ConfigArgument, OverridesArgument


def command(
    config: ConfigArgument,
    overrides: OverridesArgument = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="If run_dir holds a run, continue it.")
    ] = False,
) -> None:
    """Train an agent."""
    shared.exit_as(distrl.train(config, overrides, resume=resume).summary)
