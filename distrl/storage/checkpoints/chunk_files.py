"""Some consecutive chunks of one shard, in an Arrow file that is named by its checksum.

Each row is a chunk, and each column is one of its arrays, flattened. The column's metadata gives
the array's shape after its first axis.
"""

import json
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distrl.arrays import Array
from distrl.replay.chunk import Chunk
from distrl.storage import files

FOLDER = "chunks"
_MASSES = "sampling_weights"
"""Of each owned step, when the file was written. A checkpoint holds newer ones."""


class ChunkFile(NamedTuple):
    checksum: str
    first: int
    end: int
    """It holds the shard's transitions from number `first` up to `end`."""

    def file(self, checkpoints: Path) -> Path:
        return checkpoints / FOLDER / f"{self.checksum}.arrow"

    def is_intact(self, checkpoints: Path) -> bool:
        try:
            return files.read(self.file(checkpoints), files.checksum) == self.checksum
        except files.MISSING:
            return False


def write_chunk_file(checkpoints: Path, chunks: list[Chunk], masses: Array, end: int) -> ChunkFile:
    shares = np.split(masses, np.cumsum([chunk.transitions for chunk in chunks[:-1]], dtype=int))
    rows = [chunk.to_arrays() | {_MASSES: own} for chunk, own in zip(chunks, shares, strict=True)]
    fields, columns = [], []
    for name, first in rows[0].items():
        flat = [row[name].ravel() for row in rows]
        column = pa.LargeListArray.from_arrays(
            np.cumsum([0, *map(len, flat)]), np.concatenate(flat)
        )
        fields.append(pa.field(name, column.type, metadata={"shape": json.dumps(first.shape[1:])}))
        columns.append(column)
    table, sink = pa.table(columns, schema=pa.schema(fields)), pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    contents = sink.getvalue()
    file = ChunkFile(files.checksum(memoryview(contents)), end - len(masses), end)
    files.write(file.file(checkpoints), lambda partial: partial.write_bytes(contents))
    return file


def read_chunk_file(checkpoints: Path, file: ChunkFile) -> tuple[list[Chunk], Array]:
    """Its chunks, and the masses of their transitions."""
    table = pa.ipc.open_file(files.read(file.file(checkpoints), files.arrow_buffer)).read_all()
    rows: list[dict[str, Array]] = [{} for _ in range(len(table))]
    for field, column in zip(table.schema, table.columns, strict=True):
        lists, shape = column.chunk(0), json.loads(field.metadata[b"shape"])
        flat = np.split(lists.values.to_numpy(zero_copy_only=False), lists.offsets.to_numpy()[1:-1])
        for row, values in zip(rows, flat, strict=True):
            row[field.name] = values.reshape(len(values) // max(1, math.prod(shape)), *shape)
    masses = np.concatenate([row.pop(_MASSES) for row in rows])
    return list(map(Chunk.from_arrays, rows)), masses
