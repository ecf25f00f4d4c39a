"""Measuring how long an env waits, as for a server or a solver."""

import resource
import time
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from distrl.arrays import MASK
from distrl.envs.source import EnvSource
from distrl.envs.stepping.batch import EnvBatch
from distrl.errors import Unanswered, UserCodeError, first_line

STEPS, SECONDS = 48, 0.4
LEAST_WAIT = 0.001
"""Seconds in a step. A call to a child costs about a fifth of this."""


def waiting_seconds(envs: EnvBatch, rng: np.random.Generator) -> float:
    """In a step or reset, on average; or 0 if that is too little to matter."""
    waits: list[float] = []

    def timed(call: Callable[..., Any], *arguments: Any) -> None:
        before = _clocks()
        call(*arguments)
        wall, cpu, sleeps = _clocks() - before
        # On a busy machine, time also passes while it is ready to run.
        waits.append(float(wall - cpu) if sleeps else 0.0)

    try:
        timed(envs.reset)
        # A slow reset counts for as little as the episodes are long.
        steps, deadline = max(STEPS, 2 * waits[0] / LEAST_WAIT), time.monotonic() + SECONDS
        while len(waits) <= steps and (len(waits) < 2 or time.monotonic() < deadline):
            timed(envs.step, envs.codec.actions.random(rng, 1, envs.observation.get(MASK)))
    except Unanswered:
        raise
    except UserCodeError:
        pass  # It may raise only now and then.
    mean = sum(waits) / max(1, len(waits))
    return mean if mean >= LEAST_WAIT else 0.0


def why_it_stays(source: EnvSource) -> str | None:
    """What keeps it from being made in a child process, as a clause."""
    if source.is_vector:
        return "a vector env steps its envs itself"
    try:
        cloudpickle.dumps(source)
    except Exception as error:
        return f"its factory cannot be pickled ({first_line(error)})"
    return None


def _clocks() -> np.ndarray[tuple[int], np.dtype[np.float64]]:
    sleeps = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    return np.array([time.perf_counter(), time.process_time(), sleeps])
