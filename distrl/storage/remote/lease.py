"""Which driver writes to a URL.

Stores have no locks in common. So a driver names itself in a file, which it rewrites every few
seconds, and another takes over only once that file has stood still.
"""

import contextlib
import json
import os
import secrets
import socket
import time
from typing import NamedTuple

import psutil

from distrl.errors import InputError
from distrl.storage.remote.bucket import Bucket

NAME = ".lease"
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


def holder(bucket: Bucket) -> Holder | None:
    data = bucket.read(NAME)
    with contextlib.suppress(TypeError, ValueError):
        return Holder(**json.loads(data or b""))
    return None


class Lease:
    def __init__(self, bucket: Bucket) -> None:
        """Waits for an earlier lease to expire. Raises `InputError` if its driver is at work."""
        self._bucket, self.previous = bucket, holder(bucket)
        started = psutil.Process().create_time()
        self._me = Holder(secrets.token_hex(8), _host(), os.getpid(), started, 0)
        deadline = time.monotonic() + SECONDS_TO_EXPIRE
        while self.previous and not self.previous.is_known_dead and time.monotonic() < deadline:
            time.sleep(SECONDS_BETWEEN_BEATS / 4)
            if (now := holder(bucket)) != self.previous and now and now.beat:
                raise self._taken(now)
            self.previous = now

    def take(self) -> None:
        self._write(time.time())
        time.sleep(SECONDS_TO_SETTLE)  # Of two that start at once, the later write stands.
        if (now := holder(self._bucket)) and now.token != self.token:
            raise self._taken(now)

    @property
    def token(self) -> str:
        return self._me.token

    def is_held(self) -> bool:
        return (now := holder(self._bucket)) is None or now.token == self.token

    def renew(self, lets_go: bool = False) -> bool:
        """False if another driver has taken over."""
        if is_held := self.is_held():
            self._write(0 if lets_go else time.time())
        return is_held

    def _write(self, beat: float) -> None:
        self._bucket.upload(NAME, json.dumps(self._me._replace(beat=beat)._asdict()).encode())

    def _taken(self, by: Holder) -> InputError:
        return InputError(
            f"{self._bucket.url} is in use by process {by.pid} on {by.host.partition(' ')[0]}. "
            "Stop that run first, or set another run_dir."
        )


def _host() -> str:
    """Containers may share a name and still not see each other's processes."""
    with contextlib.suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")  # noqa: PTH115
        return f"{socket.gethostname()} {psutil.boot_time():.0f} {namespace}"
    return socket.gethostname()
