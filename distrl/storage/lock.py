"""Which driver a run directory belongs to, and whether that driver still lives.

A lock of the kernel's cannot tell alone: some file systems have none, on some it holds for one host
only, and a forked child keeps it after the driver's death. So the driver names itself in a file,
which it holds open and rewrites every few seconds. On its own host its process is looked up, and
from any other the file's age tells.

An exclusive `flock` on `.lock` also means a live driver, since some releases hold a run that way.
The shared one that is taken here keeps such a driver out.
"""

import contextlib
import fcntl
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from distrl.errors import InputError
from distrl.storage import files

LOCK, OWNER = ".lock", ".owner"
SECONDS_BETWEEN_BEATS, SECONDS_TO_EXPIRE = 2.0, 30.0


@contextmanager
def holding(folder: Path, remedy: str) -> Iterator[None]:
    """Once the folder is no longer this block's, writes beneath it raise `files.FolderLost`."""
    with ExitStack() as cleanup:
        try:
            lock = cleanup.enter_context(files.patiently(lambda: (folder / LOCK).open("a+")))
            if files.patiently((folder / OWNER).exists):
                if is_held(folder, watches=True):
                    raise FileExistsError
                files.patiently(lambda: (folder / OWNER).unlink(missing_ok=True))
            # `status` holds the lock for an instant.
            if all(_is_refused(lock.fileno(), fcntl.LOCK_SH, 0.02) for _ in range(10)):
                raise FileExistsError
            cleanup.enter_context(_owning(folder))
        except FileExistsError:
            raise InputError(f"another command is training in {folder}. {remedy}") from None
        except OSError as error:
            raise InputError(
                f"cannot write to {folder}: {error.strerror}. Use another folder."
            ) from None
        yield


@contextmanager
def _owning(folder: Path) -> Iterator[None]:
    def write() -> None:
        os.pwrite(owner.fileno(), text, 0)
        with contextlib.suppress(OSError):
            os.fsync(owner.fileno())

    def beat() -> None:
        while not done.wait(SECONDS_BETWEEN_BEATS):
            with contextlib.suppress(OSError):
                write()

    def is_ours() -> bool:
        return os.getpid() == pid and _read_owner(folder)[0] == text

    with files.patiently(lambda: (folder / OWNER).open("xb")) as owner:
        pid, token, done = os.getpid(), secrets.token_hex(8), threading.Event()
        record = {"host": _host(), "pid": pid, "descriptor": owner.fileno(), "token": token}
        text = json.dumps(record).encode()
        files.patiently(write)
        (heart := threading.Thread(target=beat, daemon=True)).start()
        try:
            with files.guarding(folder, is_ours):
                yield
        finally:
            done.set()
            heart.join()
            with contextlib.suppress(OSError, files.FileError):
                owner.close()
                if is_ours():
                    (folder / OWNER).unlink()


def is_held(folder: Path, watches: bool = False) -> bool:
    """With `watches`, it waits for another host's next beat, and so trusts no clock."""
    if _is_flocked(folder, fcntl.LOCK_SH):
        return True
    text, written = _read_owner(folder)
    if text is None:
        return False
    with contextlib.suppress(ValueError, LookupError, TypeError, OSError, psutil.Error):
        if (record := json.loads(text))["host"] == _host():
            return _has_open(record["pid"], record["descriptor"], folder / OWNER)
    if _is_flocked(folder, fcntl.LOCK_EX):  # A driver that is suspended does not beat.
        return True
    left = min(SECONDS_TO_EXPIRE, written + SECONDS_TO_EXPIRE - time.time())
    if not watches:
        return left > 0
    deadline = time.monotonic() + max(left, 3 * SECONDS_BETWEEN_BEATS)
    while (now := _read_owner(folder)) == (text, written) and time.monotonic() < deadline:
        time.sleep(0.1)
    return now[0] is not None and now != (text, written)


def _read_owner(folder: Path) -> tuple[bytes | None, float]:
    """Its contents and their time. NFS renews what it knows of a file when that is opened."""

    def read(file: Path) -> tuple[bytes, float]:
        with file.open("rb") as opened:
            return opened.read(), os.fstat(opened.fileno()).st_mtime

    try:
        return files.read(folder / OWNER, read)
    except files.MISSING:
        return None, 0.0


def _has_open(pid: int, descriptor: int, file: Path) -> bool:
    """A process that was given a dead driver's id has not, nor has the driver of a copied run."""
    try:
        if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
            return False
        held = Path(f"/proc/{pid}/fd/{descriptor}")
        return not psutil.LINUX or held.stat().st_ino == file.stat().st_ino
    except (psutil.NoSuchProcess, FileNotFoundError):
        return False


def _host() -> list[str]:
    """What two processes share if each can look the other up by its id."""
    host = [socket.gethostname(), str(os.getuid())]
    with contextlib.suppress(OSError):
        host.append(str(Path("/proc/self/ns/pid").readlink()))
        host.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    return host


def _is_flocked(folder: Path, kind: int) -> bool:
    mode = "r+" if kind == fcntl.LOCK_EX else "r"  # As NFS demands.
    with contextlib.suppress(OSError), (folder / LOCK).open(mode) as lock:
        return _is_refused(lock.fileno(), kind)
    return False


def _is_refused(descriptor: int, kind: int, pause: float = 0.0) -> bool:
    """Tries to lock. A file system that has no locks refuses nobody."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        time.sleep(pause)
        return True
    except OSError:
        pass
    return False
