"""From chunks to a Parquet file of transitions."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from distrl.arrays import MASK, Array
from distrl.envs.spaces.codec import Codec
from distrl.replay.chunk import Chunk, stack_rows
from distrl.storage import files
from distrl.storage.transitions.columns import (
    FORMAT_VERSION,
    GROUP_BYTES,
    SIDES,
    name_of,
    to_column,
)


def write_transitions(file: Path, steps: Iterable[tuple[Chunk, Array]], codec: Codec) -> int:
    """`steps` are chunks, at least one, each with the rows to write. Returns their number."""
    groups = _grouped(_table(chunk, rows, codec) for chunk, rows in steps)
    first, count = next(groups), 0
    # Parquet would otherwise put whole images into its footer and its dictionaries.
    small = [field.name for field in first.schema if pa.types.is_primitive(field.type)]
    options = {"compression": "zstd", "write_statistics": small, "use_dictionary": small}
    with (
        files.replacing(file) as partial,
        pq.ParquetWriter(partial, first.schema, **options) as writer,
    ):
        for group in itertools.chain([first], groups):
            writer.write_table(group)
            count += len(group)
    return count


def _table(chunk: Chunk, rows: Array, codec: Codec) -> pa.Table:
    frames, ages = chunk.plain_frames(), chunk.ages()
    columns: dict[str, pa.Array] = {}
    shapes: dict[str, tuple[int, ...]] = {}

    def add(name: str, values: Array, as_bytes: bool = False) -> None:
        columns[name], shapes[name] = to_column(values, as_bytes), values.shape[1:]

    for side, places in zip(SIDES, (rows, rows + 1), strict=True):
        stacks = stack_rows(places, ages[places], codec.stack) if codec.stack > 1 else places
        for part in codec.parts:
            is_picture = part.kind == "image" and part.dtype == "uint8"
            add(name_of(part, side), part.decode(frames[part.key])[stacks], is_picture)
        if codec.mask_source:
            add(f"{side}{MASK}", frames[MASK][places])
        if not side:
            add("action", codec.actions.decode(chunk.action[rows]))
            add("reward", chunk.reward[rows])
    for name in ("terminated", "truncated", "life_lost"):
        add(name, getattr(chunk, name)[rows])
    header = {"format_version": FORMAT_VERSION, "shapes": shapes}
    return pa.table(columns, metadata={"distrl": json.dumps(header)})


def _grouped(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    group, nbytes = [], 0
    for table in tables:
        group.append(table)
        if (nbytes := nbytes + table.nbytes) >= GROUP_BYTES:
            yield pa.concat_tables(group)
            group, nbytes = [], 0
    if group:
        yield pa.concat_tables(group)
