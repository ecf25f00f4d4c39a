"""Fetching a file by its URL, into a cache. A URL may end in `#sha256=HEX`."""

import base64
import contextlib
import hashlib
import logging
import re
from collections.abc import Callable
from http.client import responses
from pathlib import Path
from typing import IO, NamedTuple
from urllib.parse import unquote, unquote_to_bytes, urljoin
from urllib.request import getproxies, proxy_bypass

import urllib3
from rich import progress
from rich.console import Console

from distrl.errors import InputError, warn
from distrl.storage import files

SECONDS_OF_SILENCE = 30.0
PIECE_BYTES = 2**18
LONGEST_WAIT = 10.0
"""Seconds. A server that asks for a longer one is tried again as if it had named none."""
_BUSY = (408, 429, 500, 502, 503, 504)
_BROKEN_LOGIN = r"(?<=://)[^/?#:@\[]*:(?!\d+[/?#]|:)[^@]*[/?#].*@"
"""A password with a bare /, ? or #, which by the standard would end the host's name."""


class _Retry(urllib3.Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        try:
            seconds = super().parse_retry_after(retry_after)
        except urllib3.exceptions.InvalidHeader:
            return 0
        return seconds if seconds <= LONGEST_WAIT else 0


# A server that has been silent is not asked again.
_RETRY = _Retry(total=2, read=0, status_forcelist=_BUSY, backoff_factor=0.25, raise_on_status=False)


class Remote(NamedTuple):
    stream: IO[bytes] | urllib3.BaseHTTPResponse
    size: int | None
    stamp: str | None
    """Changes whenever the contents do. None if the server gives no such thing."""


class Unreachable(InputError):
    """The server may yet have the file."""


def shown(url: str) -> str:
    """Without a password or a signature, which must not reach a log."""
    return re.split(r"[?#]", _without_login(url))[0]


def _without_login(text: str) -> str:
    return re.sub(rf"{_BROKEN_LOGIN}|(?<=://)[^/?#]*@", "", text)


def fetch(url: str, check: Callable[[Path], object]) -> Path:
    """The cached file. One that `check` refuses, by raising `InputError`, is never kept."""
    is_web = url.lower().startswith(("http://", "https://"))
    if is_web and re.match(rf"\w+://{_BROKEN_LOGIN}", url):
        raise InputError(
            f"the password for {shown(url)} holds /, ? or #. Write them as %2F, %3F and %23."
        )
    address, _, fragment = url.partition("#")
    checksum = fragment.lower().removeprefix("sha256=")
    if fragment and not re.fullmatch("sha256=[0-9a-f]{64}", fragment.lower()):
        raise InputError("after a URL's #, give sha256= and the file's 64 hexadecimal digits.")
    # Even the hash of a password would let it be guessed.
    public = re.sub(r"(://[^/?#:]*):[^/?#]*@", r"\1@", address)
    file = files.cache_folder() / (checksum or f"url-{files.checksum(public.encode())}")
    note = file.with_suffix(".note")
    known = note.read_text(encoding="utf-8") if note.is_file() else ""
    held, _, stamp = (checksum or known).partition(" ")
    is_cached = file.is_file() and files.checksum(file) == held
    if is_cached and checksum:
        return file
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
        kind = Unreachable if answer.status >= 500 or answer.status in _BUSY else InputError
        status = f"{answer.status} {responses.get(answer.status, '')}".strip()
        remedy = "Try again later" if answer.status in _BUSY else "Check the URL"
        if answer.status == 401:
            remedy = "Give a valid login in the URL, as user:password@ before the host"
        raise kind(f"{name} answered {status}. {remedy}.")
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
    own = {"User-Agent": "distrl"}
    if url.auth:
        secret = unquote_to_bytes(url.auth if ":" in url.auth else f"{url.auth}:")
        own["Authorization"] = f"Basic {base64.b64encode(secret).decode()}"
    answer = pool.request(
        "GET",
        url._replace(auth=None).url,
        headers=own,
        timeout=urllib3.Timeout(connect=SECONDS_OF_SILENCE / 3, read=SECONDS_OF_SILENCE),
        retries=_RETRY,
        redirect=False,
        preload_content=False,
        decode_content=False,
        enforce_content_length=False,  # `_copy` does, for every protocol.
    )
    if redirects and (location := answer.get_redirect_location()):
        answer.close()
        moved = urllib3.util.parse_url(urljoin(address, location))
        # The login goes to no other server, and never from HTTPS to HTTP.
        if moved.netloc == url.netloc and moved.scheme in (url.scheme, "https"):
            moved = moved._replace(auth=moved.auth or url.auth)
        return _get(moved.url, redirects - 1)
    return answer


def _open_other(address: str) -> Remote:
    import fsspec

    try:
        system, path = fsspec.core.url_to_fs(address)
        return Remote(system.open(path, "rb"), system.size(path), system.ukey(path))
    except (FileNotFoundError, IsADirectoryError):
        raise InputError(f"there is no file at {shown(address)}. Check the URL.") from None
    except (ImportError, ValueError) as error:
        raise InputError(f"cannot open {shown(address)}: {_without_login(str(error))}") from None
    except Exception as error:  # Each of fsspec's back ends has errors of its own.
        cause = _without_login(str(error))
        raise Unreachable(f"cannot reach {shown(address)} ({cause}). Check the URL.") from None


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
