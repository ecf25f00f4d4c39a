"""Turning Ctrl-C, SIGTERM and SIGHUP into a request to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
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


class Abandoned(BaseException):
    """Raised inside a call that is no longer waited for."""


@contextmanager
def abandoning(seconds: float, is_given_up: Callable[[], bool]) -> Iterator[None]:
    """Asks every so many seconds, on another thread. Only the main thread can be interrupted."""
    done, thread = threading.Event(), threading.current_thread()
    is_main, is_inside = thread is threading.main_thread(), True

    def watch() -> None:
        while not done.wait(seconds):
            if is_given_up() and is_main:
                signal.pthread_kill(thread.ident or 0, signal.SIGUSR2)

    def abandon(*_: object) -> None:
        if is_inside:
            raise Abandoned

    before = signal.signal(signal.SIGUSR2, abandon) if is_main else None
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        is_inside = False
        done.set()
        watcher.join()
        if is_main:
            signal.signal(signal.SIGUSR2, signal.SIG_DFL if before is None else before)


@contextmanager
def handlers_restored() -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in SIGNALS}
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def blocked() -> Iterator[None]:
    """Holds the signals back. Processes started in the block go on holding them back."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
