"""A faiss inverted-file index over some slots. It is built once, and searched where it lies."""

import math
from typing import Any

import numpy as np

from distrl.arrays import Array
from distrl.config import extras

CELLS_PER_ROOT = 4.0
"""n keys are sorted into this many times √n cells."""
TRAINING_KEYS_PER_CELL, TRAINING_ROUNDS = 24, 4
PROBES_POWER = 1 / 16
"""For the same recall on Atari frames, the cells to search grow as this power of the keys."""
CANDIDATES_PER_NEIGHBOUR = 4
"""A search covers cells that hold, on average, at least this many keys for each that it wants."""
SCALED_SIZE = 2**12
"""A cell holds each key's offset from its centre as float16, which ends at 65,504. So keys are
scaled until their largest number is about this."""


class Segment:
    """`data` is the index in faiss's own form, and then its scale. It is never stored in a file.

    `members` has a bit for each slot, set while the slot still holds the entry that was indexed.
    """

    def __init__(self, data: Array, members: Array) -> None:
        faiss = _faiss()
        self.data = data
        self._index = faiss.read_index(faiss.ZeroCopyIOReader(faiss.swig_ptr(data), data.size))
        self._scale = data[-4:].view("<f4")[0]
        self.set_members(members)

    @staticmethod
    def build(keys: Array, slots: Array) -> "Segment":
        cells = min(len(keys), math.ceil(CELLS_PER_ROOT * math.sqrt(len(keys))))
        index = _empty_index(keys.shape[1], cells)
        index.cp.niter, index.cp.min_points_per_centroid = TRAINING_ROUNDS, 1
        index.cp.max_points_per_centroid = TRAINING_KEYS_PER_CELL
        scale = SCALED_SIZE / 2.0 ** math.frexp(max(keys.max(), -keys.min(), 1e-20))[1]
        keys = keys * np.float32(scale)
        index.train(keys)
        index.add_with_ids(keys, slots)
        return Segment._of(index, slots, scale)

    @staticmethod
    def from_arrays(
        centres: Array, sizes: Array, slots: Array, offsets: Array, scale: Array
    ) -> "Segment":
        """The inverse of `to_arrays`. Faiss trusts its input, so this checks it."""
        cells, key_size = centres.shape
        adds_up = sizes.shape == (cells,) and sizes.min() >= 0 and slots.shape == (sizes.sum(),)
        if not adds_up or offsets.shape != (len(slots), key_size):
            raise ValueError("a dictionary's index does not add up")
        index, pointer = _empty_index(key_size, cells), _faiss().swig_ptr
        index.quantizer.add(centres)
        index.is_trained, index.ntotal = True, len(slots)
        slots, codes = slots.astype(np.int64), offsets.astype("<f2", order="C").view(np.uint8)
        for cell, (size, end) in enumerate(zip(sizes.tolist(), sizes.cumsum(), strict=True)):
            if size:
                own = slice(end - size, end)
                index.invlists.add_entries(cell, size, pointer(slots[own]), pointer(codes[own]))
        return Segment._of(index, slots, scale.item())

    def to_arrays(self) -> dict[str, Array]:
        """The centres and sizes of its cells, and its members' slots and offsets, cell by cell."""
        from faiss.contrib.inspect_tools import get_invlist

        index = self._index
        slots, codes = zip(
            *(get_invlist(index.invlists, i) for i in range(index.nlist)), strict=True
        )
        cells = np.arange(index.nlist).repeat(list(map(len, slots)))
        all_slots = np.concatenate(slots)
        kept = np.isin(all_slots, self.slots())
        return {
            "centres": index.quantizer.reconstruct_n(),
            "sizes": np.bincount(cells[kept], minlength=index.nlist),
            "slots": all_slots[kept],
            "offsets": np.concatenate(codes).view("<f2")[kept],
            "scale": np.array([self._scale]),
        }

    def set_members(self, members: Array, size: int | None = None) -> None:
        faiss = _faiss()
        self.members = members
        self.size = int(np.bitwise_count(members).sum()) if size is None else size
        self._parameters = faiss.SearchParametersIVF()
        if self.size < self._index.ntotal:
            self._parameters = faiss.SearchParametersIVF(sel=faiss.IDSelectorBitmap(members))

    def slots(self) -> Array:
        return np.unpackbits(self.members, bitorder="little").nonzero()[0]

    def drop(self, slots: Array) -> None:
        """`slots` are distinct."""
        slots = slots[slots < 8 * len(self.members)]
        places, bits = slots // 8, (1 << slots % 8).astype(np.uint8)
        if dropped := int(np.count_nonzero(self.members[places] & bits)):
            members = self.members.copy()  # The old ones may have been published.
            np.bitwise_and.at(members, places, ~bits)
            self.set_members(members, self.size - dropped)

    def search(self, queries: Array, count: int, probes: int) -> tuple[Array, Array]:
        """Squared distances and slots, [B, count]. A slot of −1 is padding."""
        _faiss()
        cell_size = max(1, self.size) / self._index.nlist
        # Not `ntotal`: a file holds no evicted entry, and a loaded index must search the same.
        indexed = (self._index.nlist / CELLS_PER_ROOT) ** 2
        # Where entries were evicted, the neighbours lie further off.
        usual = round(probes * (indexed / 1e6) ** PROBES_POWER * indexed / max(1, self.size))
        needed = math.ceil(CANDIDATES_PER_NEIGHBOUR * count / cell_size)
        self._parameters.nprobe = min(self._index.nlist, max(usual, needed))
        distances, slots = self._index.search(queries * self._scale, count, params=self._parameters)
        return np.where(slots < 0, np.inf, distances) / self._scale / self._scale, slots

    @staticmethod
    def _of(index: Any, slots: Array, scale: float) -> "Segment":
        members = np.packbits(np.bincount(slots, minlength=1) > 0, bitorder="little")
        return Segment(
            np.append(_faiss().serialize_index(index), np.array([scale], "<f4").view(np.uint8)),
            members,
        )


def _empty_index(key_size: int, cells: int) -> Any:
    return _faiss().index_factory(key_size, f"IVF{cells},SQfp16")


def _faiss() -> Any:
    """Imported late, as small dictionaries do without it. Each thread keeps it to one core."""
    faiss = extras.require("faiss", "a dictionary of this size")
    faiss.omp_set_num_threads(1)
    return faiss
