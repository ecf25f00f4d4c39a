"""Putting back the signal handlers that other code has replaced."""

import functools
import importlib
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
"""Those that stop a run."""

_handler_of = importlib.import_module("_signal").getsignal
"""`signal.getsignal` without its conversion to an enum, which is too slow for every step."""


class Handlers:
    """The present ones."""

    def __init__(self, numbers: Sequence[int] = SIGNALS) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        self._ours = {number: signal.getsignal(number) for number in numbers if is_main}

    def restore(self) -> None:
        for number, handler in self._ours.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def reclaim(self) -> None:
        """Quicker than `restore`, but blind to a handler that C code has set."""
        for number, handler in self._ours.items():
            if handler is not None and _handler_of(number) != handler:
                signal.signal(number, handler)


def pass_on(numbers: Sequence[int]) -> None:
    """Makes this process ignore them, but not the children that an env starts."""
    for number in numbers:
        signal.signal(number, lambda *_: None)
        os.register_at_fork(after_in_child=functools.partial(signal.signal, number, signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)


@contextmanager
def handlers_restored(numbers: Sequence[int] = SIGNALS) -> Iterator[None]:
    handlers = Handlers(numbers)
    try:
        yield
    finally:
        handlers.restore()
