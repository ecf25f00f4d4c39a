"""The run directory: claiming one, and reading what is in it."""

import itertools
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distrl.config import usercode
from distrl.config.filenames import SECRETS
from distrl.errors import InputError
from distrl.storage import files, lock
from distrl.storage.filenames import CONFIG, ELSEWHERE, LOG, OVERWRITTEN, SUMMARY
from distrl.storage.remote import views

FORMAT_VERSION = 1
"""Of the summary."""
LIVE = ("starting", "running")

Summary = dict[str, Any]
Curve = list[tuple[int, float]]
"""(env steps, score)."""


@contextmanager
def claim(run_dir: str | None, name: str, home: Path) -> Iterator[Path]:
    """A directory for a new run, locked for as long as the block or the process lasts.

    `home` is the absolute folder from which a relative `run_dir` starts.
    """
    if usercode.JOB_FOLDER.search(f"{home / Path(run_dir or '').expanduser()}/"):
        raise InputError(
            "this run would be in the job's temporary folder, which Ray deletes. Set run_dir to an "
            "absolute path or a URL."
        )
    try:
        path = home / Path(run_dir).expanduser() if run_dir else _new_folder(home / "runs", name)
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot write to {run_dir or 'runs'}: {error.strerror}. Set another run_dir."
        ) from None
    with lock.holding(path, "Set another run_dir."):
        if holds_run(path):
            raise InputError(
                f"{path} already holds a run. Set another run_dir, or add --resume to continue it."
            )
        for taken in (*OVERWRITTEN, SECRETS):
            if (path / taken).exists():
                raise InputError(
                    f"{path} already holds {taken}, which a run would overwrite. "
                    "Set another run_dir."
                )
        yield path


@contextmanager
def reclaim(path: Path) -> Iterator[Path]:
    """The directory of a run that is to be resumed, locked likewise."""
    if not holds_run(path):
        raise InputError(f"{path} is not a run. Give a folder such as runs/NAME.")
    if not files.read(path / CONFIG, Path.is_file):
        raise InputError(f"{path} has lost its {CONFIG}. Restore it.")
    with lock.holding(path := path.absolute(), "Stop it first."):
        yield path


def holds_run(path: Path) -> bool:
    def holds(name: str) -> bool:
        return files.read(path / name, Path.exists)

    return holds(SUMMARY) or (holds(CONFIG) and holds(LOG))


def known(path: Path) -> Summary:
    """A run can be resumed without its summary."""
    try:
        return _read_summary(path)
    except InputError:
        return {}


def read_summary(path: str | os.PathLike[str]) -> Summary:
    """`summary.json`. A run that says it is live, though no driver holds it, has failed."""
    summary = _read_summary(folder := views.local(path))
    if summary["status"] in LIVE and not ((folder / ELSEWHERE).exists() or lock.is_held(folder)):
        summary = _read_summary(folder)  # It may have ended in between.
        if summary["status"] in LIVE:
            summary |= {"status": "failed", "error": "its driver died.", "processes": []}
    return summary


def _read_summary(folder: Path) -> Summary:
    try:
        summary: Summary = json.loads(files.read(folder / SUMMARY, Path.read_bytes))
    except files.FileError as error:
        raise InputError(str(error)) from None
    except files.MISSING:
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


def _new_folder(runs: Path, name: str) -> Path:
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        path = runs / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            if not path.exists():
                raise
        else:
            break
    return path
