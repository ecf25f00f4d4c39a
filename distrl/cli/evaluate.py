import dataclasses
import re
from pathlib import Path
from typing import Annotated

import typer

import distrl
from distrl.cli import shared
from distrl.cli.shared import JsonOption, TrustOption


def command(
    policy: Annotated[str, typer.Argument(metavar="POLICY", help="A run, a policy file or a URL.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Changes to its env, or eval.cases=FILE."),
    ] = None,
    episodes: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="By default its cases, or 10.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, metavar="S", help="Seeds the envs.")] = 0,
    last: Annotated[
        bool, typer.Option("--last", help="A run's last policy, not its best.")
    ] = False,
    video: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Film the episodes, as .mp4 or .gif.")
    ] = None,
    render: Annotated[bool, typer.Option("--render", help="Show them in a window.")] = False,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="X", help="Compare with file.py:function, a policy or a run."),
    ] = None,
    opponent: Annotated[
        str | None,
        typer.Option(metavar="X", help="Play random, self, file.py:function, a policy or a run."),
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write every step, as .parquet or .csv.")
    ] = None,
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
            baseline=baseline,
            opponent=opponent,
            trace=trace,
        )
    show(result, json)


def show(result: "distrl.EvalResult", json: bool) -> None:
    if json:
        shared.print_json(dataclasses.asdict(result))
        return
    from distrl.experiments import formatting
    from distrl.experiments.formatting import counted, number, printable, qualifiers

    episodes = len(result.returns)
    error = f" ± {number(result.stderr)} (standard error)" if episodes > 1 else ""
    remarks = "".join(f" ({one})" for one in qualifiers(dataclasses.asdict(result)))
    print(
        f"score {number(result.mean)}{error}{remarks} over {counted(episodes, 'episode')}, which "
        f"range from {number(min(result.returns))} to {number(max(result.returns))} and last "
        f"{number(sum(result.lengths) / episodes)} steps on average"
    )
    info = dict(result.info)
    if result.opponent is not None:
        print(
            f"Against {formatting.opponent_name(result.opponent)}, it {formatting.results(info)}."
        )
        for seat in [k.removesuffix("score") for k in info if re.fullmatch("as/.*/score", k)]:
            own = {key: info.pop(f"{seat}{key}") for key in ("score", "won", "drawn", "lost")}
            name = printable(seat.replace("/", " ", 1).removesuffix("/"))
            print(f"  {name}: score {number(own['score'])}, {formatting.results(own)}")
        info = {key: value for key, value in info.items() if key not in ("won", "drawn", "lost")}
    if info:
        shared.print_facts({f"  {printable(k)}": number(v) for k, v in info.items()})
    if result.at_most:
        print(f"Limits: {formatting.against_limits(result.costs, result.at_most)}.")
    if result.baseline_failed_episodes:
        print(formatting.baseline_faults(result.baseline_failed_episodes))
    if result.gain is not None:
        verdict = formatting.against_baseline(dataclasses.asdict(result), episodes)
        print(f"In {printable(result.metric)}, it {verdict}.")
    if result.remark:
        print(result.remark)
