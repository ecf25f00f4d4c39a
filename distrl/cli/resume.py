import distrl
from distrl.cli import shared
from distrl.cli.shared import OverridesArgument, RunArgument, TrustOption


def command(
    run: RunArgument, overrides: OverridesArgument = None, trust_code: TrustOption = False
) -> None:
    """Continue a run from its newest checkpoint."""
    shared.exit_as(distrl.resume(run, overrides, trust_code=trust_code).summary)
