"""An array that grows, and is published in blocks so that only what changed is sent."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from distrl.arrays import Array, Changes, under

SMALLEST_BLOCK, LARGEST_BLOCK = 2**10, 2**16
"""Rows. Blocks shrink towards the growing end, so there are few, and a new row resends little."""
ROWS_PER_PATCHED = 8
"""Blocks are sent again once more than one row in so many has changed."""
GROWTH = 4
"""A new patch takes in the older ones that are at most this much larger, so there are few."""


def spans(size: int) -> Iterator[tuple[int, int]]:
    """The first row and the end of each block."""
    start, block = 0, LARGEST_BLOCK
    while start < size:
        while block > max(SMALLEST_BLOCK, size - start):
            block //= 4
        yield start, min(size, start + block)
        start += block


class Column:
    """Either it is written, as one array; or it receives blocks, and reads them in place.

    Evictions change a few rows in every block. Such rows travel as patches, which lie over the
    blocks, with the newest on top.
    """

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self.size = 0
        self._whole: Array = np.zeros((0, *shape), dtype)
        self._received: dict[str, Array] = {}
        self._blocks: dict[int, Array] = {}
        self._patches: list[tuple[Array, Array]] = []
        """As received, oldest first: rows in order, and their values."""
        self._published: set[tuple[int, int]] = set()
        self._patched: list[Array] = []
        """The rows of each patch that is published."""
        self._dirty = np.zeros(0, bool)

    def take(self, rows: Array) -> Array:
        if not self._blocks:
            return self._whole.take(rows, axis=0)
        starts = list(self._blocks)
        owner = np.searchsorted(starts, rows, side="right") - 1
        taken = np.empty((*rows.shape, *self._whole.shape[1:]), self._whole.dtype)
        for block in np.bincount(owner.ravel()).nonzero()[0].tolist():
            chosen, start = owner == block, starts[block]
            taken[chosen] = self._blocks[start].take(rows[chosen] - start, axis=0)
        for patched, values in self._patches:
            places = patched[:-1].searchsorted(rows)
            chosen = patched[places] == rows
            taken[chosen] = values[places[chosen]]
        return taken

    def rows(self) -> Array:
        """A copy of all."""
        rows = np.concatenate([*self._blocks.values()] or [self._whole[: self.size]])
        for patched, values in self._patches:
            rows[patched] = values
        return rows

    def put(self, rows: Array, values: Array | float) -> None:
        """Rows past the end make it grow, and any that they skip are zero."""
        self.size = max(self.size, int(rows.max(initial=-1)) + 1)
        if self.size > len(self._whole):
            self._reserve(2 * self.size)
        self._whole[rows] = values
        self._dirty[rows] = True

    def load(self, values: Array) -> None:
        if values.shape[1:] != self._whole.shape[1:] or values.dtype != self._whole.dtype:
            raise ValueError(f"a dictionary's column is {values.dtype}{list(values.shape)}")
        self.size, self._received, self._blocks, self._patches = 0, {}, {}, []
        self.put(np.arange(len(values)), values)

    def publish(self) -> Changes:
        """Blocks are named by their first row, and patches by their level."""
        current, levels = set(spans(self.size)), len(self._patched)
        changes: Changes = {str(start): None for start, _ in self._published - current}
        due = current - self._published
        known = min(self.size, max((end for _, end in self._published), default=0))
        rows = self._dirty[:known].nonzero()[0]
        if ROWS_PER_PATCHED * sum(map(len, [rows, *self._patched])) > known - SMALLEST_BLOCK:
            while self._patched:
                self._dirty[self._patched.pop()] = True
            due |= {(start, end) for start, end in current if self._dirty[start:end].any()}
        elif len(rows):
            while self._patched and len(self._patched[-1]) <= GROWTH * len(rows):
                rows = np.union1d(self._patched.pop(), rows)
            level = len(self._patched)
            changes |= {f"rows/{level}": rows, f"patches/{level}": self._whole[rows]}
            self._patched.append(rows)
        for level in range(len(self._patched), levels):
            changes |= {f"rows/{level}": None, f"patches/{level}": None}
        changes |= {str(start): self._whole[start:end].copy() for start, end in sorted(due)}
        self._published, self._dirty[: self.size] = current, False
        return changes

    def receive(self, changes: Changes) -> None:
        arrays = self._received | changes
        self._received = held = {name: one for name, one in arrays.items() if one is not None}
        starts = sorted(int(name) for name in held if name.isdecimal())
        self._blocks = {start: held[str(start)] for start in starts}
        levels = range(len(under("rows", held)))
        self._patches = [(held[f"rows/{level}"], held[f"patches/{level}"]) for level in levels]
        self.size = sum(map(len, self._blocks.values()))

    def _reserve(self, rows: int) -> None:
        """Rows that are never written take no memory."""
        grown = np.zeros((rows, *self._whole.shape[1:]), self._whole.dtype)
        grown[: len(self._whole)] = self._whole
        self._whole = grown
        self._dirty = np.pad(self._dirty, (0, rows - len(self._dirty)))
