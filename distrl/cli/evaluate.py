import dataclasses
from pathlib import Path
from typing import Annotated

import typer

import distrl
from distrl.cli import shared
from distrl.cli.shared import JsonOption, TrustOption


def command(
    policy: Annotated[str, typer.Argument(metavar="POLICY", help="A run, a policy file or a URL.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[env.KEY=VALUE]...", help="Changes to its env.")
    ] = None,
    episodes: Annotated[int, typer.Option(min=1, metavar="N", help="Episodes to play.")] = 10,
    seed: Annotated[int, typer.Option(min=0, metavar="S", help="Seeds the envs.")] = 0,
    last: Annotated[
        bool, typer.Option("--last", help="A run's last policy, not its best.")
    ] = False,
    video: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Film the episodes, as .mp4 or .gif.")
    ] = None,
    render: Annotated[bool, typer.Option("--render", help="Show them in a window.")] = False,
    trust_code: TrustOption = False,
    json: JsonOption = False,
) -> None:
    """Play a policy, and print its score."""
    with shared.others_to_stderr():
        result = distrl.evaluate(
            policy,
            episodes,
            seed=seed,
            overrides=overrides or (),
            last=last,
            trust_code=trust_code,
            video=video,
            render=render,
        )
    if json:
        shared.print_json(dataclasses.asdict(result))
        return
    from distrl.experiments.formatting import counted, number, printable, qualifiers

    error = f" ± {number(result.stderr)} (standard error)" if episodes > 1 else ""
    remarks = "".join(f" ({one})" for one in qualifiers(dataclasses.asdict(result)))
    print(
        f"score {number(result.mean)}{error}{remarks} over {counted(episodes, 'episode')}, which "
        f"range from {number(min(result.returns))} to {number(max(result.returns))} and last "
        f"{number(sum(result.lengths) / episodes)} steps on average"
    )
    if result.info:
        shared.print_facts({f"  {printable(k)}": number(v) for k, v in result.info.items()})
