"""Noticing an env that hangs."""

import faulthandler
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from distrl.config import usercode
from distrl.errors import RunError

SECONDS_TO_MAKE = 300.0
"""What making an env may take beyond a step's limit: simulators launch slowly."""


class Stopwatch:
    """When the call into an env that is now running began, for a watchdog to read."""

    since: float | None = None

    @contextmanager
    def timing(self, grace: float = 0.0) -> Iterator[None]:
        self.since = time.monotonic() + grace
        try:
            yield
        finally:
            self.since = None


@contextmanager
def watching(
    timeout: float | None, alarm: Callable[[str], object], expendable: bool = True
) -> Iterator[Stopwatch]:
    """Calls `alarm`, on another thread, when a call into an env has lasted `timeout` seconds.

    Code that hangs while it holds the GIL stops that thread too. If the process is `expendable`,
    faulthandler, which needs no GIL, then prints the stack and ends it.
    """
    stopwatch, done, watched = Stopwatch(), threading.Event(), threading.get_ident()

    def watch(limit: float) -> None:
        reported: float | None = None
        while not done.wait(min(1.0, limit / 4)):
            if expendable:
                faulthandler.dump_traceback_later(limit + SECONDS_TO_MAKE, exit=True, file=2)
            since = stopwatch.since
            if since is not None and since != reported and time.monotonic() - since > limit:
                stack = usercode.own_frames(traceback.extract_stack(sys._current_frames()[watched]))
                alarm(
                    f"the env has not answered within {limit:g} s. Mend it, or raise "
                    f"env.step_timeout_seconds. It is here:\n{''.join(stack.format()).rstrip()}"
                )
                reported = since
                if expendable:
                    break
        if expendable:
            faulthandler.cancel_dump_traceback_later()

    if timeout is not None:
        threading.Thread(target=watch, args=(timeout,), daemon=True).start()
    try:
        yield stopwatch
    finally:
        done.set()


@contextmanager
def interrupting(timeout: float | None) -> Iterator[Stopwatch]:
    """As `watching`, but the call that hangs raises `RunError`. That needs the main thread."""
    if timeout is None or threading.current_thread() is not threading.main_thread():
        yield Stopwatch()
        return
    messages: list[str] = []
    main = threading.get_ident()

    def alarm(message: str) -> None:
        messages.append(message)
        signal.pthread_kill(main, signal.SIGUSR2)

    def fail(*_: object) -> NoReturn:
        raise RunError(*messages[-1:])

    before = signal.signal(signal.SIGUSR2, fail)
    try:
        with watching(timeout, alarm, expendable=False) as stopwatch:
            yield stopwatch
    finally:
        signal.signal(signal.SIGUSR2, before)
