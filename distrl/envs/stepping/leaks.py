"""Noticing that the memory of an env's process, with that of its own children, keeps growing."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import psutil

from distrl import machine

SECONDS_BETWEEN = 2.0
SETTLING_STEPS = 100
"""An env may load what it needs until it has ended an episode, or taken so many steps."""
ALLOWED_BYTES = 2**28
"""Of growth after that; or its settled size, if that is more."""
URGENT = 4
"""At so many times the allowed growth, it cannot wait for its episode's end."""


class Leaks:
    def __init__(self, count: int) -> None:
        self._steps, self._settled, self._sizes = (np.zeros(count) for _ in range(3))
        self._share = max(ALLOWED_BYTES / 4, machine.free_memory() / 2 / count)
        """The most growth that is allowed, since all may leak together."""
        self._next = 0.0

    def count(self, index: int, has_ended: bool) -> None:
        """Takes each answer."""
        self._steps[index] += SETTLING_STEPS if has_ended else 1

    def forget(self, index: int) -> None:
        self._steps[index] = self._settled[index] = self._sizes[index] = 0

    def measure(self, pids: Sequence[int]) -> None:
        """If that is due. An env with no process has 0."""
        if (started := time.monotonic()) < self._next:
            return
        children = defaultdict[int, list[psutil.Process]](list)
        for process in psutil.process_iter(["ppid"]):
            children[process.info["ppid"]].append(process)
        for index, pid in enumerate(pids):
            if pid and self._steps[index] >= SETTLING_STEPS:
                with contextlib.suppress(psutil.Error):
                    self._sizes[index] = _size(psutil.Process(pid), children)
                    self._settled[index] = self._settled[index] or self._sizes[index]
        self._next = started + max(SECONDS_BETWEEN, 100 * (time.monotonic() - started))

    def verdict(self, index: int, is_between_episodes: bool) -> str:
        """Why it must be replaced now, or nothing."""
        settled, size = self._settled[index], self._sizes[index]
        allowed = min(max(ALLOWED_BYTES, settled), self._share)
        if size - settled <= allowed * (1 if is_between_episodes else URGENT):
            return ""
        return (
            f"the env's process has grown by more than {machine.describe_bytes(allowed)}, so it "
            "seems to leak memory."
        )


def _size(process: psutil.Process, children: dict[int, list[psutil.Process]]) -> int:
    return process.memory_info().rss + sum(_size(one, children) for one in children[process.pid])
