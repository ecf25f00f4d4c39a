"""Local copies of runs at a URL, for commands that only read."""

import contextlib
import json
import os
from pathlib import Path

from distrl.config.entries import is_url
from distrl.errors import InputError
from distrl.storage import files, lease
from distrl.storage.filenames import CONFIG, ELSEWHERE, METRICS, SUMMARY, TRACE, is_of_run

Place = str | os.PathLike[str]
STAMPS = ".stamps"


class NoRun(InputError):
    pass


def local(place: Place, *parts: str) -> Path:
    """A run's folder. Of a run at a URL, a fresh copy of its summary, settings and these parts."""
    if not is_url(place):
        return Path(place).expanduser()
    from distrl.storage.remote.bucket import Bucket

    folder, listing = (bucket := Bucket(str(place))).local_folder("views"), bucket.listing()
    if SUMMARY not in listing:
        raise NoRun(f"{bucket.url} is not a run: it has no {SUMMARY}. Check the URL.")
    known: dict[str, str] = {}
    with contextlib.suppress(OSError, ValueError):
        known = json.loads((folder / STAMPS).read_bytes())
    for name in known.keys() - listing.keys():
        (folder / name).unlink(missing_ok=True)
        del known[name]
    for name, stamp in listing.items():
        is_wanted = is_of_run(name) and name.partition("/")[0] in (SUMMARY, CONFIG, *parts)
        is_fresh = known.get(name) == stamp and (folder / name).exists()
        if is_wanted and not is_fresh and bucket.download(name, folder / name):
            known[name] = stamp
    files.write_text(folder / STAMPS, json.dumps(known))
    if lease.seems_held(bucket):
        (folder / ELSEWHERE).touch()
    else:
        (folder / ELSEWHERE).unlink(missing_ok=True)
    return folder


def runs_under(url: str) -> dict[str, Path]:
    """A copy of each, with its metrics, by its URL."""
    from distrl.storage.remote.bucket import Bucket

    names = [f"/{name}" for name in Bucket(url).listing()]
    inner = [name.removesuffix(f"/{SUMMARY}") for name in names if name.endswith(f"/{SUMMARY}")]
    return {
        run: local(run, METRICS, TRACE) for run in (url.rstrip("/") + one for one in sorted(inner))
    }
