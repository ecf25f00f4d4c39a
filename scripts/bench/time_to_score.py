"""Seconds of the whole command until a greedy mean of 10 episodes passes the mark.

distrl has its preset, and Stable-Baselines3 has RL Zoo's settings. They take each seed in turn.
"""

import argparse
import math
import statistics
import subprocess
import tempfile
import time

from harness import HERE, distrl, last_json, peer_python

MARKS = {"lunarlander": 200, "ppo-lunarlander": 200, "halfcheetah": 5000}

Result = tuple[float, str]
"""Seconds, which are infinite if the mark was not passed, and the table's cell."""


def ours(preset: str, overrides: list[str], seed: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        settings = (
            f"seed={seed}",
            f"run_dir={folder}",
            f"stop.score={MARKS[preset]}",
            "eval.episodes=10",
        )
        started = time.perf_counter()
        distrl("train", preset, *settings, *overrides)
        seconds = time.perf_counter() - started
        summary = distrl("status", folder, "--json")
    return result(seconds, summary["env_steps"] if summary["stop_reason"] == "stop.score" else None)


def theirs(preset: str, seed: int, threads: int, limit: float | None) -> Result:
    command = (
        peer_python("sb3"),
        HERE / "peer_sb3_to_score.py",
        preset,
        seed,
        MARKS[preset],
        threads,
    )
    started = time.perf_counter()
    try:
        steps = last_json(*command, timeout=limit)
    except subprocess.TimeoutExpired:
        return math.inf, f"not within {limit:g} s"
    return result(time.perf_counter() - started, steps)


def result(seconds: float, steps: int | None) -> Result:
    if steps is None:
        return math.inf, f"not in its budget ({seconds:.0f} s)"
    return seconds, f"{seconds:.0f} s, {steps:,} steps"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", choices=MARKS)
    parser.add_argument("overrides", nargs="*", help="for distrl")
    parser.add_argument("--threads", type=int, default=1, help="for SB3")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--limit", type=float, help="seconds after which SB3 is stopped")
    arguments = parser.parse_args()
    print("| seed | distrl | SB3 |\n|---|---|---|")
    rows = []
    for seed in range(arguments.seeds):
        mine = ours(arguments.preset, arguments.overrides, seed)
        rows.append(
            row := (mine, theirs(arguments.preset, seed, arguments.threads, arguments.limit))
        )
        print(f"| {seed} | {row[0][1]} | {row[1][1]} |", flush=True)
    mine, peer = (statistics.median(row[side][0] for row in rows) for side in (0, 1))
    over = "over " if math.isinf(peer) and arguments.limit else ""
    peer = arguments.limit if over else peer
    print(f"| median | {mine:.0f} s | {over}{peer:.0f} s |")
    print(f"\nSB3 takes {over}{peer / mine:.1f} times as long.")


if __name__ == "__main__":
    main()
