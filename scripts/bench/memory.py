"""Bytes per Atari transition, by the growth of a real shard process's own memory.

    .venv/bin/python scripts/bench/memory.py Pong Breakout MsPacman Qbert
    .venv/bin/python scripts/bench/memory.py Pong --storage disk

Actions are random, and the learner is kept idle. The figure is the gradient of the shard's resident
memory, less what it shares with other processes, over the transitions that it holds.
"""

import argparse
import tempfile
from typing import Any

import numpy as np
import psutil

import distrl


def measure(game: str, steps: int, storage: str, agent: str) -> str:
    readings = []

    def read(summary: dict[str, Any]) -> None:
        shards = [one["pid"] for one in summary["processes"] if one["role"] == "replay"]
        if summary["status"] == "running" and summary["replay_size"] > steps / 10:
            memory = psutil.Process(shards[0]).memory_info()
            readings.append(
                (summary["replay_size"], memory.rss - memory.shared, summary["replay_bytes"])
            )

    settings = {"env.id": f"ALE/{game}-v5", "agent.epsilon": 1, "replay.storage": storage}
    settings |= {"replay.capacity": 2 * steps, "replay.warmup": 2 * steps, "stop.steps": steps}
    settings |= {"network.encoder": "flat", "network.hidden": [], "eval.every_steps": None}
    if agent == "r2d2":  # The sequences and the state of the r2d2-atari preset.
        settings |= {"agent.sequence_steps": 80, "agent.burn_in_steps": 40, "agent.n_step": 5}
        settings |= {"agent.lstm_size": 512, "network.hidden": [8]}
    with tempfile.TemporaryDirectory() as folder:
        distrl.train(agent, settings | {"run_dir": folder}, callback=read, progress=False)
    size, resident, stored = np.array(readings).T
    slopes = [np.polyfit(size, column, 1)[0] for column in (resident, stored)]
    return (
        f"| {game} | {storage} | {size[0]:,} to {size[-1]:,} | {slopes[0]:.0f} | {slopes[1]:.0f} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="+")
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--storage", default="memory")
    parser.add_argument("--agent", choices=["dqn", "r2d2"], default="dqn")
    arguments = parser.parse_args()
    print(
        "| game | storage | transitions | bytes in memory | bytes stored |\n|---|---|---|---|---|"
    )
    for name in arguments.games:
        print(measure(name, arguments.steps, arguments.storage, arguments.agent), flush=True)
