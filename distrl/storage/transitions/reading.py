"""From a Parquet table of transitions, which anyone may have written, to chunks."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from distrl.arrays import MASK, Array, Observation, Shape, prefixed, under
from distrl.envs.spaces.codec import Codec
from distrl.envs.spaces.parts import Part
from distrl.errors import InputError
from distrl.replay.chunk import NO_ACTOR, Chunk, ChunkId
from distrl.storage.transitions.columns import GROUP_BYTES, SIDES, from_column, name_of
from distrl.storage.transitions.tables import OPTIONAL, Columns, Table

MOST_ROWS = 2048
"""In a chunk. Shards are dealt whole chunks, and a window ends with its chunk."""

Steps = dict[str, Array]
"""Encoded rows: their observations under `now` and `then`, and the rest under `steps`."""


class TransitionFile:
    """A file, or a folder of files that are read as one."""

    def __init__(self, place: Path, codec: Codec) -> None:
        wanted = [name_of(part, side) for side in SIDES for part in codec.parts]
        wanted += [f"{side}{MASK}" for side in SIDES if codec.mask_source]
        self._table = Table(place, [*wanted, "action", "reward", "terminated", *OPTIONAL])
        self._codec, self.rows = codec, self._table.rows
        if not self.rows:
            raise InputError("it has no rows.")

    def chunks(self) -> Iterator[Chunk]:
        rows = min(MOST_ROWS, max(1, GROUP_BYTES // (self._codec.stack * self._codec.frame_bytes)))
        for number, steps in enumerate(_regrouped(self._steps(rows), rows)):
            yield _chunk(steps, self._codec, ChunkId(NO_ACTOR, 0, number))

    def _steps(self, rows: int) -> Iterator[Steps]:
        for file in self._table.files:
            with self._table.blaming(file):
                for columns in self._table.batches(file, rows):
                    yield _encoded(_Rows(columns), self._codec)


class _Rows:
    def __init__(self, columns: Columns) -> None:
        self._columns = columns

    def numbers(self, name: str, shape: Shape = ()) -> Array:
        return from_column(self._columns[name], name, shape)

    def flags(self, name: str, shape: Shape = ()) -> Array:
        if name not in self._columns:
            return np.zeros(len(self._columns["reward"]), bool)
        values = self.numbers(name, shape)
        if not np.isin(values, (0, 1)).all():
            raise InputError(f"column `{name}` holds values other than true and false.")
        return values.astype(bool)

    def frames(self, part: Part, side: str, stack: int) -> Array:
        """[rows, stack, *part.shape]."""
        name = name_of(part, side)
        shape = (stack, *part.env_shape) if stack > 1 else part.env_shape
        values = from_column(self._columns[name], name, shape, takes_bytes=True)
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


def _encoded(rows: _Rows, codec: Codec) -> Steps:
    now, then = (_observation(rows, codec, side) for side in SIDES)
    steps = {name: rows.flags(name) for name in ("terminated", *OPTIONAL)}
    steps["truncated"] &= ~steps["terminated"]
    steps["reward"] = rows.numbers("reward").astype(np.float64)
    if np.abs(steps["reward"]).max() > np.finfo(np.float32).max:
        raise InputError("column `reward` holds a number too large for float32. Drop that row.")
    actions = rows.numbers("action", codec.actions.shape)
    try:
        # Scaling would overflow a narrow type.
        with np.errstate(over="ignore"):
            steps["action"] = codec.actions.encode(actions + np.int64(0))
    except InputError as error:
        raise InputError(f"column `action`: {error}") from None
    for part in codec.parts:
        if not np.array_equal(now[part.key][:, 1:], then[part.key][:, :-1]):
            raise InputError(
                f"column `{name_of(part, 'next_')}` is not `{name_of(part, '')}` moved on by one "
                "frame. Give each stack with its oldest frame first."
            )
    return prefixed("now", now) | prefixed("then", then) | prefixed("steps", steps)


def _regrouped(pieces: Iterable[Steps], rows: int) -> Iterator[Steps]:
    """So many `rows` at a time, wherever files and row groups end. No piece has more."""
    held: Steps = {}
    for piece in pieces:
        held = {key: np.concatenate([held[key], piece[key]]) for key in held} or piece
        if (count := len(held["steps/reward"])) >= rows:
            yield {key: values[:rows] for key, values in held.items()}
            held = {key: values[rows:] for key, values in held.items() if count > rows}
    if held:
        yield held


def _chunk(rows: Steps, codec: Codec, identity: ChunkId) -> Chunk:
    """Rows that follow on from each other become one run, so that n-step windows span them."""
    now, then, steps = (under(group, rows) for group in ("now", "then", "steps"))
    follows = ~(steps["terminated"] | steps["truncated"])[:-1]
    for part in codec.parts:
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
    return Chunk(
        identity, dict(frames), stepped=stepped, owned=owned, columns={}, states={}, **columns
    )


def _observation(rows: _Rows, codec: Codec, side: str) -> Observation:
    observation = {part.key: rows.frames(part, side, codec.stack) for part in codec.parts}
    if codec.mask_source:
        mask = rows.flags(f"{side}{MASK}", (codec.actions.mask_size,))
        observation[MASK] = (mask | ~mask.any(axis=1, keepdims=True))[:, None]
    return observation
