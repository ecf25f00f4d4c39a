"""An array that grows, and is published in blocks so that only what changed is sent."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from distrl.arrays import Array, Changes

SMALLEST_BLOCK, LARGEST_BLOCK = 2**10, 2**16
"""Rows. Blocks shrink towards the growing end, so there are few, and a new row resends little."""


def spans(size: int) -> Iterator[tuple[int, int]]:
    """The first row and the end of each block."""
    start, block = 0, LARGEST_BLOCK
    while start < size:
        while block > max(SMALLEST_BLOCK, size - start):
            block //= 4
        yield start, min(size, start + block)
        start += block


class Column:
    """Either it is written, as one array; or it receives blocks, and reads them in place."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self.size = 0
        self._whole: Array = np.zeros((0, *shape), dtype)
        self._received: dict[int, Array] = {}
        self._published: set[tuple[int, int]] = set()
        self._dirty = np.zeros(0, bool)
        """One flag for each smallest block."""

    def take(self, rows: Array) -> Array:
        if not self._received:
            return self._whole.take(rows, axis=0)
        starts = list(self._received)
        owner = np.searchsorted(starts, rows, side="right") - 1
        taken = np.empty((*rows.shape, *self._whole.shape[1:]), self._whole.dtype)
        for block in np.bincount(owner.ravel()).nonzero()[0].tolist():
            chosen, start = owner == block, starts[block]
            taken[chosen] = self._received[start].take(rows[chosen] - start, axis=0)
        return taken

    def rows(self) -> Array:
        """A copy of all."""
        return np.concatenate([*self._received.values()] or [self._whole[: self.size]])

    def put(self, rows: Array, values: Array | float) -> None:
        """Rows past the end make it grow, and any that they skip are zero."""
        self.size = max(self.size, int(rows.max(initial=-1)) + 1)
        if self.size > len(self._whole):
            self._reserve(2 * self.size)
        self._whole[rows] = values
        self._dirty[rows // SMALLEST_BLOCK] = True

    def load(self, values: Array) -> None:
        if values.shape[1:] != self._whole.shape[1:] or values.dtype != self._whole.dtype:
            raise ValueError(f"a dictionary's column is {values.dtype}{list(values.shape)}")
        self.size, self._received = 0, {}
        self.put(np.arange(len(values)), values)

    def publish(self) -> Changes:
        """Blocks are named by their first row."""
        current = set(spans(self.size))
        changes: Changes = {str(start): None for start, _ in self._published - current}
        for start, end in sorted(current):
            is_dirty = self._dirty[start // SMALLEST_BLOCK : -(-end // SMALLEST_BLOCK)].any()
            if is_dirty or (start, end) not in self._published:
                changes[str(start)] = self._whole[start:end].copy()
        self._published, self._dirty[:] = current, False
        return changes

    def receive(self, changes: Changes) -> None:
        blocks = self._received | {int(name): block for name, block in changes.items()}
        self._received = {
            start: block for start in sorted(blocks) if (block := blocks[start]) is not None
        }
        self.size = sum(map(len, self._received.values()))

    def _reserve(self, rows: int) -> None:
        """Rows that are never written take no memory."""
        grown = np.zeros((rows, *self._whole.shape[1:]), self._whole.dtype)
        grown[: len(self._whole)] = self._whole
        self._whole = grown
        self._dirty = np.pad(self._dirty, (0, rows // SMALLEST_BLOCK + 1 - len(self._dirty)))
