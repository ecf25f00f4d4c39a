"""Noticing an env that hangs."""

import faulthandler
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from distrl import usercode
from distrl.envs.steppers import Stopwatch


@contextmanager
def watching(timeout: float | None, alarm: Callable[[str], object]) -> Iterator[Stopwatch]:
    """Calls `alarm`, on another thread, when a call into an env has lasted `timeout` seconds.

    Code that hangs while it holds the GIL stops that thread too. Then faulthandler, which needs
    no GIL, prints the stack and ends the process.
    """
    stopwatch, done, watched = Stopwatch(), threading.Event(), threading.get_ident()

    def watch(limit: float) -> None:
        while not done.wait(min(1.0, limit / 4)):
            faulthandler.dump_traceback_later(limit + 10, exit=True, file=2)
            since = stopwatch.since
            if since is not None and time.monotonic() - since > limit:
                stack = usercode.own_frames(traceback.extract_stack(sys._current_frames()[watched]))
                alarm(
                    f"the env has not answered for {limit:g} s. Mend it, or raise "
                    f"env.step_timeout_seconds. It is here:\n{''.join(stack.format()).rstrip()}"
                )
                break
        faulthandler.cancel_dump_traceback_later()

    if timeout is not None:
        threading.Thread(target=watch, args=(timeout,), daemon=True).start()
    try:
        yield stopwatch
    finally:
        done.set()
