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
from distrl.storage.filenames import CONFIG, LOG, OVERWRITTEN, SUMMARY

FORMAT_VERSION = 1
"""Of the summary."""
_LOCK = ".lock"
LIVE = ("starting", "running")

Summary = dict[str, Any]
Curve = list[tuple[int, float]]
"""(env steps, score)."""


@contextmanager
def claim(run_dir: str | None, name: str) -> Iterator[Path]:
    """A directory for a new run, locked for as long as the block or the process lasts."""
    try:
        path = Path(run_dir).expanduser() if run_dir else _new_folder(name)
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot write to {run_dir or 'runs'}: {error.strerror}. Set another run_dir."
        ) from None
    with _locked(path, "Set another run_dir."):
        if holds_run(path):
            raise InputError(
                f"{path} already holds a run. Set another run_dir, or add --resume to continue it."
            )
        for taken in OVERWRITTEN:
            if (path / taken).exists():
                raise InputError(
                    f"{path} already holds {taken}, which a run would overwrite. "
                    "Set another run_dir."
                )
        yield path.absolute()


@contextmanager
def reclaim(path: Path) -> Iterator[Path]:
    """The directory of a run that is to be resumed, locked likewise."""
    if not holds_run(path):
        raise InputError(f"{path} is not a run. Give a folder such as runs/NAME.")
    if not (path / CONFIG).is_file():
        raise InputError(f"{path} has lost its {CONFIG}. Restore it.")
    with _locked(path, "Stop it first."):
        yield path.absolute()


def holds_run(path: Path) -> bool:
    return (path / SUMMARY).exists() or ((path / CONFIG).exists() and (path / LOG).exists())


def known(path: Path) -> Summary:
    """A run can be resumed without its summary."""
    try:
        return _read_summary(path)
    except InputError:
        return {}


@contextmanager
def _locked(path: Path, remedy: str) -> Iterator[None]:
    try:
        lock = (path / _LOCK).open("a")
    except OSError as error:
        raise InputError(f"cannot write to {path}: {error.strerror}. Use another folder.") from None
    with lock:
        for _ in range(10):  # `status` holds the lock for an instant.
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.02)
        else:
            raise InputError(f"another command is training in {path}. {remedy}")
        yield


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
    if isinstance(version := summary.get("format_version"), int) and version > FORMAT_VERSION:
        raise InputError(f"{folder} has format {version}, from a newer distrl. Upgrade distrl.")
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
