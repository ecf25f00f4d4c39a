"""The run directory: claiming one, and reading what is in it."""

import fcntl
import itertools
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distrl.errors import InputError

CONFIG, SUMMARY, METRICS, LOG = "config.yaml", "summary.json", "metrics", "train.log"
_LOCK = ".lock"
LIVE = ("starting", "running")

Summary = dict[str, Any]


@contextmanager
def claim(run_dir: str | None, name: str) -> Iterator[Path]:
    """A directory for a new run, locked for as long as the block or the process lasts."""
    try:
        path = Path(run_dir).expanduser() if run_dir else _new_folder(name)
        path.mkdir(parents=True, exist_ok=True)
        lock = (path / _LOCK).open("a")
    except OSError as error:
        raise InputError(
            f"cannot write to {run_dir or 'runs'}: {error.strerror}. Set another run_dir."
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"another command is training in {path}. Set another run_dir."
            ) from None
        for taken in (SUMMARY, CONFIG, METRICS, LOG):
            if (path / taken).exists():
                held = "a run" if taken == SUMMARY else f"{taken}, which a run would overwrite"
                raise InputError(f"{path} already holds {held}. Set another run_dir.")
        yield path.absolute()


def read_summary(path: str | os.PathLike[str]) -> Summary:
    """`summary.json`. A run that says it is live, though nothing holds its lock, has failed."""
    folder = Path(path).expanduser()
    summary = _read_summary(folder)
    if summary["status"] in LIVE and not _is_locked(folder):
        summary = _read_summary(folder)  # It may have ended in between.
        if summary["status"] in LIVE:
            summary |= {"status": "failed", "error": "its driver died.", "processes": []}
    return summary


def _read_summary(folder: Path) -> Summary:
    try:
        summary: Summary = json.loads((folder / SUMMARY).read_text(encoding="utf-8"))
    except OSError:
        raise InputError(
            f"{folder} is not a run: it has no {SUMMARY}. Give a folder such as runs/NAME."
        ) from None
    except ValueError:
        summary = {}
    if not isinstance(summary, dict) or "status" not in summary:
        raise InputError(f"{folder / SUMMARY} is damaged, or is not distrl's. Restore it.")
    return summary


def _is_locked(folder: Path) -> bool:
    try:
        with (folder / _LOCK).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False


def _new_folder(name: str) -> Path:
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        path = Path("runs") / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            if not path.exists():
                raise
        else:
            break
    return path
