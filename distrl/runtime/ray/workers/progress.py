"""Noticing a role that is stuck in one call, though its heartbeat goes on."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from distrl.config import usercode
from distrl.roles.messages import Interrupted
from distrl.watchdog import SECONDS_TO_MAKE, Stopwatch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

SLOWDOWN = 4
"""A call may always take this many times as long as the slowest that has ended."""


class Progress:
    """A role is stuck when one of its threads has work, and none has moved for `limit` seconds.

    The first step or update gets longer, since it may compile, or capture a graph. Time within an
    env is the watchdog's to judge.
    """

    def __init__(self, limit: float, env: Stopwatch | None = None) -> None:
        self._limit, self._env = limit, env or Stopwatch()
        self._is_working: dict[int, bool] = {}
        """By thread."""
        self._has_moved = self._has_stepped = False
        self._still = self._slowest = 0.0

    @contextmanager
    def working(self, is_working: bool = True) -> Iterator[None]:
        thread = threading.get_ident()
        before = self._is_working.get(thread, False)
        self._has_moved, self._is_working[thread] = True, is_working
        try:
            yield
        finally:
            self._has_moved, self._is_working[thread] = True, before

    def waiting(self, call: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        """For a call to another process, whose slowness is not this one's."""

        def excused(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
            with self.working(False):
                return call(*arguments, **named)

        return excused

    def step(self) -> None:
        self._has_moved = self._has_stepped = True

    def stepping(self, interrupted: Interrupted) -> Interrupted:
        """A role asks whether it is interrupted after each step or update."""

        def ask() -> bool:
            self.step()
            return interrupted()

        return ask

    def trouble(self, seconds: float) -> str | None:
        """Call it every `seconds`. It reads no clock, so time spent suspended does not count."""
        threads = [thread for thread, works in self._is_working.copy().items() if works]
        if self._has_moved or not threads or self._env.since is not None:
            self._has_moved, self._still, self._slowest = False, 0, max(self._slowest, self._still)
            return None
        self._still += seconds
        first = 0 if self._has_stepped else SECONDS_TO_MAKE
        if self._still < max(self._limit + first, SLOWDOWN * self._slowest):
            return None
        stack = traceback.extract_stack(sys._current_frames().get(threads[0]))
        lines = usercode.own_frames(stack).format() or stack.format()[-3:]
        return (
            f"one call has made no progress for {self._still:g} s. If it is only slow, raise "
            f"env.step_timeout_seconds. It is here:\n{''.join(lines).rstrip()}"
        )
