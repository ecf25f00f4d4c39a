"""Checks and times the learner's device. Each line is printed as it is known."""

import argparse
import sys
import tempfile
from pathlib import Path

from scripts.gpu_check import learner, runs
from scripts.gpu_check.table import Table

PARTS = {"learner": learner.check, "runs": runs.check}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        help="`learner`, which needs no Ray, or `runs`, which ends with Pong; by default both",
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--quick", action="store_true", help="runs each line briefly, to try it")
    parser.add_argument("--seconds", type=float, default=560, help="the most that it takes")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}. There are {' and '.join(PARTS)}.")
    with tempfile.TemporaryDirectory() as folder:
        table = Table(Path(folder), arguments.seconds)
        if table.row("the machine", lambda: learner.machine_with(arguments.device)) is None:
            sys.exit(2)
        for part in arguments.parts or PARTS:
            PARTS[part](table, arguments.device, arguments.quick)
    sys.exit(1 if table.failures else 0)


main()
