"""Noting the files that the user's code opens or runs."""

import contextlib
import functools
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

OPENED: set[Path] = set()
"""Since this process began, because a module is imported only once. Some may not be files."""
_READS, _RUNS = ("open", "ctypes.dlopen", "sqlite3.connect"), ("subprocess.Popen", "os.system")
_blocks: list[None] = []


@contextlib.contextmanager
def noting_files() -> Iterator[None]:
    """Python reports what it opens itself, and not what a library in another language does."""
    _listen()
    _blocks.append(None)
    try:
        yield
    finally:
        _blocks.pop()


@functools.cache
def _listen() -> None:
    sys.addaudithook(_note)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if not _blocks or not (event in _READS or event in _RUNS or event == "os.posix_spawn"):
        return
    with contextlib.suppress(TypeError, ValueError, OSError):
        names, folder = [arguments[0]], None
        if event == "open" and arguments[2] & os.O_WRONLY:
            return
        if event not in _READS:
            words = map(os.fsdecode, arguments[:1] if event == "os.system" else arguments[1])
            names = [name for word in words for name in (word, *shlex.split(word))]
            folder = arguments[2] if event == "subprocess.Popen" else None
        OPENED.update(Path(os.path.abspath(Path(folder or "", os.fsdecode(x)))) for x in names)  # noqa: PTH100
