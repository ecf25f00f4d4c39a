"""From a Parquet file of transitions, which anyone may have written, to chunks."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distrl.arrays import MASK, Array, Observation
from distrl.envs.codec import Codec, Part, Shape
from distrl.errors import InputError, did_you_mean
from distrl.replay.chunk import Chunk, ChunkId
from distrl.storage.transitions.columns import (
    FORMAT_VERSION,
    GROUP_BYTES,
    SIDES,
    from_column,
    name_of,
)

MOST_ROWS = 2048
"""In a chunk. Shards are dealt whole chunks, and a window ends with its chunk."""
NO_ACTOR = -1
_OPTIONAL = ("truncated", "life_lost")


class TransitionFile:
    def __init__(self, file: Path, codec: Codec) -> None:
        self._codec = codec
        try:
            self._file = pq.ParquetFile(file)
        except FileNotFoundError:
            raise InputError("there is no such file.") from None
        except (OSError, pa.ArrowException):
            raise InputError("it is not a Parquet file, or is damaged.") from None
        header = json.loads((self._file.schema_arrow.metadata or {}).get(b"distrl", "{}"))
        if header.get("format_version", 1) > FORMAT_VERSION:
            raise InputError("it is from a newer distrl. Upgrade distrl.")
        self.rows: int = self._file.metadata.num_rows
        if not self.rows:
            raise InputError("it has no rows.")

    def chunks(self) -> Iterator[Chunk]:
        rows = min(MOST_ROWS, max(1, GROUP_BYTES // (self._codec.stack * self._codec.frame_bytes)))
        try:
            for number, batch in enumerate(self._file.iter_batches(rows)):
                yield _chunk(_Rows(batch), self._codec, ChunkId(NO_ACTOR, 0, number))
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"it is damaged ({str(error).splitlines()[0]:.100}).") from None


class _Rows:
    def __init__(self, batch: pa.RecordBatch) -> None:
        self._table = pa.Table.from_batches([batch])
        # A column of structs, as pandas makes of dicts, is read as one column for each key.
        while any(pa.types.is_struct(field.type) for field in self._table.schema):
            self._table = self._table.flatten()

    def numbers(self, name: str, shape: Shape = ()) -> Array:
        names = self._table.column_names
        if names.count(name) > 1:
            raise InputError(f"it has two columns named `{name}`. Keep one.")
        if name not in names:
            hint = did_you_mean(name, names) or f" It has: {', '.join(names):.200}."
            raise InputError(f"it has no column `{name}`.{hint}")
        return from_column(self._table[name].combine_chunks(), name, shape)

    def flags(self, name: str, shape: Shape = ()) -> Array:
        if name in _OPTIONAL and name not in self._table.column_names:
            return np.zeros(len(self._table), bool)
        values = self.numbers(name, shape)
        if not np.isin(values, (0, 1)).all():
            raise InputError(f"column `{name}` holds values other than true and false.")
        return values.astype(bool)

    def frames(self, part: Part, side: str, stack: int) -> Array:
        """[rows, stack, *part.shape]."""
        name = name_of(part, side)
        values = self.numbers(name, (stack, *part.env_shape) if stack > 1 else part.env_shape)
        with np.errstate(invalid="ignore", over="ignore"):
            kept = values.astype(part.env_dtype)
        is_lost = ~np.isfinite(kept) if kept.dtype.kind == "f" else kept != values
        if is_lost.any():
            raise InputError(
                f"column `{name}` holds {values[is_lost][0]}, and this env's observations are "
                f"{part.env_dtype}. Give them as the env does, and not rescaled."
            )
        try:
            frames = part.encode(kept.reshape(-1, *part.env_shape))
        except InputError:
            raise InputError(f"column `{name}` holds a value outside its space.") from None
        return frames.reshape(len(values), stack, *part.shape)


def _chunk(rows: _Rows, codec: Codec, identity: ChunkId) -> Chunk:
    """Rows that follow on from each other become one run, so that n-step windows span them."""
    now, then = (_observation(rows, codec, side) for side in SIDES)
    steps = {name: rows.flags(name) for name in ("terminated", *_OPTIONAL)}
    steps["truncated"] &= ~steps["terminated"]
    steps["reward"] = rows.numbers("reward").astype(np.float64)
    actions = rows.numbers("action", codec.actions.shape)
    try:
        steps["action"] = codec.actions.encode(actions)
    except InputError as error:
        raise InputError(f"column `action`: {error}") from None

    follows = ~(steps["terminated"] | steps["truncated"])[:-1]
    for part in codec.parts:
        if not np.array_equal(now[part.key][:, 1:], then[part.key][:, :-1]):
            raise InputError(
                f"column `{name_of(part, 'next_')}` is not `{name_of(part, '')}` moved on by one "
                "frame. Give each stack with its oldest frame first."
            )
        is_same = now[part.key][1:] == then[part.key][:-1]
        follows &= is_same.all(axis=tuple(range(1, is_same.ndim)))
    begins, ends = np.append(True, ~follows), np.append(~follows, True)

    # A run is the older frames of its first stack, its steps, and its last observation.
    overlap = codec.stack - 1
    place = np.arange(len(begins)) + begins.cumsum() * (overlap + 1) - 1

    def spread(values: Array) -> Array:
        column = np.zeros((place[-1] + 2, *values.shape[1:]), values.dtype)
        column[place] = values
        return column

    frames = {}
    for key, stacks in now.items():
        frames[key] = spread(stacks[:, -1])
        frames[key][place[ends] + 1] = then[key][ends, -1]
        for age in range(1, codec.stack):
            frames[key][place[begins] - age] = stacks[begins, -1 if key == MASK else -1 - age]
    owned = spread(np.ones(len(place), bool))
    stepped = np.ones_like(owned)
    stepped[place[ends] + 1] = False
    columns = {name: spread(values) for name, values in steps.items()}
    return Chunk(identity, dict(frames), stepped=stepped, owned=owned, columns={}, **columns)


def _observation(rows: _Rows, codec: Codec, side: str) -> Observation:
    observation = {part.key: rows.frames(part, side, codec.stack) for part in codec.parts}
    if codec.mask_source:
        mask = rows.flags(f"{side}{MASK}", (codec.actions.size,))
        observation[MASK] = (mask | ~mask.any(axis=1, keepdims=True))[:, None]
    return observation
