"""Work that is done again and again, beside a block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def repeating(seconds: float, action: Callable[[], object], waits: bool = True) -> Iterator[None]:
    """Calls `action` on a thread after every so many seconds. It `waits` for the last to end."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(seconds):
            action()

    (thread := threading.Thread(target=repeat, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        if waits:
            thread.join()
