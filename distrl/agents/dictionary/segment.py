"""A faiss inverted-file index over some slots. It is built once, and searched where it lies."""

import math
from typing import Any

import numpy as np

from distrl.arrays import Array

CELLS_PER_ROOT = 2.0
"""n keys are sorted into this many times √n cells."""
PROBES = 10
"""The cells that a query searches, at least."""
TRAINING_KEYS_PER_CELL, TRAINING_ROUNDS = 24, 4


class Segment:
    """`data` is the index in faiss's own form, which is published but never stored in a file.

    `members` has a bit for each slot, set while the slot still holds the entry that was indexed.
    """

    def __init__(self, data: Array, members: Array) -> None:
        faiss = _faiss()
        self.data = data
        self._index = faiss.read_index(faiss.ZeroCopyIOReader(faiss.swig_ptr(data), data.size))
        self.set_members(members)

    @staticmethod
    def build(keys: Array, slots: Array) -> "Segment":
        faiss, cells = _faiss(), min(len(keys), math.ceil(CELLS_PER_ROOT * math.sqrt(len(keys))))
        clusters = faiss.Kmeans(
            keys.shape[1],
            cells,
            niter=TRAINING_ROUNDS,
            min_points_per_centroid=1,
            max_points_per_centroid=TRAINING_KEYS_PER_CELL,
        )
        clusters.train(keys)
        return Segment._filled(clusters.centroids, keys, slots, clusters.assign(keys)[1])

    @staticmethod
    def from_arrays(centroids: Array, sizes: Array, slots: Array, keys: Array) -> "Segment":
        """The inverse of `to_arrays`. Faiss trusts its input, so this checks it."""
        cells = np.arange(len(centroids)).repeat(sizes)
        if not len(centroids) or keys.shape != (len(slots), centroids.shape[1]):
            raise ValueError("a dictionary's index does not fit its keys")
        if cells.shape != slots.shape:
            raise ValueError("a dictionary's index does not fit its cells")
        return Segment._filled(centroids, keys, slots, cells)

    def to_arrays(self) -> dict[str, Array]:
        """The centroids and sizes of its cells, and its members' slots and keys in that order."""
        from faiss.contrib.inspect_tools import get_invlist

        index = self._index
        slots, codes = zip(
            *(get_invlist(index.invlists, i) for i in range(index.nlist)), strict=True
        )
        cells = np.arange(index.nlist).repeat(list(map(len, slots)))
        all_slots = np.concatenate(slots)
        kept = np.unpackbits(self.members, bitorder="little")[all_slots].astype(bool)
        return {
            "centroids": index.quantizer.reconstruct_n(),
            "sizes": np.bincount(cells[kept], minlength=index.nlist),
            "slots": all_slots[kept],
            "keys": np.concatenate(codes).view(np.float32)[kept],
        }

    def set_members(self, members: Array) -> None:
        faiss = _faiss()
        self.members, self.size = members, int(np.bitwise_count(members).sum())
        self._parameters = faiss.SearchParametersIVF()
        if self.size < self._index.ntotal:
            self._parameters = faiss.SearchParametersIVF(sel=faiss.IDSelectorBitmap(members))

    def slots(self) -> Array:
        return np.unpackbits(self.members, bitorder="little").nonzero()[0]

    def drop(self, slots: Array) -> None:
        if len(slots := slots[slots < 8 * len(self.members)]):
            bits = np.unpackbits(self.members, bitorder="little")
            if bits[slots].any():
                bits[slots] = 0
                self.set_members(np.packbits(bits, bitorder="little"))

    def search(self, queries: Array, count: int) -> tuple[Array, Array]:
        """Squared distances and slots, [B, count]. A slot of −1 is padding."""
        _faiss()
        cell_size = max(1, self.size) / self._index.nlist
        self._parameters.nprobe = max(PROBES, math.ceil(8 * count / cell_size))
        found: tuple[Array, Array] = self._index.search(queries, count, params=self._parameters)
        return found

    @staticmethod
    def _filled(centroids: Array, keys: Array, slots: Array, cells: Array) -> "Segment":
        from faiss.contrib.ivf_tools import add_preassigned

        faiss = _faiss()
        index = faiss.index_factory(keys.shape[1], f"IVF{len(centroids)},Flat")
        index.quantizer.add(centroids)
        index.is_trained = True
        slots, cells = (np.ascontiguousarray(array, np.int64) for array in (slots, cells))
        add_preassigned(index, np.ascontiguousarray(keys, np.float32), cells, slots)
        members = np.packbits(np.bincount(slots, minlength=1) > 0, bitorder="little")
        return Segment(faiss.serialize_index(index), members)


def _faiss() -> Any:
    """Imported late, as small dictionaries do without it. Each thread keeps it to one core."""
    import faiss

    faiss.omp_set_num_threads(1)
    return faiss
