"""Noticing that a process is stuck in one call, be that the env's or any other."""

import math
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from distrl.config import usercode

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

SECONDS_TO_MAKE = 300.0
"""Beyond the limit, for making an env or for a role's first step: simulators launch slowly, and an
update may compile or capture a graph."""
STEP_TIMEOUT: ContextVar[float | None] = ContextVar("STEP_TIMEOUT", default=None)
"""`env.step_timeout_seconds`, for the env that is being made."""
SLOWDOWN = 4
"""A call outside an env may always take this many times as long as the slowest that has ended."""


class Watchdog:
    """A process is stuck when it is in an env or has work, and nothing has moved for too long.

    The process says what it does. Another thread asks for `trouble` every `period` seconds.
    """

    def __init__(self, env_seconds: float | None = None, work_seconds: float = math.inf) -> None:
        self._env_seconds, self._work_seconds = env_seconds or math.inf, work_seconds
        self.period = min(1.0, self._env_seconds / 4)
        self._is_working: dict[int, bool] = {}
        """By thread."""
        self._env_grace: float | None = None
        self._has_moved = self._has_stepped = False
        self._still = self._still_at_work = self._slowest = 0.0
        self._thread = threading.get_ident()

    def enter_env(self, grace: float = 0.0) -> None:
        self._has_moved, self._env_grace = True, grace

    def leave_env(self) -> None:
        self._has_moved, self._env_grace = True, None

    @contextmanager
    def timing(self, grace: float = 0.0) -> Iterator[None]:
        """For a call into an env."""
        self.enter_env(grace)
        try:
            yield
        finally:
            self.leave_env()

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

    def stepping(self, interrupted: Callable[[], bool]) -> Callable[[], bool]:
        """A role asks whether it is interrupted after each step or update."""

        def ask() -> bool:
            self.step()
            return interrupted()

        return ask

    def trouble(self) -> str | None:
        """It counts its own calls and reads no clock, so time spent suspended does not count."""
        grace = self._env_grace
        threads = [thread for thread, works in self._is_working.copy().items() if works]
        if self._has_moved or (grace is None and not threads):
            self._slowest = max(self._slowest, self._still_at_work)
            self._has_moved, self._still, self._still_at_work = False, 0, 0
            return None
        self._still += self.period
        if grace is not None:
            limit, thread = self._env_seconds + grace, self._thread
            cause = f"the env has not answered within {self._env_seconds:g} s. Mend it, or"
        else:
            limit = self._work_seconds + (0 if self._has_stepped else SECONDS_TO_MAKE)
            limit, thread = max(limit, SLOWDOWN * self._slowest), threads[0]
            cause = f"one call has made no progress for {self._still:g} s. If it is only slow,"
            self._still_at_work = self._still
        if self._still < limit:
            return None
        stack = traceback.extract_stack(sys._current_frames().get(thread))
        lines = "".join(usercode.own_frames(stack).format() or stack.format()[-3:]).rstrip()
        return f"{cause} raise env.step_timeout_seconds. It is here:\n{lines}"
