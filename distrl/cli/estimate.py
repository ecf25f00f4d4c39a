import dataclasses
from typing import Annotated

import typer

import distrl
from distrl.cli import shared
from distrl.cli.shared import JsonOption, RunArgument, TrustOption


def command(
    run: RunArgument,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Other data settings.")
    ] = None,
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="Logs that are new to the policy.")
    ] = None,
    last: Annotated[
        bool, typer.Option("--last", help="The run's last policy, not its best.")
    ] = False,
    trust_code: TrustOption = False,
    json: JsonOption = False,
) -> None:
    """Estimate a policy's value from logs, beside that of the logged behaviour."""
    from distrl.experiments import findings_from_logs as words
    from distrl.experiments.reports.tables import as_plain_text, difference_rows

    with shared.others_to_stderr():
        found = distrl.estimate(
            run, data, overrides=overrides or (), last=last, trust_code=trust_code
        )
    if json:
        shared.print_json(dataclasses.asdict(found))
        return
    print(words.verdict(figures := dataclasses.asdict(found)), *words.grounds(figures), sep="\n")
    if found.differences:
        print(f"\n{as_plain_text(difference_rows(found.differences))}")
