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
"""Seconds before an attempt. The pause grows while an env keeps failing."""


class Restarter:
    """Lets each env fail `limit` times in a row."""

    def __init__(self, envs: int, limit: int, rng: np.random.Generator) -> None:
        self._streaks, self._limit, self._rng = np.zeros(envs, int), limit, rng
        self._faults: list[str] = []
        self.has_streaks = False

    def restart(self, index: int | slice, error: UserCodeError, remake: Callable[[int], T]) -> T:
        """`remake` takes a seed, replaces the env or envs at `index`, and resets them."""
        while True:
            time.sleep(self.allow(index, error))
            try:
                return remake(self.seed())
            except UserCodeError as again:
                error = again

    def allow(self, index: int | slice, error: UserCodeError) -> float:
        """Counts a fault, and raises if it is one too many. Gives the seconds to pause for."""
        if not self._limit:
            raise error
        if (streak := int(self._streaks[index].max())) >= self._limit:
            raise RunError(
                f"{error}\nThe env was made anew {self._limit} times in a row (max_restarts)."
            )
        self._streaks[index] += 1
        self.has_streaks = True
        self.note(str(error))
        return min(LONGEST_PAUSE, 0.01 * 2.0 ** min(streak, 10)) if streak else 0.0

    def note(self, fault: str) -> None:
        self._faults.append(fault)

    def seed(self) -> int:
        """For the first reset of an env that is made anew."""
        return seeds.draw_seed(self._rng) // 2

    def forgive(self, envs: Array) -> None:
        self._streaks[envs] = 0
        self.has_streaks = bool(self._streaks.any())

    def take_faults(self) -> list[str]:
        faults, self._faults = self._faults, []
        return faults
