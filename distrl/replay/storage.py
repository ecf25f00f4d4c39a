"""The rows of a shard's chunks, laid end to end so that a batch is one gather per column."""

import bisect
from collections import deque
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distrl.arrays import Array
from distrl.errors import InputError
from distrl.replay.byte_stores import ByteStore, DiskBytes, MemoryBytes
from distrl.replay.chunk import STEP_COLUMNS, Chunk, ChunkId
from distrl.replay.frames import Blocks, PackedSelection, frames_per_block
from distrl.replay.samples import NewRows

Name = tuple[str, str]
"""A column's group and name."""


class Ring:
    """Columns whose rows are numbered from the first ever added. It grows when it must."""

    def __init__(self, size: int) -> None:
        self.start = self.end = 0
        self.columns: dict[Name, Array] = {}
        self._size, self._row_bytes = size, 0

    @property
    def nbytes(self) -> int:
        """Rows that were never written take no memory."""
        return min(self.end, self._size) * self._row_bytes

    def append(self, columns: dict[Name, Array], rows: int) -> None:
        if self.end + rows - self.start > self._size:
            self._resize((self.end + rows - self.start) * 5 // 4)
        places = np.arange(self.end, self.end + rows) % self._size
        for name, values in columns.items():
            if name not in self.columns:
                self.columns[name] = np.empty((self._size, *values.shape[1:]), values.dtype)
                self._row_bytes += self.columns[name][0].nbytes
            self.columns[name][places] = values
        self.end += rows

    def take(self, name: Name, rows: Array) -> Array:
        return self.columns[name].take(rows % self._size, axis=0)

    def _resize(self, size: int) -> None:
        rows = np.arange(self.start, self.end)
        for name, column in self.columns.items():
            grown = np.empty((size, *column.shape[1:]), column.dtype)
            for piece in np.array_split(rows, 1 + len(rows) // 2**16):
                grown[piece % size] = self.take(name, piece)
            self.columns[name] = grown
        self._size = size


class _Entry(NamedTuple):
    id: ChunkId
    first_row: int
    end_row: int
    end: int
    """The number of the transition after its last."""
    states: range


class _Packed(NamedTuple):
    store: ByteStore
    frame_shape: tuple[int, ...]
    dtype: str


class Storage:
    """Holds chunks, oldest first. With a `folder`, compressed frames go to files in it."""

    def __init__(self, expected_rows: int, folder: Path | None = None) -> None:
        self._ring, self._states = Ring(expected_rows), Ring(1024)
        self._folder = folder
        self._packed: dict[str, _Packed] = {}
        self._chunks: deque[_Entry] = deque()

    @property
    def nbytes(self) -> int:
        packed = sum(one.store.nbytes for one in self._packed.values())
        return self._ring.nbytes + self._states.nbytes + packed

    def names(self, group: str) -> list[str]:
        """The keys of the `frames`, or the agent's `columns`."""
        plain = [name for owner, name in self._ring.columns if owner == group]
        return [*plain, *self._packed] if group == "frames" else plain

    def append(self, chunk: Chunk, end: int) -> int:
        """Copies in a chunk whose transitions reach up to `end`. Returns its first row."""
        first, rows = self._ring.end, len(chunk.owned)
        if first and chunk.columns.keys() != set(self.names("columns")):
            raise InputError(
                "the policy now records extras that the replay lacks. Record the same ones at "
                "every step, and start a new run after changing them."
            )
        columns = {("steps", name): getattr(chunk, name) for name in STEP_COLUMNS}
        columns["steps", "age"] = chunk.ages().clip(max=255).astype(np.uint8)
        columns |= {("columns", name): values for name, values in chunk.columns.items()}
        for key, frames in chunk.frames.items():
            if isinstance(frames, Blocks):
                columns |= self._append_blocks(key, frames, rows)
            else:
                columns["frames", key] = frames
        self._ring.append(columns, rows)
        first_state, count = self._states.end, len(next(iter(chunk.states.values()), ()))
        self._states.append({("", name): one for name, one in chunk.states.items()}, count)
        self._chunks.append(
            _Entry(chunk.id, first, first + rows, end, range(first_state, self._states.end))
        )
        return first

    def release(self, row: int) -> None:
        """Drops the chunks that end before `row`."""
        while self._chunks[0].end_row <= row:
            self._chunks.popleft()
        self._ring.start, self._states.start = (
            self._chunks[0].first_row,
            self._chunks[0].states.start,
        )
        for key, packed in self._packed.items():
            packed.store.release(int(self._ring.take(("offset", key), np.array(self._ring.start))))

    def take(self, group: str, name: str, rows: Array) -> Array:
        return self._ring.take((group, name), rows)

    @property
    def next_state(self) -> int:
        """The number that the next chunk's first state will have."""
        return self._states.end

    def states(self, numbers: Array) -> dict[str, Array]:
        return {key[1]: self._states.take(key, numbers) for key in self._states.columns}

    def frames(self, key: str, rows: Array) -> Array | PackedSelection:
        if key not in self._packed:
            return self.take("frames", key, rows)
        blocks, block = self._read_blocks(key, rows.ravel())
        return PackedSelection(blocks, block.reshape(rows.shape), self.take("position", key, rows))

    def chunks(self, since: int, most_bytes: float) -> tuple[list[Chunk], int]:
        """The first chunks that reach past transition `since`, as they came, and where they end."""
        taken = self._entries_past("end", since, most_bytes)
        chunks = list(map(self._rebuild, taken))
        return chunks, taken[-1].end if taken else since

    def rows_since(self, row: int, most_bytes: float) -> NewRows:
        """The frames of the first chunks from `row` on."""
        held, taken = (
            range(self._ring.start, self._ring.end),
            self._entries_past("end_row", row, most_bytes),
        )
        if not taken:
            return NewRows({}, range(held.stop, held.stop), held)
        first, end = taken[0].first_row, taken[-1].end_row
        return NewRows(self._whole_frames(np.arange(first, end)), range(first, end), held)

    def _entries_past(self, field: str, value: int, most_bytes: float) -> list[_Entry]:
        """The first chunks whose `field` is above `value`: about `most_bytes`, and at least one."""
        chunks, held = self._chunks, self._ring.end - self._ring.start
        most_rows, taken = most_bytes * held / max(1, self.nbytes), list[_Entry]()
        for index in range(bisect.bisect_right(chunks, value, key=attrgetter(field)), len(chunks)):
            if taken and chunks[index].first_row - taken[0].first_row > most_rows:
                break
            taken.append(chunks[index])
        return taken

    def _whole_frames(self, rows: Array) -> dict[str, Array | Blocks]:
        """`rows` are those of whole chunks, and so of whole blocks."""
        return {
            key: self._read_blocks(key, rows)[0]
            if key in self._packed
            else self.take("frames", key, rows)
            for key in self.names("frames")
        }

    def _rebuild(self, entry: _Entry) -> Chunk:
        rows, states = (
            np.arange(entry.first_row, entry.end_row),
            self.states(np.array(entry.states, int)),
        )
        columns = {name: self.take("columns", name, rows) for name in self.names("columns")}
        steps = {name: self.take("steps", name, rows) for name in STEP_COLUMNS}
        return Chunk(entry.id, self._whole_frames(rows), columns=columns, states=states, **steps)

    def _append_blocks(self, key: str, blocks: Blocks, rows: int) -> dict[Name, Array]:
        if key not in self._packed:
            store: ByteStore = DiskBytes(self._folder) if self._folder else MemoryBytes()
            self._packed[key] = _Packed(store, blocks.frame_shape, blocks.dtype)
        start = self._packed[key].store.append(blocks.data.tobytes())
        block, position = divmod(
            np.arange(rows), frames_per_block(blocks.frame_shape, blocks.dtype)
        )
        return {
            ("offset", key): start + blocks.bounds[block],
            ("size", key): np.diff(blocks.bounds)[block].astype(np.uint32),
            ("position", key): position.astype(np.uint8),
        }

    def _read_blocks(self, key: str, rows: Array) -> tuple[Blocks, Array]:
        """The blocks that hold `rows`, each once, and which of them holds each row."""
        store, frame_shape, dtype = self._packed[key]
        offsets, first, block = np.unique(
            self.take("offset", key, rows), return_index=True, return_inverse=True
        )
        sizes = self.take("size", key, rows[first])
        data = list(map(store.read, offsets.tolist(), sizes.tolist()))
        return Blocks.join(data, frame_shape, dtype), block.astype(np.int32)
