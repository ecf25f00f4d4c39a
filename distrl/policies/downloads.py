"""Fetching a file by its URL, into a cache. A URL may end in `#sha256=HEX`."""

import contextlib
import hashlib
import http.client
import os
import re
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from rich import progress
from rich.console import Console

from distrl.errors import InputError, warn
from distrl.storage import files

SECONDS_OF_SILENCE = 30.0
PIECE_BYTES = 2**18
_NETWORK_ERRORS = (OSError, http.client.HTTPException)


class Remote(NamedTuple):
    stream: IO[bytes]
    size: int | None
    stamp: str | None
    """Changes whenever the contents do. None if the server gives no such thing."""


class Unreachable(InputError):
    """The server may yet have the file."""


def shown(url: str) -> str:
    """Without a password or a signature, which must not reach a log."""
    return re.sub(r"://[^/]*@", "://", re.split(r"[?#]", url)[0])


def fetch(url: str, check: Callable[[Path], object]) -> Path:
    """The cached file. One that `check` refuses, by raising `InputError`, is never kept."""
    address, _, fragment = url.partition("#")
    checksum = fragment.lower().removeprefix("sha256=")
    if fragment and not re.fullmatch("sha256=[0-9a-f]{64}", fragment.lower()):
        raise InputError("after a URL's #, give sha256= and the file's 64 hexadecimal digits.")
    file = _cache() / (checksum or f"url-{files.checksum(address.encode())}")
    note = file.with_suffix(".note")
    known = note.read_text(encoding="utf-8") if note.is_file() else ""
    held, _, stamp = (checksum or known).partition(" ")
    is_cached = file.is_file() and files.checksum(file) == held
    if is_cached and checksum:
        return file
    try:
        with _opened(address) as remote:
            if is_cached and remote.stamp == stamp:
                return file
            with files.replacing(file) as partial:
                found = _copy(remote, partial, shown(url))
                if checksum and found != checksum:
                    raise InputError(
                        f"{shown(url)} has the SHA-256 {found}, not {checksum}. It has changed, or "
                        "is damaged. Check the URL and the checksum with its author."
                    )
                check(partial)
    except Unreachable as error:
        if not is_cached:
            raise
        warn(f"{error} The copy from an earlier download is used.")
        return file
    if not checksum:
        files.write_text(note, f"{found} {remote.stamp or ''}")
    return file


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "distrl"


@contextlib.contextmanager
def _opened(address: str) -> Iterator[Remote]:
    is_web = address.lower().startswith(("http://", "https://"))
    remote = _open_web(address) if is_web else _open_other(address)
    with contextlib.closing(remote.stream):
        yield remote


def _open_web(address: str) -> Remote:
    """Not through fsspec, which would need aiohttp, and reports every failure as "not found"."""
    try:
        request = urllib.request.Request(address, headers={"User-Agent": "distrl"})
        answer = urllib.request.urlopen(request, timeout=SECONDS_OF_SILENCE)
    except urllib.error.HTTPError as error:
        error.close()
        kind = Unreachable if error.code >= 500 else InputError
        status = f"{error.code} {http.client.responses.get(error.code, '')}".strip()
        raise kind(f"{shown(address)} answered {status}. Check the URL.") from None
    except (ValueError, http.client.InvalidURL):
        raise InputError(
            f"{shown(address)} is not a URL that can be opened. Percent-encode spaces and accents."
        ) from None
    except _NETWORK_ERRORS as error:
        cause = getattr(error, "reason", error)
        raise Unreachable(f"cannot reach {shown(address)} ({cause}). Check the URL.") from None
    stamp = answer.headers["ETag"] or answer.headers["Last-Modified"]
    return Remote(answer, answer.length, stamp and f"{stamp} {answer.length}")


def _open_other(address: str) -> Remote:
    import fsspec

    try:
        system, path = fsspec.core.url_to_fs(address)
        return Remote(system.open(path, "rb"), system.size(path), system.ukey(path))
    except (FileNotFoundError, IsADirectoryError):
        raise InputError(f"there is no file at {shown(address)}. Check the URL.") from None
    except (ImportError, ValueError) as error:
        raise InputError(f"cannot open {shown(address)}: {error}") from None
    except Exception as error:  # Each of fsspec's back ends has errors of its own.
        raise Unreachable(f"cannot reach {shown(address)} ({error}). Check the URL.") from None


def _copy(remote: Remote, file: Path, name: str) -> str:
    """Returns the SHA-256 of what came."""
    digest, console = hashlib.sha256(), Console(stderr=True)
    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn())
    bar = progress.Progress(
        "Downloading", *columns, console=console, disable=not console.is_terminal
    )
    with file.open("wb") as copy, bar:
        task = bar.add_task("", total=remote.size)
        while piece := _read(remote.stream, name):
            copy.write(piece)
            digest.update(piece)
            bar.advance(task, len(piece))
        if remote.size is not None and copy.tell() != remote.size:
            raise Unreachable(
                f"the download of {name} was cut at {copy.tell():,} of {remote.size:,} bytes. "
                "Try again."
            )
    return digest.hexdigest()


def _read(stream: IO[bytes], name: str) -> bytes:
    try:
        return stream.read(PIECE_BYTES)
    except Exception as error:
        raise Unreachable(f"the download of {name} was cut ({error!r:.80}). Try again.") from None
