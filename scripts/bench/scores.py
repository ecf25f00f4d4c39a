"""Trains a config on several seeds, and scores each best policy on fresh episodes.

    .venv/bin/python scripts/bench/scores.py cartpole --seeds 5

Times are those of the whole `train` command. Metrics are written once a second, so "first update"
is late by up to that.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from harness import distrl
from start import seconds_to_learn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="+", help="a preset or file, and overrides")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, if times do not matter")
    arguments = parser.parse_args()

    def row(seed: int) -> str:
        with tempfile.TemporaryDirectory() as folder:
            started = time.time()
            distrl("train", *arguments.config, f"seed={seed}", f"run_dir={folder}")
            seconds = time.time() - started
            first = seconds_to_learn(folder, started)
            steps = distrl("status", folder, "--json")["env_steps"]
            score = distrl("eval", folder, "--episodes", arguments.episodes, "--json")["mean"]
        return f"| {seed} | {score:.4g} | {steps:,} | {seconds:.0f} | {first:.1f} |"

    print("| seed | score | steps | seconds | first update |\n|---|---|---|---|---|")
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for line in pool.map(row, range(arguments.seeds)):
            print(line, flush=True)


if __name__ == "__main__":
    main()
