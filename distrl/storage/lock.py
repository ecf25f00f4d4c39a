"""Holding the lease of a local run directory."""

import contextlib
import functools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from distrl.errors import InputError
from distrl.storage import files, lease
from distrl.threads import repeating

LEASE_BYTES = 512
"""A lease is padded to this, so that it is renewed in place, also on a full disk."""


class Folder:
    """A lease's store. It stays with the folder if that is renamed."""

    def __init__(self, path: Path) -> None:
        self._descriptor = files.patiently(lambda: os.open(path, os.O_RDONLY))
        self._path, self.inode = path, os.fstat(self._descriptor).st_ino

    def is_in_place(self) -> bool:
        with contextlib.suppress(*files.MISSING):
            return files.read(self._path, Path.stat).st_ino == self.inode
        return False

    def read(self, name: str) -> bytes | None:
        def contents(_: Path) -> bytes:
            with self._open(name, "rb") as file:
                return file.read()

        with contextlib.suppress(*files.MISSING):
            return files.read(self._path / name, contents)
        return None

    def create(self, name: str, data: bytes) -> bool:
        with contextlib.suppress(FileExistsError):
            files.patiently(lambda: self._open(name, "xb")).close()
            files.patiently(lambda: self.upload(name, data))
            return True
        return False

    def upload(self, name: str, source: bytes) -> None:
        with self._open(name, "r+b") as file:
            file.write(source.ljust(LEASE_BYTES))

    def remove(self, name: str) -> None:
        os.unlink(name, dir_fd=self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)

    def _open(self, name: str, mode: str) -> IO[bytes]:
        return open(
            name, mode, opener=functools.partial(os.open, mode=0o666, dir_fd=self._descriptor)
        )


@contextmanager
def holding(path: Path, remedy: str) -> Iterator[None]:
    """Once the folder is no longer this block's, writes beneath it raise `files.FolderLost`."""

    def renew() -> None:
        with contextlib.suppress(OSError, files.FileError):
            own.renew()

    def let_go() -> None:
        """A later lease stays, or the driver that it has displaced would hold the run again."""
        with contextlib.suppress(OSError, files.FileError):
            if own.renew(lets_go=True) and own.name == lease.name_of(1):
                files.patiently(lambda: folder.remove(own.name))

    with ExitStack() as cleanup:
        try:
            folder = cleanup.enter_context(contextlib.closing(Folder(path)))
            (own := lease.Lease(folder)).take()
        except lease.Taken as by:
            raise InputError(f"another command is training in {path} ({by}). {remedy}") from None
        except OSError as error:
            raise InputError(
                f"cannot write to {path}: {error.strerror}. Use another folder."
            ) from None
        cleanup.callback(let_go)
        with (
            repeating(lease.SECONDS_BETWEEN_BEATS, renew),
            files.guarding(path, lambda: folder.is_in_place() and own.is_held()),
        ):
            yield


def is_held(path: Path) -> bool:
    with contextlib.closing(Folder(path)) as folder:
        return lease.seems_held(folder)
