"""Keeping what an env does to its process (its folder, signal handlers and output) to the env."""

import contextlib
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium as gym

from distrl.handlers import handlers_restored


@contextmanager
def confined() -> Iterator[None]:
    """Puts the current folder and the signal handlers back after the block."""
    with handlers_restored(), Folder().entered():
        yield


class Folder:
    """The folder that an env has changed to. It is the current one only while the env runs."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        """None while it is the process's own."""

    @contextmanager
    def entered(self) -> Iterator[None]:
        outside = _current_folder()
        _go_to(self.path)
        try:
            yield
        finally:
            inside = _current_folder()
            self.path = None if inside == outside else inside
            _go_to(outside)


class Within(gym.Wrapper[Any, Any, Any, Any]):
    """Makes each call to the env inside a context."""

    def __init__(
        self, env: gym.Env[Any, Any], context: Callable[[], AbstractContextManager[None]]
    ) -> None:
        super().__init__(env)
        self._context = context

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        with self._context():
            return self.env.reset(**options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        with self._context():
            return self.env.step(action)

    def render(self) -> Any:
        with self._context():
            return self.env.render()

    def close(self) -> None:
        with self._context():
            self.env.close()


@contextmanager
def muted() -> Iterator[None]:
    """Drops what the block prints, from Python or from C."""
    with contextlib.ExitStack() as undo:
        nowhere = undo.enter_context(Path(os.devnull).open("w", errors="replace"))
        _flush()
        for descriptor in (1, 2):
            with contextlib.suppress(OSError):
                undo.callback(os.close, saved := os.dup(descriptor))
                undo.callback(os.dup2, saved, descriptor)
                os.dup2(nowhere.fileno(), descriptor)
        undo.callback(_flush)
        with contextlib.redirect_stdout(nowhere), contextlib.redirect_stderr(nowhere):
            yield


@contextmanager
def counting_output(counts: list[int]) -> Iterator[None]:
    """Appends about how many bytes the block prints. It hides none, as a debugger may be open.

    What goes past `sys.stdout` and `sys.stderr` shows only where the output is a file.
    """
    out: Any = _Counting(sys.stdout)
    err: Any = _Counting(sys.stderr)
    before = _output_file_bytes()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        yield
    counts.append(max(out.count + err.count, _output_file_bytes() - before))


class _Counting:
    def __init__(self, stream: Any) -> None:
        self._stream, self.count = stream, 0

    def write(self, text: str) -> int:
        self.count += len(text)
        if self._stream:
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        if self._stream:
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _output_file_bytes() -> int:
    sizes = {}
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if stat.S_ISREG((file := os.fstat(descriptor)).st_mode):
                sizes[file.st_ino] = file.st_size
    return sum(sizes.values())


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _current_folder() -> Path | None:
    try:
        return Path.cwd()
    except OSError:
        return None


def _go_to(folder: Path | None) -> None:
    if folder is not None:
        with contextlib.suppress(OSError):
            os.chdir(folder)
