"""One action's entries, and the search for their nearest."""

import numpy as np
import torch

from distrl.arrays import Array, Changes, prefixed, under
from distrl.networks.dictionary.columns import Column
from distrl.networks.dictionary.segment import Segment


class Dictionary:
    """An entry lives in a slot, and is a key, a value and the hash of its observation.

    Each slot is either `fresh`, and searched exactly, or in one of the `segments`. A segment keeps
    the keys that it was built from, so it still finds an entry whose key has moved a little.
    """

    def __init__(self, key_size: int, probes: int) -> None:
        self._key_size, self._probes = key_size, probes
        self.keys = Column((key_size,), np.float32)
        self.values = Column((), np.float32)
        self.hashes = Column((), np.int64)
        self.fresh: Array = np.zeros(0, np.int64)
        """In order. It is replaced, and never changed."""
        self.segments: list[Segment] = []
        self._columns = {"keys": self.keys, "values": self.values, "hashes": self.hashes}
        self._exact: _Exact | None = None
        self._exchanged: dict[str, Array] = {}
        """The search's arrays, as last published or received."""

    def __len__(self) -> int:
        return self.values.size

    def nearest(self, queries: Array, count: int) -> Array:
        """[B, at most count]: the slots nearest to each query. A slot of −1 is padding."""
        found = [segment.search(queries, count, self._probes) for segment in self.segments]
        if len(self.fresh):
            if self._exact is None or self._exact.slots is not self.fresh:
                self._exact = _Exact(self.fresh, self.keys.take(self.fresh))
            found.append(self._exact.search(queries, count))
        if len(found) < 2:
            return found[0][1] if found else np.zeros((len(queries), 0), np.int64)
        distances, slots = map(np.hstack, zip(*found, strict=True))
        return np.take_along_axis(slots, distances.argpartition(count)[:, :count], axis=1)

    def move(self, slots: Array, keys: Array) -> None:
        """Changes the keys of distinct slots by a little."""
        self.keys.put(slots, keys)
        if self._exact is not None:
            self._exact.move(slots, keys)

    def publish(self) -> Changes:
        changes: Changes = {}
        for name, column in self._columns.items():
            changes |= prefixed(name, column.publish())
        arrays = {"fresh": self.fresh}
        for level, segment in enumerate(self.segments):
            arrays |= {f"data/{level}": segment.data, f"members/{level}": segment.members}
        for name in sorted(arrays.keys() | self._exchanged.keys()):
            if arrays.get(name) is not self._exchanged.get(name):
                changes[f"search/{name}"] = arrays.get(name)
        self._exchanged = arrays
        return changes

    def receive(self, changes: Changes) -> None:
        for name, column in self._columns.items():
            column.receive(under(name, changes))
        arrays = self._exchanged | under("search", changes)
        self._exchanged = {name: array for name, array in arrays.items() if array is not None}
        self.fresh, self._exact = self._exchanged["fresh"], None
        data, members = under("data", self._exchanged), under("members", self._exchanged)
        opened = {id(segment.data): segment for segment in self.segments}
        self.segments = []
        for level in map(str, range(len(data))):
            self.segments.append(
                opened.get(id(data[level])) or Segment(data[level], members[level])
            )
            if self.segments[-1].members is not members[level]:
                self.segments[-1].set_members(members[level])

    def state_dict(self) -> dict[str, Array]:
        state = {name: column.rows() for name, column in self._columns.items()}
        for level, segment in enumerate(self.segments):
            state |= prefixed(f"segments/{level}", segment.to_arrays())
        return state

    def load_state_dict(self, state: dict[str, Array]) -> None:
        for name, column in self._columns.items():
            column.load(state[name])
        if not self.keys.size == self.values.size == self.hashes.size:
            raise ValueError("a dictionary's columns differ in length")
        self.segments, is_fresh = [], np.ones(len(self), bool)
        while arrays := under(f"segments/{len(self.segments)}", state):
            is_fresh[arrays["slots"]] = False
            if arrays["centres"].shape[1:] != (self._key_size,):
                raise ValueError("a dictionary's index does not fit its keys")
            self.segments.append(Segment.from_arrays(**arrays))
        self.fresh = is_fresh.nonzero()[0]


class _Exact:
    """Search by one matrix product. Keys are centred, or far ones would drown in rounding."""

    def __init__(self, slots: Array, keys: Array) -> None:
        self.slots, self._centre = slots, keys.mean(axis=0)
        self._keys = np.subtract(keys, self._centre, out=keys)
        self._norms = _squares(self._keys)

    def search(self, queries: Array, count: int) -> tuple[Array, Array]:
        centred = queries - self._centre
        norms, rows, keys = map(torch.from_numpy, (self._norms, centred, self._keys))
        distances = torch.addmm(norms, rows, keys.T, alpha=-2)
        least, places = distances.topk(min(count, len(keys)), largest=False, sorted=False)
        return least.numpy() + _squares(centred)[:, None], self.slots[places.numpy()]

    def move(self, slots: Array, keys: Array) -> None:
        places = self.slots.searchsorted(slots).clip(max=len(self.slots) - 1)
        here = self.slots[places] == slots
        self._keys[places[here]] = centred = keys[here] - self._centre
        self._norms[places[here]] = _squares(centred)


def _squares(rows: Array) -> Array:
    squares: Array = np.einsum("nd,nd->n", rows, rows)
    return squares
