"""Turning Ctrl-C and SIGTERM into a request to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def stop_requests(request: Callable[[str], None]) -> Iterator[None]:
    """Calls `request` with the first signal's name. A later Ctrl-C raises KeyboardInterrupt."""
    seen = False

    def handle(number: int, _: FrameType | None) -> None:
        nonlocal seen
        if not seen:
            seen = True
            request(signal.Signals(number).name)
        elif number == signal.SIGINT:
            raise KeyboardInterrupt

    with handlers_restored():
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                signal.signal(number, handle)
        yield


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
    """Holds both signals back. Processes started in the block go on holding them back."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
