"""The device cache: the replay's frames on the learner's device, each sent there once."""

import dataclasses
import math
import threading
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from distrl.arrays import MASK, Array, Observation
from distrl.envs.spaces.codec import Codec
from distrl.networks.devices import Gather, Transfer, as_dtype
from distrl.replay.frames import Blocks, PackedSelection, Unpacker
from distrl.replay.samples import AGES, ROWS, CacheState, NewRows, Sample, ShardStatus

PIECE_BYTES = 2**22
"""Frames cross to a GPU so many bytes at a time."""


@dataclass(frozen=True)
class CacheSpec:
    codec: Codec
    shards: int
    capacity: int
    """The transitions of one shard."""
    rows: int
    """Of one shard's ring."""

    @property
    def columns(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and type of each part of a frame."""
        columns = {part.key: (part.shape, part.dtype) for part in self.codec.parts}
        mask = {MASK: ((self.codec.actions.mask_size,), "bool")} if self.codec.mask_source else {}
        return columns | mask

    @property
    def nbytes(self) -> int:
        return self.shards * self.rows * sum(_nbytes(*one) for one in self.columns.values())

    def grown(self, status: ShardStatus, rows: int) -> "CacheSpec":
        """For a shard that holds more `rows` than its ring, as it does with short episodes."""
        when_full = rows * self.capacity / status.size
        return CacheSpec(self.codec, self.shards, self.capacity, math.ceil(1.2 * when_full))


class DeviceCache:
    """One ring of frames for each shard, side by side in one tensor, so a batch is one gather.

    The loader's thread calls `add` for each shard's reply, and then `lend`. The updates' thread
    calls `release` when the device has finished with those batches. A ring is a little larger than
    its shard, so that rows outlive their eviction. Where that is not enough, `add` waits.
    """

    def __init__(self, spec: CacheSpec, device: torch.device, transfer: Transfer) -> None:
        self.spec, self._transfer = spec, transfer
        self._rings = {
            key: torch.empty(
                spec.shards * spec.rows, _nbytes(*one), dtype=torch.uint8, device=device
            )
            for key, one in spec.columns.items()
        }
        self._held = [_Rows(restart=-1, first=0, end=0)] * spec.shards
        self._lent: deque[list[_Rows]] = deque()
        self._released = threading.Condition()

    def state(self, shard: int, most_bytes: float) -> CacheState:
        held = self._held[shard]
        return CacheState(held.restart, held.end, self.spec.rows, most_bytes)

    def add(self, status: ShardStatus, new: NewRows) -> None:
        shard, size = status.shard, self.spec.rows
        rows = _Rows(status.restart, new.held.start, new.sent.stop)
        with self._released:
            self._released.wait_for(
                lambda: all(one[shard].outlast(rows, size) for one in self._lent)
            )
        for key, frames in new.frames.items():
            self._write(self._rings[key][shard * size : (shard + 1) * size], new.sent, frames)
        self._held[shard] = rows

    def located(self, sample: Sample) -> Sample:
        """The sample, with its `ROWS` turned into places in the rings."""
        if (rows := sample.frames.get(ROWS)) is None:
            return sample
        shard, size = sample.status.shard, self.spec.rows
        # They span less than a lap, and a subtraction is quicker than a remainder.
        places = cast(Array, rows) - (self._held[shard].first // size - shard) * size
        places -= size * (places >= (shard + 1) * size)
        return dataclasses.replace(sample, frames=sample.frames | {ROWS: places})

    def gather(self, located: Observation) -> dict[str, Gather]:
        """The observations whose `ROWS` and `AGES` these are, each [batches, batch size]."""
        newest, size, stack = located[ROWS], self.spec.rows, self.spec.codec.stack
        stacks, in_ring = np.empty((*newest.shape, stack), np.int64), newest - newest // size * size
        for index in range(stack):
            back = np.minimum(located[AGES], stack - 1 - index)
            stacks[..., index] = newest - back
            stacks[..., index][in_ring < back] += size
        places = self._transfer.send({ROWS: stacks})[0][ROWS]
        return {
            key: Gather(
                self._rings[key], places[..., -1] if key == MASK else places, shape, as_dtype(dtype)
            )
            for key, (shape, dtype) in self.spec.columns.items()
        }

    def equals_streamed(self, located: Sample) -> bool:
        """Whether it gives the very bytes of the frames that the shard has `streamed` beside."""
        for key, frames in located.streamed.items():
            if isinstance(frames, PackedSelection):
                places = np.arange(frames.block.size).reshape(frames.block.shape)
                frames = Unpacker().selections([frames], [places])[places]
            first = {k: cast(Array, v)[:, : frames.shape[1]] for k, v in located.frames.items()}
            cached = self.gather(first)[key].take(slice(None)).cpu().numpy()
            if cached.tobytes() != (frames[..., -1, :] if key == MASK else frames).tobytes():
                return False
        return True

    def lend(self) -> None:
        """Keeps all that the shards hold now, until the matching `release`."""
        with self._released:
            self._lent.append(list(self._held))

    def release(self) -> None:
        with self._released:
            self._lent.popleft()
            self._released.notify()

    def close(self) -> None:
        """Frees the rings, once they are no longer lent. Batches may still point to them."""
        with self._released:
            self._released.wait_for(lambda: not self._lent)
        for ring in self._rings.values():
            ring.data = ring.new_empty(0)

    def _write(self, ring: Tensor, rows: range, frames: Array | Blocks) -> None:
        """Each block is copied as soon as it is unpacked, while it is in the CPU's cache."""
        blocks = frames.opened() if isinstance(frames, Blocks) else iter([frames.tobytes()])
        row, rest, step = rows.start, memoryview(b""), max(1, PIECE_BYTES // ring.shape[1])
        while row < rows.stop:
            piece = ring[row % len(ring) :][: min(step, rows.stop - row)]
            with self._transfer.writing(piece) as out:
                while out:
                    rest = rest or memoryview(next(blocks))
                    size = min(len(out), len(rest))
                    out[:size] = rest[:size]
                    out, rest = out[size:], rest[size:]
            row += len(piece)


class _Rows(NamedTuple):
    """Those of one start of a shard, from `first` up to `end`."""

    restart: int
    first: int
    end: int

    def outlast(self, later: "_Rows", size: int) -> bool:
        """Whether they are all still in a ring of this size, once it holds the later ones."""
        is_empty = self.end <= self.first
        return is_empty or (later.restart == self.restart and later.end - self.first <= size)


def _nbytes(shape: tuple[int, ...], dtype: str) -> int:
    return math.prod(shape) * np.dtype(dtype).itemsize
