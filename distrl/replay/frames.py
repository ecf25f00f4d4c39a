"""Frames compressed without loss, in blocks of neighbours, which LZ4 finds much alike."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

import lz4.block
import numpy as np

from distrl.arrays import Array

BLOCK_FRAMES = 8
LZ4_WINDOW = 65_535

Allocate = Callable[[tuple[int, ...], str], Array]
"""Makes an empty array, from its shape and type."""


@dataclass(frozen=True)
class Blocks:
    """Compressed blocks, end to end."""

    data: Array
    bounds: Array
    """[blocks + 1]: where each starts in `data`."""
    frame_shape: tuple[int, ...]
    dtype: str

    @staticmethod
    def join(blocks: list[bytes], frame_shape: tuple[int, ...], dtype: str) -> "Blocks":
        bounds = np.cumsum([0, *map(len, blocks)])
        return Blocks(np.frombuffer(b"".join(blocks), np.uint8), bounds, frame_shape, dtype)

    @staticmethod
    def pack(frames: Array) -> "Blocks":
        shape, dtype = frames.shape[1:], str(frames.dtype)
        size = frames_per_block(shape, dtype)
        blocks = [
            lz4.block.compress(np.ascontiguousarray(frames[first : first + size]).view(np.uint8))
            for first in range(0, len(frames), size)
        ]
        return Blocks.join(blocks, shape, dtype)

    def opened(self) -> Iterator[bytes]:
        """The frames of each block in turn."""
        data = self.data.data
        return (lz4.block.decompress(data[a:b]) for a, b in pairwise(self.bounds.tolist()))

    def unpack(self) -> Array:
        frames = np.frombuffer(bytearray().join(self.opened()), self.dtype)
        return frames.reshape(-1, *self.frame_shape)


@dataclass(frozen=True)
class PackedSelection:
    """Frames picked from blocks. It travels like this, and is unpacked beside the learner."""

    blocks: Blocks
    block: Array
    position: Array
    """The block and the place in it of each frame picked; both have the selection's shape."""

    def runs(self, rows: Array) -> Array:
        """[runs, 4]: a block, the first frame in it, the first of `rows`, and how many frames.

        `rows` says where each frame goes. Neighbours in a block that stay neighbours, as a stack's
        do, are one run. The runs are in the order of their blocks.
        """
        order = self.block.argsort(axis=None, kind="stable")
        block, source, place = (
            one.ravel()[order].astype(int) for one in (self.block, self.position, rows)
        )
        goes_on = (np.diff(block) == 0) & (np.diff(source) == 1) & (np.diff(place) == 1)
        starts = np.append(0, np.flatnonzero(~goes_on) + 1)
        lengths = np.diff(starts, append=len(order))
        return np.stack([block[starts], source[starts], place[starts], lengths], axis=1)


class Unpacker:
    """Unpacks into arrays from `allocate`. LZ4 releases the GIL, so several threads gain."""

    def __init__(self, threads: int = 1, allocate: Allocate = np.empty) -> None:
        self._threads, self._allocate = threads, allocate
        self._map = ThreadPoolExecutor(threads).map if threads > 1 else map

    def selections(self, selections: list[PackedSelection], rows: list[Array]) -> Array:
        """[frames, *frame_shape]. `rows` says where each selection's frames go."""
        first = selections[0].blocks
        frames = self._allocate((sum(one.size for one in rows), *first.frame_shape), first.dtype)
        jobs = [
            (selection.blocks, some)
            for selection, places in zip(selections, rows, strict=True)
            for some in np.array_split(selection.runs(places), self._threads)
        ]
        list(self._map(lambda job: _copy_runs(job[0], job[1], frames), jobs))
        return frames


def _copy_runs(blocks: Blocks, runs: Array, frames: Array) -> None:
    """Opens each block once."""
    data, bounds, size = blocks.data.data, blocks.bounds.tolist(), frames[0].nbytes
    out, opened, raw = frames.view(np.uint8).data.cast("B"), -1, memoryview(b"")
    for number, start, to, length in (runs * [1, size, size, size]).tolist():
        if number != opened:
            packed = data[bounds[number] : bounds[number + 1]]
            opened, raw = number, memoryview(lz4.block.decompress(packed))
        out[to : to + length] = raw[start : start + length]


def frames_per_block(shape: tuple[int, ...], dtype: str) -> int:
    """One, if a frame is so large that LZ4 cannot see back to the one before."""
    return BLOCK_FRAMES if math.prod(shape) * np.dtype(dtype).itemsize <= LZ4_WINDOW else 1
