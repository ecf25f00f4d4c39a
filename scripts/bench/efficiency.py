"""Draws score against steps and against seconds, for `xqc`, `sac` and SB3's SAC.

.venv/bin/python scripts/bench/efficiency.py HalfCheetah-v5 --plot efficiency.png
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from harness import HERE, distrl, last_json, peer_python
from matplotlib.figure import Figure

EVALUATIONS, EPISODES = 10, 5


def ours(preset: str, env: str, steps: int, seed: int) -> list[list[float]]:
    """The steps, the seconds and the score of each evaluation."""
    with tempfile.TemporaryDirectory() as folder:
        settings = f"env.id={env}", f"stop.steps={steps}", f"seed={seed}", f"run_dir={folder}"
        scoring = f"eval.every_steps={steps // EVALUATIONS}", f"eval.episodes={EPISODES}"
        distrl("train", preset, *settings, *scoring)
        rows = pq.read_table(f"{folder}/metrics", filters=[("name", "=", "eval/score")])
        return [[one["env_steps"], one["seconds"], one["value"]] for one in rows.to_pylist()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env")
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--plot", type=Path, required=True)
    arguments = parser.parse_args()
    env, steps = arguments.env, arguments.steps
    peer = peer_python("sb3"), HERE / "peer_sb3_curve.py", env, steps, EVALUATIONS, EPISODES
    contenders = {name: partial(ours, name, env, steps) for name in ("xqc", "sac")}
    contenders["SB3's SAC"] = partial(last_json, *peer)
    figure = Figure((9, 3.6), layout="constrained")
    by_steps, by_seconds = figure.subplots(1, 2, sharey=True)
    for seed in arguments.seeds:
        for index, (name, train) in enumerate(contenders.items()):
            at, seconds, scores = np.transpose(train(seed))
            print(
                f"| {name} | seed {seed} | {scores[-1]:,.0f} | {seconds[-1]:,.0f} s |", flush=True
            )
            label = name if seed == arguments.seeds[0] else None
            by_steps.plot(at, scores, f"C{index}", label=label)
            by_seconds.plot(seconds, scores, f"C{index}")
    by_steps.set(xlabel="steps", ylabel="score", title=env)
    by_seconds.set(xlabel="seconds")
    by_steps.legend()
    figure.savefig(arguments.plot, dpi=110)


if __name__ == "__main__":
    main()
