from typing import Annotated

import typer

from distrl.cli.shared import RunArgument


def command(
    run: RunArgument,
    count: Annotated[int, typer.Argument(min=1, metavar="COUNT", help="Actors to have.")],
) -> None:
    """Change a live run's number of actors."""
    from distrl.experiments import formatting
    from distrl.runtime import scaling

    before = scaling.request(run, count)
    had = before["actors_wanted"]
    print(f"The run goes from {had} to {formatting.counted(count, 'actor')}.")
    if count > had and before["bottleneck"] in ("learner", "replay"):
        print(f"Its bottleneck is {formatting.bottleneck(before)}.")
