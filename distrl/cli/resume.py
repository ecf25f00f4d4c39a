import distrl
from distrl.cli import shared
from distrl.cli.shared import OverridesArgument, RunArgument


def command(run: RunArgument, overrides: OverridesArgument = None) -> None:
    """Continue a run from its newest checkpoint."""
    shared.exit_as(distrl.resume(run, overrides).summary)
