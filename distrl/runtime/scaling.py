"""`distrl scale`: a request that is left in the run directory, and the driver's answer."""

import contextlib
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path

from distrl.config.entries import is_url
from distrl.errors import InputError, RunError
from distrl.storage import directory, files
from distrl.storage.directory import Summary

SECONDS_TO_ANSWER = 90.0
"""A driver that is still starting Ray answers only afterwards."""


def request(path: str | os.PathLike[str], actors: int) -> Summary:
    """Returns once the driver has taken the request, with the summary from before it."""
    if is_url(path):
        raise InputError(
            "a run is scaled on its driver's machine. Give the local folder that it has printed."
        )
    folder = Path(path).expanduser()
    summary = _live_summary(folder)
    asking = folder / f".scale-{time.time_ns()}-{secrets.token_hex(4)}.request"
    answer, deadline = asking.with_suffix(".answer"), time.monotonic() + SECONDS_TO_ANSWER
    try:
        files.write_text(asking, str(actors))
        while not answer.exists():
            _live_summary(folder)
            if time.monotonic() > deadline:
                raise RunError(f"the driver of {folder} does not answer. Is it suspended?")
            time.sleep(0.1)
        if refusal := answer.read_text(encoding="utf-8"):
            raise InputError(refusal)
    finally:
        asking.unlink(missing_ok=True)
        answer.unlink(missing_ok=True)
    return summary


def serve(folder: Path, scale: Callable[[int], object]) -> None:
    """Passes each request to `scale`, which refuses one by raising `InputError`."""
    try:
        requests = sorted(folder.glob(".scale-*.request"))
    except OSError:
        return  # They wait for the next time.
    for asking in requests:
        with contextlib.suppress(OSError, RunError):
            actors, refusal = asking.read_text(), ""
            asking.unlink()
            try:
                scale(int(actors))
            except ValueError as error:
                refusal = str(error)
            files.write_text(asking.with_suffix(".answer"), refusal)


def _live_summary(folder: Path) -> Summary:
    summary = directory.read_summary(folder)
    if summary["status"] not in directory.LIVE:
        raise InputError(f"{folder} is not running. Resume it with actors.count=COUNT.")
    return summary
