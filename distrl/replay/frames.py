"""Frames compressed without loss, in blocks of neighbours, which LZ4 finds much alike."""

import math
from dataclasses import dataclass

import lz4.block
import numpy as np

from distrl.arrays import Array

BLOCK_FRAMES = 8
LZ4_WINDOW = 65_535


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

    def open(self, block: int) -> Array:
        """The frames of one block."""
        raw = lz4.block.decompress(self.data[self.bounds[block] : self.bounds[block + 1]])
        return np.frombuffer(raw, self.dtype).reshape(-1, *self.frame_shape)

    def unpack(self) -> Array:
        return np.concatenate([self.open(block) for block in range(len(self.bounds) - 1)])


@dataclass(frozen=True)
class PackedSelection:
    """Frames picked from blocks. It travels like this, and is unpacked beside the learner."""

    blocks: Blocks
    block: Array
    position: Array
    """The block and the place in it of each frame picked; both have the selection's shape."""

    def unpack(self) -> Array:
        """[*block.shape, *frame_shape]."""
        frames = np.empty((self.block.size, *self.blocks.frame_shape), self.blocks.dtype)
        self.unpack_into(frames, np.arange(len(frames)))
        return frames.reshape(*self.block.shape, *self.blocks.frame_shape)

    def unpack_into(self, frames: Array, rows: Array) -> None:
        """`rows` says where in `frames` each one goes. Each block is opened once.

        Neighbours in a block that are neighbours in `frames`, as a stack's are, move as one run.
        """
        order = self.block.argsort(axis=None, kind="stable")
        block, source, place = (
            one.ravel()[order].astype(int) for one in (self.block, self.position, rows)
        )
        goes_on = (np.diff(block) == 0) & (np.diff(source) == 1) & (np.diff(place) == 1)
        starts, size = np.append(0, np.flatnonzero(~goes_on) + 1), frames[0].nbytes
        lengths = np.diff(starts, append=len(order))
        runs = np.stack(
            [block[starts], source[starts] * size, place[starts] * size, lengths * size]
        )
        data, bounds = self.blocks.data.data, self.blocks.bounds.tolist()
        out, opened, raw = frames.view(np.uint8).data.cast("B"), -1, memoryview(b"")
        for number, start, to, length in runs.T.tolist():
            if number != opened:
                packed = data[bounds[number] : bounds[number + 1]]
                opened, raw = number, memoryview(lz4.block.decompress(packed))
            out[to : to + length] = raw[start : start + length]


def frames_per_block(shape: tuple[int, ...], dtype: str) -> int:
    """One, if a frame is so large that LZ4 cannot see back to the one before."""
    return BLOCK_FRAMES if math.prod(shape) * np.dtype(dtype).itemsize <= LZ4_WINDOW else 1
