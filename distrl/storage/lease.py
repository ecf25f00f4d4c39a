"""Which driver writes to a run, be that in a folder or at a URL.

Stores and file systems have no locks in common, and a forked child would keep one of the kernel's.
So a driver names itself in a file, which it rewrites every few seconds. Another takes over once it
sees that process dead, or that file stand still. It does so by creating the file with the next
number, which only one can do.
"""

import contextlib
import itertools
import json
import os
import secrets
import socket
import time
from pathlib import Path
from typing import NamedTuple, Protocol

import psutil

SECONDS_BETWEEN_BEATS, SECONDS_TO_EXPIRE = 2.0, 15.0


class Store(Protocol):
    inode: int
    """Of a folder. 0 for a URL."""

    def read(self, name: str) -> bytes | None: ...

    def create(self, name: str, data: bytes) -> bool:
        """False if it exists."""

    def upload(self, name: str, source: bytes) -> None: ...


class Holder(NamedTuple):
    token: str
    host: str
    pid: int
    started: float
    """When its process did, which tells that from another with the same pid."""
    beat: float
    """When it last wrote. 0 once it has let go."""
    inode: int = 0
    """Its store's, which tells a run from a copy of it."""

    def is_alive(self, store: Store) -> bool | None:
        """None if only its beat can tell. It may have failed to let go of a URL."""
        if not self.beat or self.host != _host():
            return None if self.beat else False
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self.pid)
            is_same = abs(_start_of(process) - self.started) < 2 and self.inode == store.inode
            if is_same and process.status() != psutil.STATUS_ZOMBIE:
                return True if store.inode else None
        return False


class Taken(Exception):
    def __init__(self, by: Holder | None) -> None:
        super().__init__(f"process {by.pid} on {by.host.split()[0]}" if by else "another driver")


def name_of(number: int) -> str:
    """Formats 1 and 2 have only the first."""
    return f".lease-{number}" if number else ".lease"


def holder(store: Store) -> Holder | None:
    return _newest(store)[1]


def seems_held(store: Store) -> bool:
    """Without waiting, and so by clocks that may disagree."""
    if (one := holder(store)) is None or (is_alive := one.is_alive(store)) is False:
        return False
    return is_alive or time.time() - one.beat < 4 * SECONDS_TO_EXPIRE


def _newest(store: Store, known: int = 0) -> tuple[int, Holder | None]:
    number = next(n for n in itertools.count(known) if store.read(name_of(n + 1)) is None)
    with contextlib.suppress(TypeError, ValueError):
        return number, Holder(**json.loads(store.read(name_of(number)) or b""))
    return number, None


class Lease:
    def __init__(self, store: Store) -> None:
        """Waits for an earlier lease to expire. Raises `Taken` if its driver is at work."""
        self._store, (self._number, self.previous) = store, _newest(store)
        started = _start_of(psutil.Process())
        self._me = Holder(secrets.token_hex(8), _host(), os.getpid(), started, 0, store.inode)
        deadline = time.monotonic() + SECONDS_TO_EXPIRE
        while self.previous and time.monotonic() < deadline:
            if (is_alive := self.previous.is_alive(store)) is False:
                return
            time.sleep(0 if is_alive else SECONDS_BETWEEN_BEATS / 4)
            self._number, now = _newest(store)
            if now and now.beat and (is_alive or now != self.previous):
                raise Taken(now)
            self.previous = now

    def take(self, seconds_to_settle: float = 0.0) -> None:
        """Where no write is exclusive, the later one stands once they have settled."""
        self._number += 1
        if self._store.create(self.name, self._beating(time.time())):
            time.sleep(seconds_to_settle)
        now = _newest(self._store, self._number)[1]
        if now is None or now.token != self.token:
            raise Taken(now)

    @property
    def token(self) -> str:
        return self._me.token

    @property
    def name(self) -> str:
        return name_of(self._number)

    def is_held(self) -> bool:
        number, now = _newest(self._store, self._number)
        is_own = number == self._number and os.getpid() == self._me.pid
        return is_own and (now is None or now.token == self.token)

    def renew(self, lets_go: bool = False) -> bool:
        """False if another driver has taken over."""
        if is_held := self.is_held():
            self._store.upload(self.name, self._beating(0 if lets_go else time.time()))
        return is_held

    def _beating(self, beat: float) -> bytes:
        return json.dumps(self._me._replace(beat=beat)._asdict()).encode()


def _start_of(process: psutil.Process) -> float:
    """In seconds since the machine's, which a change of the clock leaves as they are."""
    return -psutil.boot_time() + process.create_time()


def _host() -> str:
    """Containers may share a name and still not see each other's processes."""
    host = [socket.gethostname(), str(os.getuid())]
    with contextlib.suppress(OSError):
        host.append(str(Path("/proc/self/ns/pid").readlink()))
        host.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    return " ".join(host)
