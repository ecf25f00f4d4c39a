"""Which driver writes to a URL.

Stores have no locks in common. So a driver names itself in a file, which it rewrites every few
seconds, and another takes over only once that file has stood still. It does so by creating the file
with the next number, which only one can do.
"""

import contextlib
import itertools
import json
import os
import secrets
import socket
import time
from typing import NamedTuple

import psutil

from distrl.errors import InputError
from distrl.storage.remote.bucket import Bucket

SECONDS_BETWEEN_BEATS, SECONDS_TO_EXPIRE, SECONDS_TO_SETTLE = 2.0, 15.0, 1.0


class Holder(NamedTuple):
    token: str
    host: str
    pid: int
    started: float
    """When its process did, which tells that from another with the same pid."""
    beat: float
    """When it last wrote. 0 once it has let go."""

    @property
    def is_known_dead(self) -> bool:
        if not self.beat or self.host != _host():
            return not self.beat
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            is_same = abs(process.create_time() - self.started) < 2
            return not is_same or process.status() == psutil.STATUS_ZOMBIE
        return True

    @property
    def seems_alive(self) -> bool:
        """Without waiting, and so by clocks that may disagree."""
        return not self.is_known_dead and time.time() - self.beat < 4 * SECONDS_TO_EXPIRE


def name_of(number: int) -> str:
    """Formats 1 and 2 have only the first."""
    return f".lease-{number}" if number else ".lease"


def holder(bucket: Bucket) -> Holder | None:
    return _newest(bucket)[1]


def _newest(bucket: Bucket, known: int = 0) -> tuple[int, Holder | None]:
    number = next(n for n in itertools.count(known) if bucket.read(name_of(n + 1)) is None)
    with contextlib.suppress(TypeError, ValueError):
        return number, Holder(**json.loads(bucket.read(name_of(number)) or b""))
    return number, None


class Lease:
    def __init__(self, bucket: Bucket) -> None:
        """Waits for an earlier lease to expire. Raises `InputError` if its driver is at work."""
        self._bucket, (self._number, self.previous) = bucket, _newest(bucket)
        started = psutil.Process().create_time()
        self._me = Holder(secrets.token_hex(8), _host(), os.getpid(), started, 0)
        deadline = time.monotonic() + SECONDS_TO_EXPIRE
        while self.previous and not self.previous.is_known_dead and time.monotonic() < deadline:
            time.sleep(SECONDS_BETWEEN_BEATS / 4)
            self._number, now = _newest(bucket, self._number)
            if now != self.previous and now and now.beat:
                raise self._taken(now)
            self.previous = now

    def take(self) -> None:
        self._number += 1
        if self._bucket.create(name_of(self._number), self._beating(time.time())):
            time.sleep(SECONDS_TO_SETTLE)  # Where no write is exclusive, the later one stands.
        now = _newest(self._bucket, self._number)[1]
        if now is None or now.token != self.token:
            raise self._taken(now)

    @property
    def token(self) -> str:
        return self._me.token

    def is_held(self) -> bool:
        number, now = _newest(self._bucket, self._number)
        return number == self._number and (now is None or now.token == self.token)

    def renew(self, lets_go: bool = False) -> bool:
        """False if another driver has taken over."""
        if is_held := self.is_held():
            self._bucket.upload(name_of(self._number), self._beating(0 if lets_go else time.time()))
        return is_held

    def _beating(self, beat: float) -> bytes:
        return json.dumps(self._me._replace(beat=beat)._asdict()).encode()

    def _taken(self, by: Holder | None) -> InputError:
        user = f"process {by.pid} on {by.host.partition(' ')[0]}" if by else "another driver"
        return InputError(
            f"{self._bucket.url} is in use by {user}. Stop that run first, or set another run_dir."
        )


def _host() -> str:
    """Containers may share a name and still not see each other's processes."""
    with contextlib.suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")  # noqa: PTH115
        return f"{socket.gethostname()} {psutil.boot_time():.0f} {namespace}"
    return socket.gethostname()
