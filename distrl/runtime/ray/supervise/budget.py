"""How often a process may be replaced."""

import time

from distrl.config.settings import Config
from distrl.errors import RunError

CALM_SECONDS = 600.0
"""Working this long, beyond the time that a hang takes to show, forgives the earlier faults."""


class RestartBudget:
    """Each process has its own, so that it need not grow with the actors."""

    def __init__(self, config: Config) -> None:
        self._limit = config.max_restarts
        self._calm = CALM_SECONDS + (config.env.step_timeout_seconds or 0)
        self._streaks: dict[str, tuple[int, float]] = {}
        """By name: its faults in a row, and the time of the latest."""

    def spend(self, name: str, cause: str) -> None:
        """Raises if `name` may not be replaced again."""
        count, latest = self._streaks.get(name, (0, 0.0))
        count = 0 if time.monotonic() - latest > self._calm else count
        if count >= self._limit:
            spent = f"\nIt was replaced {count} times in a row (max_restarts)." if count else ""
            raise RunError(cause + spent)
        self._streaks[name] = count + 1, time.monotonic()
