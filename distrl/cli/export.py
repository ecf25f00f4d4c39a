from pathlib import Path
from typing import Annotated

import typer

import distrl
from distrl.cli import shared
from distrl.cli.shared import TrustOption
from distrl.errors import InputError, warn


def command(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help="A run; for --onnx, also a policy file or URL.")
    ],
    onnx: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the best policy as ONNX.")
    ] = None,
    replay: Annotated[
        Path | None, typer.Option(metavar="FILE.parquet", help="Write the replay's transitions.")
    ] = None,
    last: Annotated[
        bool, typer.Option("--last", help="A run's last policy, not its best.")
    ] = False,
    trust_code: TrustOption = False,
) -> None:
    """Export a run's policy, or its experience."""
    if onnx is None and replay is None:
        raise InputError("say what to export: --onnx FILE.onnx, --replay FILE.parquet, or both.")
    if last and onnx is None:
        raise InputError("--last chooses the policy for --onnx. Add that, or leave it out.")
    if onnx is not None:
        from distrl.policies.onnx_graph import export_onnx, steps_file

        policy = distrl.load_policy(run, trust_code=trust_code, last=last)
        ports = export_onnx(policy, onnx.expanduser(), run)
        print(f"Wrote {onnx}")
        shared.print_facts({f"  {name}": kind for name, kind in ports.items()})
        if steps_file(onnx.expanduser()).exists():
            print(f"Wrote {steps_file(onnx)}, which says how to prepare its inputs")
    if replay is not None:
        from distrl.storage.filenames import CHECKPOINTS
        from distrl.storage.remote import views
        from distrl.storage.transitions.export import export_replay

        count = export_replay(views.local(run, CHECKPOINTS), replay.expanduser(), warn)
        print(f"Wrote {count:,} transitions to {replay}")
