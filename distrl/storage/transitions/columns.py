"""The table's columns, and how an array becomes one."""

import json
import math
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distrl.arrays import Array, Shape
from distrl.envs.spaces.parts import Part
from distrl.errors import InputError

FORMAT_VERSION = 1
SIDES = ("", "next_")
GROUP_BYTES = 2**26
"""About this much of observations passes through memory at a time."""
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


def name_of(part: Part, side: str) -> str:
    return f"{side}observation" + (f".{part.key}" if part.path else "")


def shapes_in(file: Path) -> tuple[dict[str, bool], dict[str, Shape]]:
    """Whether each column holds bytes; and its shape, by the metadata or else the first row."""
    with pq.ParquetFile(file) as opened:
        schema, first = opened.schema_arrow, next(opened.iter_batches(1), None)
    known = json.loads((schema.metadata or {}).get(b"distrl", "{}")).get("shapes", {})
    rows = {} if first is None else first.to_pylist()[0]
    shapes = {name: tuple(known.get(name, np.shape(value))) for name, value in rows.items()}
    return {field.name: field.type in _BYTES for field in schema}, shapes


def to_column(values: Array, as_bytes: bool = False) -> pa.Array:
    """From [rows, ...]: a number for each row, or else all its numbers in row-major order."""
    if values.ndim == 1:
        return pa.array(values)
    flat, width = np.ascontiguousarray(values).ravel(), math.prod(values.shape[1:])
    offsets = pa.array(np.arange(len(values) + 1, dtype=np.int32) * width)
    if as_bytes:
        buffers = [None, offsets.buffers()[1], pa.py_buffer(flat)]
        return pa.Array.from_buffers(pa.binary(), len(values), buffers)
    return pa.ListArray.from_arrays(offsets, pa.array(flat))


def from_column(column: pa.Array, name: str, shape: Shape, takes_bytes: bool = False) -> Array:
    """[rows, *shape], from numbers, from lists nested to any depth, or from bytes."""
    rows, wanted = len(column), math.prod(shape)
    column, widths = _plain(column), []
    while not column.null_count and _is_list(column.type):
        widths.append(_one_length(pc.list_value_length(column), name))
        column = _plain(column.flatten())
    if column.null_count:
        raise InputError(f"column `{name}` has missing values. Fill them, or drop their rows.")
    kind = column.type
    if takes_bytes and (kind in _BYTES or pa.types.is_fixed_size_binary(kind)):
        column = column.cast(pa.large_binary())
        widths.append(_one_length(pc.binary_length(column), name))
        values = np.frombuffer(b"".join(column.to_pylist()), np.uint8)
    elif pa.types.is_decimal(kind):
        # Arrow's direct cast does not always give the nearest float.
        values = column.cast(pa.string()).cast(pa.float64()).to_numpy()
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        values = column.to_numpy(zero_copy_only=False)
    else:
        raise InputError(f"column `{name}` holds {kind}. Give numbers, or lists of numbers.")
    if math.prod(widths) != wanted or (len(widths) > 1 and _long(widths) != _long(shape)):
        raise InputError(
            f"column `{name}` has the shape {tuple(widths)} in a row, and this env's is {shape}. "
            "Give that shape, or a flat list of its numbers."
        )
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise InputError(f"column `{name}` holds NaN or infinity. Drop those rows.")
    return values.reshape(rows, *shape)


def _plain(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    return column.storage if isinstance(column, pa.ExtensionArray) else column


def _is_list(kind: pa.DataType) -> bool:
    return hasattr(kind, "value_type") and not pa.types.is_map(kind)


def _one_length(lengths: pa.Array, name: str) -> int:
    least, most = pc.min(lengths).as_py(), pc.max(lengths).as_py()
    if least != most:
        raise InputError(
            f"column `{name}` has lists of {least} numbers and of {most}. Give all one length."
        )
    return int(least or 0)


def _long(shape: Shape | list[int]) -> list[int]:
    return [size for size in shape if size != 1]
