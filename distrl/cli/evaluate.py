import dataclasses
from typing import Annotated

import typer

import distrl
from distrl.cli import shared
from distrl.cli.shared import JsonOption


def command(
    policy: Annotated[str, typer.Argument(metavar="POLICY", help="A run or a policy file.")],
    episodes: Annotated[int, typer.Option(min=1, metavar="N", help="Episodes to play.")] = 10,
    seed: Annotated[int, typer.Option(min=0, metavar="S", help="Seeds the envs.")] = 0,
    last: Annotated[
        bool, typer.Option("--last", help="A run's last policy, not its best.")
    ] = False,
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Import the code that a policy file names.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Play a policy greedily, and print its score."""
    with shared.others_to_stderr():
        result = distrl.evaluate(policy, episodes, seed=seed, last=last, trust_code=trust_code)
    if json:
        shared.print_json(dataclasses.asdict(result))
        return
    from distrl.runs.wording import number

    print(
        f"score {number(result.mean)} ± {number(result.std)} over {episodes} episodes "
        f"(from {number(min(result.returns))} to {number(max(result.returns))}), "
        f"{number(sum(result.lengths) / episodes)} steps on average"
    )
