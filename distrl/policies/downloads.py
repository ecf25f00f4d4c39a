"""Fetching a file by its URL, into a cache. A URL may end in `#sha256=HEX`."""

import contextlib
import hashlib
import logging
import os
import re
from collections.abc import Callable
from http.client import responses
from pathlib import Path
from typing import IO, NamedTuple
from urllib.parse import unquote, urljoin
from urllib.request import getproxies, proxy_bypass

import urllib3
from rich import progress
from rich.console import Console

from distrl.errors import InputError, warn
from distrl.storage import files

SECONDS_OF_SILENCE = 30.0
PIECE_BYTES = 2**18
# A server that has been silent is not asked again, and none may name a longer wait.
_RETRY = urllib3.Retry(
    total=2,
    read=0,
    status_forcelist=(429, 500, 502, 503, 504),
    backoff_factor=0.25,
    raise_on_status=False,
    respect_retry_after_header=False,
)


class Remote(NamedTuple):
    stream: IO[bytes] | urllib3.BaseHTTPResponse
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
    is_web = address.lower().startswith(("http://", "https://"))
    try:
        remote = _open_web(address) if is_web else _open_other(address)
        with contextlib.closing(remote.stream):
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


def _open_web(address: str) -> Remote:
    """Not through fsspec, which would need aiohttp, and reports every failure as "not found"."""
    name, log = shown(address), logging.getLogger("urllib3")
    level = log.level
    log.setLevel(logging.ERROR)  # Below that, it logs URLs with their signatures.
    try:
        answer = _get(address, redirects=10)
    except ValueError:
        raise InputError(
            f"{name} is not a URL that can be opened. Check it, and any proxy."
        ) from None
    except urllib3.exceptions.HTTPError as error:
        reason = getattr(error, "reason", error)
        cause = reason.__cause__ or reason
        raise Unreachable(f"cannot reach {name} ({cause}). Check the URL.") from None
    finally:
        log.setLevel(level)
    if answer.status >= 300:
        answer.close()
        kind = Unreachable if answer.status >= 500 else InputError
        status = f"{answer.status} {responses.get(answer.status, '')}".strip()
        raise kind(f"{name} answered {status}. Check the URL.")
    size = answer.length_remaining
    stamp = answer.headers.get("ETag") or answer.headers.get("Last-Modified")
    return Remote(answer, size, stamp and f"{stamp} {size}")


def _get(address: str, redirects: int) -> urllib3.BaseHTTPResponse:
    """urllib3 reads no proxy from the environment, and each redirect may need another."""
    url, pool = urllib3.util.parse_url(address), urllib3.PoolManager()
    if (proxy := getproxies().get(url.scheme or "")) and not proxy_bypass(url.netloc or ""):
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        login = unquote(urllib3.util.parse_url(proxy).auth or "") or None
        headers = urllib3.make_headers(proxy_basic_auth=login)
        pool = urllib3.ProxyManager(proxy, proxy_headers=headers)
    answer = pool.request(
        "GET",
        address,
        headers={"User-Agent": "distrl"},
        timeout=urllib3.Timeout(connect=SECONDS_OF_SILENCE / 3, read=SECONDS_OF_SILENCE),
        retries=_RETRY,
        redirect=False,
        preload_content=False,
        decode_content=False,
        enforce_content_length=False,  # `_copy` does, for every protocol.
    )
    if redirects and (location := answer.get_redirect_location()):
        answer.close()
        return _get(urljoin(address, location), redirects - 1)
    return answer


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
        while piece := _read(remote, name):
            copy.write(piece)
            digest.update(piece)
            bar.advance(task, len(piece))
        if remote.size is not None and copy.tell() != remote.size:
            raise Unreachable(
                f"the download of {name} was cut at {copy.tell():,} of {remote.size:,} bytes. "
                "Try again."
            )
    return digest.hexdigest()


def _read(remote: Remote, name: str) -> bytes:
    try:
        return remote.stream.read(PIECE_BYTES)
    except Exception as error:
        raise Unreachable(f"the download of {name} was cut ({error!r:.80}). Try again.") from None
