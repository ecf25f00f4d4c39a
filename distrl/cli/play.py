from typing import Annotated

import typer

from distrl.cli import evaluate, shared
from distrl.cli.shared import JsonOption, TrustOption


def command(
    policy: Annotated[str, typer.Argument(metavar="POLICY", help="A run, a policy file or a URL.")],
    program: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="The program and its arguments.")
    ],
    episodes: Annotated[int, typer.Option(min=1, metavar="N", help="How many to play.")] = 10,
    seed: Annotated[int, typer.Option(min=0, metavar="S", help="Seeds the episodes.")] = 0,
    last: Annotated[
        bool, typer.Option("--last", help="A run's last policy, not its best.")
    ] = False,
    trust_code: TrustOption = False,
    json: JsonOption = False,
) -> None:
    """Let a policy drive a program, and print its score."""
    from distrl.policies.evaluation import drive

    with shared.others_to_stderr():
        result = drive(policy, program, episodes, seed, trust_code, last)
    evaluate.show(result, json)
