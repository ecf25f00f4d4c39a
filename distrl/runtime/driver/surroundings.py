"""The process that calls `train`: its standard streams, its folder and its environment."""

import contextlib
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

SET_BY_LIBRARIES = ("LD_LIBRARY_PATH", "TORCH", "KMP_", "RAY_")
"""On import. What the user's own module sets then must stay, since it is imported only once."""


@contextmanager
def open_streams() -> Iterator[None]:
    """What is written to a closed standard stream goes nowhere, and not into the next open file."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    with ExitStack() as cleanup:
        nowhere = cleanup.enter_context(os.fdopen(descriptor, "w", encoding="utf-8"))
        if sys.stdout is None or getattr(sys.stdout, "closed", False):
            cleanup.enter_context(contextlib.redirect_stdout(nowhere))
        if sys.stderr is None or getattr(sys.stderr, "closed", False):
            cleanup.enter_context(contextlib.redirect_stderr(nowhere))
        try:
            yield
        finally:
            for stream in (sys.stdout, sys.stderr):
                try:
                    stream.flush()
                except OSError:
                    # Its terminal or reader has gone. Python would try again, and exit with 120.
                    with contextlib.suppress(OSError):
                        os.dup2(descriptor, stream.fileno())


@contextmanager
def folder_restored() -> Iterator[Path]:
    """Gives the current folder, from which the user's paths start. An env may leave it."""
    home = Path.cwd()
    try:
        yield home
    finally:
        with contextlib.suppress(OSError):
            os.chdir(home)


@contextmanager
def environment_restored(prefixes: tuple[str, ...] = ("",)) -> Iterator[None]:
    """Of the variables whose names start with one of these."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in {name for name, _ in os.environ.items() ^ before.items()}:
            if name.startswith(prefixes):
                if name in before:
                    os.environ[name] = before[name]
                else:
                    os.environ.pop(name, None)
