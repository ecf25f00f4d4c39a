from typing import Annotated

import typer

from distrl.cli import shared
from distrl.cli.shared import JsonOption, TrustOption


def command(
    policies: Annotated[
        list[str],
        typer.Argument(metavar="POLICY...", help="Runs, policies, random or file.py:function."),
    ],
    games: Annotated[int, typer.Option(min=1, metavar="N", help="For each pair.")] = 100,
    seed: Annotated[int, typer.Option(min=0, metavar="S", help="Seeds the games.")] = 0,
    trust_code: TrustOption = False,
    json: JsonOption = False,
) -> None:
    """Play all against all, a run's snapshots included, and rate them."""
    from distrl.experiments.reports import tables
    from distrl.experiments.tournament import tournament

    with shared.others_to_stderr():
        table = tournament(policies, games, seed, trust_code)
    if json:
        shared.print_json(table)
    else:
        print(tables.as_plain_text(tables.tournament_rows(table)))
        print(tables.tournament_legend(table))
