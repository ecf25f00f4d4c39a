"""Making an env again when its code has raised."""

import time
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from distrl import seeds
from distrl.arrays import Array
from distrl.errors import RunError, UserCodeError

T = TypeVar("T")
LONGEST_PAUSE = 5.0
"""Seconds between attempts, while making the env is itself what fails."""


class Restarter:
    """Lets each env fail `limit` times in a row."""

    def __init__(self, envs: int, limit: int, rng: np.random.Generator) -> None:
        self._streaks, self._limit, self._rng = np.zeros(envs, int), limit, rng
        self._faults: list[str] = []
        self.has_streaks = False

    def restart(self, index: int | slice, error: UserCodeError, remake: Callable[[int], T]) -> T:
        """`remake` takes a seed, replaces the env or envs at `index`, and resets them."""
        pause = 0.01
        while self._streaks[index].max() < self._limit:
            self._streaks[index] += 1
            self.has_streaks = True
            self._faults.append(str(error))
            try:
                return remake(seeds.draw_seed(self._rng) // 2)
            except UserCodeError as again:
                error, pause = again, min(LONGEST_PAUSE, 2 * pause)
                time.sleep(pause)
        if not self._limit:
            raise error
        raise RunError(
            f"{error}\nThe env was made anew {self._limit} times in a row (max_restarts)."
        )

    def forgive(self, envs: Array) -> None:
        self._streaks[envs] = 0
        self.has_streaks = bool(self._streaks.any())

    def take_faults(self) -> list[str]:
        faults, self._faults = self._faults, []
        return faults
