"""The share of its speed that a workload keeps beside two busy processes.

.venv/bin/python scripts/bench/crowded.py bench-sac
"""

import argparse
import contextlib
import subprocess
import sys
from functools import partial

from harness import compare, distrl
from speed import steps_per_second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="+", help="a workload, and any overrides")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    plan = distrl("check", *arguments.config, "--json")

    def beside(neighbours: int) -> float:
        with contextlib.ExitStack() as cleanup:
            for _ in range(neighbours):
                busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
                cleanup.callback(cleanup.enter_context(busy).kill)
            return steps_per_second(arguments.config, arguments.seconds, plan["updates_per_step"])

    contenders = {"idle": partial(beside, 0), "beside two busy processes": partial(beside, 2)}
    compare(contenders, "idle", "steps/s", arguments.rounds)


if __name__ == "__main__":
    main()
