"""Observations a second for a loaded policy: `act_batch` on 10,000, against a loop of `act`."""

import tempfile
import time
from collections.abc import Callable

import numpy as np
from harness import compare

import distrl

COUNT = 10_000


def rate(act: Callable[[], object]) -> float:
    started = time.perf_counter()
    act()
    return COUNT / (time.perf_counter() - started)


with tempfile.TemporaryDirectory() as folder:
    settings = {"runtime": "inline", "stop.steps": 3000, "run_dir": folder}
    policy = distrl.load_policy(distrl.train("cartpole", settings, progress=False))
observations = np.random.default_rng(0).normal(0, 0.1, (COUNT, 4)).astype(np.float32)
contenders = {
    "act_batch": lambda: rate(lambda: policy.act_batch(observations)),
    "loop": lambda: rate(lambda: list(map(policy.act, observations))),
}
compare(contenders, "loop", "a second", 3)
