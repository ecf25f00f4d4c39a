"""A sum tree with eight children to a node, so that a node's children fill one cache line.

All levels lie in one float64 array, root first. Parents are recomputed from their children and
never adjusted by a difference, so no error builds up. Batches go level by level, which lets the
cache misses of different items overlap.
"""

import numpy as np

from distrl.arrays import Array
from distrl.compiled import compiled

WIDTH = 8


class SumTree:
    def __init__(self, capacity: int) -> None:
        sizes = [-(-capacity // WIDTH) * WIDTH]
        while sizes[0] > WIDTH:
            sizes.insert(0, -(-sizes[0] // WIDTH**2) * WIDTH)
        self._starts = np.cumsum([0, WIDTH, *sizes[:-1]], dtype=np.int64)
        padded = np.zeros(WIDTH + sum(sizes) + WIDTH)
        misalignment = padded.ctypes.data % 64 // 8
        self._nodes = padded[-misalignment % WIDTH :]
        self.leaves = self._nodes[self._starts[-1] :][:capacity]
        """The mass of each slot, which is its priority to the power α. For reading."""

    @property
    def total(self) -> float:
        return float(self._nodes[0])

    def set(self, slots: Array, masses: Array) -> None:
        """Gives slots new masses. Of two for one slot, the later holds."""
        _set(self._nodes, self._starts, np.array(slots, np.int64), np.array(masses, np.float64))

    def find(self, targets: Array) -> Array:
        """The slot in which each cumulative mass falls; never one of mass zero."""
        return _find(self._nodes, self._starts, np.array(targets, np.float64))


@compiled
def _set(nodes: Array, starts: Array, slots: Array, masses: Array) -> None:
    for item in range(len(slots)):
        nodes[starts[-1] + slots[item]] = masses[item]
    for level in range(len(starts) - 1, 0, -1):
        children, parents = starts[level], starts[level - 1]
        for item in range(len(slots)):
            parent = slots[item] // WIDTH
            first = np.uint64(children + parent * WIDTH)
            total = 0.0
            for child in range(WIDTH):
                total += nodes[first + np.uint64(child)]
            nodes[np.uint64(parents + parent)] = total
            slots[item] = parent


@compiled
def _find(nodes: Array, starts: Array, targets: Array) -> Array:
    slots = np.zeros(len(targets), np.int64)
    sums = np.zeros(WIDTH)
    for level in range(1, len(starts)):
        children = starts[level]
        for item in range(len(targets)):
            # Unsigned indices spare numba its check for negative ones.
            first = np.uint64(children + slots[item] * WIDTH)
            target, chosen, running = targets[item], 0, 0.0
            # Counted and not searched, since a branch here would be a coin toss.
            for child in range(WIDTH - 1):
                running += nodes[first + np.uint64(child)]
                sums[child + 1] = running
                chosen += running <= target
            # A target that rounding has pushed past the end stays on a filled slot.
            while nodes[first + np.uint64(chosen)] == 0 and chosen > 0:
                chosen -= 1
            targets[item] = target - sums[np.uint64(chosen)]
            slots[item] = slots[item] * WIDTH + chosen
    return slots
