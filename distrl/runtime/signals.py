"""Turning Ctrl-C, SIGTERM and SIGHUP into a request to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from distrl.errors import RunError
from distrl.handlers import SIGNALS, handlers_restored
from distrl.threads import repeating
from distrl.watchdog import Watchdog

_unanswered: list[int] = []
"""Signals that asked the whole process to end, and so far have ended only a run."""


def heeded() -> list[signal.Signals]:
    """Under `nohup`, SIGHUP stays ignored."""
    is_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in SIGNALS if not (number == signal.SIGHUP and is_ignored)]


def exit_if_told() -> None:
    """A script that trains in a loop must not answer SIGTERM by starting its next run."""
    if _unanswered:
        status, _unanswered[:] = 128 + _unanswered[0], []
        raise SystemExit(status)


@contextmanager
def stop_requests(request: Callable[[str], None]) -> Iterator[None]:
    """Calls `request` with the first signal's name. A later Ctrl-C raises KeyboardInterrupt."""
    seen = False

    def handle(number: int, _: FrameType | None) -> None:
        nonlocal seen
        if number != signal.SIGINT:
            _unanswered.append(number)
        if not seen:
            seen = True
            request(signal.Signals(number).name)
        elif number == signal.SIGINT:
            raise KeyboardInterrupt

    with handlers_restored():
        if threading.current_thread() is threading.main_thread():
            for number in heeded():
                signal.signal(number, handle)
        yield


@contextmanager
def interrupted_by(seconds: float, why: Callable[[], BaseException | None]) -> Iterator[None]:
    """Asks every so many seconds, on another thread, for an exception to raise within the block.

    Only the main thread can be interrupted.
    """
    is_main, pending = threading.current_thread() is threading.main_thread(), list[BaseException]()
    thread, is_inside = threading.get_ident(), True

    def ask() -> None:
        if (error := why()) and is_main:
            pending.append(error)
            signal.pthread_kill(thread, signal.SIGUSR2)

    def interrupt(*_: object) -> None:
        if is_inside and pending:
            raise pending.pop()

    with handlers_restored([signal.SIGUSR2]):
        if is_main:
            signal.signal(signal.SIGUSR2, interrupt)
        with repeating(seconds, ask):
            try:
                yield
            finally:
                is_inside = False


@contextmanager
def watching_envs(seconds: float | None) -> Iterator[Watchdog]:
    """In the driver: a call into an env that hangs for so long raises `RunError`."""
    watchdog = Watchdog(seconds)
    with interrupted_by(
        watchdog.period, lambda: RunError(t) if (t := watchdog.trouble()) else None
    ):
        yield watchdog


@contextmanager
def blocked() -> Iterator[None]:
    """Holds the signals back. Processes started in the block go on holding them back."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
