"""Where a shard keeps compressed blocks: bytes added at one end and dropped at the other."""

import bisect
import os
import tempfile
from pathlib import Path
from typing import IO, Protocol

from distrl.errors import RunError


class ByteStore(Protocol):
    """Offsets count from the first byte ever appended."""

    @property
    def nbytes(self) -> int: ...

    def append(self, data: bytes) -> int:
        """Returns the offset of `data`."""

    def read(self, offset: int, size: int) -> bytes:
        """Bytes from within one `append`."""

    def release(self, offset: int) -> None:
        """Nothing before `offset` will be read again."""


class MemoryBytes:
    def __init__(self) -> None:
        self._starts: list[int] = []
        self._pieces: list[bytes] = []
        self._end = 0

    @property
    def nbytes(self) -> int:
        return self._end - self._starts[0] if self._starts else 0

    def append(self, data: bytes) -> int:
        self._starts.append(self._end)
        self._pieces.append(data)
        self._end += len(data)
        return self._starts[-1]

    def read(self, offset: int, size: int) -> bytes:
        piece = bisect.bisect_right(self._starts, offset) - 1
        start = offset - self._starts[piece]
        return self._pieces[piece][start : start + size]

    def release(self, offset: int) -> None:
        spent = max(0, bisect.bisect_right(self._starts, offset) - 1)
        del self._starts[:spent], self._pieces[:spent]


class DiskBytes:
    """Its files have no names, so the system frees them however the process ends."""

    SMALLEST_FILE = 2**22

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._starts: list[int] = []
        self._files: list[IO[bytes]] = []
        self._end = 0

    @property
    def nbytes(self) -> int:
        return self._end - self._starts[0] if self._starts else 0

    def append(self, data: bytes) -> int:
        # Files grow with the store, so that few are open, and little space is held by spent bytes.
        limit = max(self.SMALLEST_FILE, self.nbytes // 16)
        try:
            if not self._files or self._end - self._starts[-1] >= limit:
                self._folder.mkdir(exist_ok=True)
                self._files.append(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
                self._starts.append(self._end)
            self._files[-1].write(data)
            self._files[-1].flush()
        except OSError as error:
            raise RunError(
                f"cannot write the replay to {self._folder}: {error.strerror}. "
                "Free some space, or lower replay.capacity."
            ) from None
        self._end += len(data)
        return self._end - len(data)

    def read(self, offset: int, size: int) -> bytes:
        file = bisect.bisect_right(self._starts, offset) - 1
        return os.pread(self._files[file].fileno(), size, offset - self._starts[file])

    def release(self, offset: int) -> None:
        while len(self._starts) > 1 and self._starts[1] <= offset:
            self._files.pop(0).close()
            del self._starts[0]
