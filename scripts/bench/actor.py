"""An actor on Ray against a bare loop of the same envs and network, in steps per second.

    .venv/bin/python scripts/bench/actor.py

The learner is kept idle, so the actor has a core to itself, as the bare loop does.
"""

import tempfile
import time

import numpy as np
import torch
from harness import compare

import distrl
from distrl.runtime.plan import make_plan

SECONDS = 7
SETTINGS = {
    "replay.warmup": 10**5,
    "replay.capacity": 10**5,
    "stop.seconds": SECONDS + 3,
    "actors.count": 1,
}


def ours() -> float:
    with tempfile.TemporaryDirectory() as folder:
        run = distrl.train("bench-cnn", SETTINGS | {"run_dir": folder}, progress=False)
        rows = [row for row in run.metrics().to_pylist() if row["name"] == "replay/size"]
    first, last = rows[1], rows[-2]
    return (last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"])


def bare() -> float:
    torch.set_num_threads(1)
    plan = make_plan("bench-cnn", SETTINGS)
    model, count = plan.agent.model(), plan.actor.envs
    model.use_precision(plan.actor.precision, count)
    envs = plan.env.recipe.source.make_vector(count, must_end=False)
    stack = envs.reset(seed=0)[0].repeat(4, axis=1)
    steps, started = 0, time.perf_counter()
    while time.perf_counter() - started < SECONDS:
        frames = envs.step(model.greedy({"observation": stack[:, :, None]}))[0]
        stack = np.concatenate([stack[:, 1:], frames], axis=1)
        steps += count
    return steps / (time.perf_counter() - started)


if __name__ == "__main__":
    compare({"actor": ours, "bare loop": bare}, "bare loop", "steps/s", rounds=3)
