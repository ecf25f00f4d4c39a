"""Env steps per second on the same work: distrl on Ray, its bare update loop, and its peers.

.venv/bin/python scripts/bench/speed.py bench-mlp --rllib
"""

import argparse
import sys
import tempfile
from functools import partial

import numpy as np
import pyarrow.parquet as pq
from harness import HERE, compare, distrl, isolated, last_json, peer_python


def updates_per_second(run: str) -> float:
    """From the report of the first updates on: the others, too, are timed after their first.

    The last report is left out. Its updates go on past the end of the run's clock.
    """
    speeds = pq.read_table(f"{run}/metrics", filters=[("name", "=", "speed/updates_per_second")])
    seconds, rates = speeds["seconds"].to_numpy(), speeds["value"].to_numpy()[:-1]
    first, last = np.flatnonzero(rates)[[0, -1]]
    spans = np.diff(seconds[first : last + 1])
    return float(np.average(rates[first + 1 : last + 1], weights=spans))


def steps_per_second(config: list[str], seconds: float, updates_per_step: float) -> float:
    with tempfile.TemporaryDirectory() as folder:
        distrl("train", *config, f"run_dir={folder}", f"stop.seconds={seconds}")
        # Actors run a little ahead of the learner, so the rate is the one that it has paid for.
        return updates_per_second(folder) / updates_per_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["bench-mlp", "bench-cnn", "bench-sac", "bench-ppo"])
    parser.add_argument("overrides", nargs="*", help="for distrl, such as learner.precision=fp32")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rllib", action="store_true", help="also run RLlib (bench-mlp only)")
    arguments = parser.parse_args()
    workload, seconds = arguments.workload, arguments.seconds
    config = [workload, *arguments.overrides]
    plan = distrl("check", *config, "--json")

    def bare() -> float:
        threads = f"learner.threads={plan['processes']['learner_threads']}"
        rate = last_json(
            sys.executable, HERE / "learner.py", *config, threads, "--seconds", seconds / 2
        )
        return rate / plan["updates_per_step"]

    def ours(*more: str) -> float:
        return steps_per_second([*config, *more], seconds, plan["updates_per_step"])

    contenders, python = {"distrl": ours}, peer_python("sb3")
    if workload == "bench-ppo":
        contenders["distrl, with no lag"] = partial(ours, "agent.max_lag_rounds=0")
        rejax = peer_python("rejax"), HERE / "peer_rejax.py", seconds / 2
        contenders["Rejax"] = partial(last_json, *rejax)
    else:
        contenders["bare update loop"] = bare
    peer = [HERE / "peer_sb3.py"]
    if workload in ("bench-sac", "bench-ppo"):
        peer = [HERE / "peer_actor_critic.py", "stable_baselines3"]
        contenders["SBX"] = partial(last_json, python, peer[0], "sbx", workload, seconds / 2, 1)
    for threads in (1, 2):
        command = (python, *peer, workload, seconds / 2, threads)
        contenders[f"SB3, threads={threads}"] = partial(last_json, *command)
    if arguments.rllib:
        contenders["RLlib"] = partial(
            isolated, peer_python("rllib"), HERE / "peer_rllib.py", seconds / 2
        )
    compare(contenders, "SB3", "steps/s", arguments.rounds)


if __name__ == "__main__":
    main()
