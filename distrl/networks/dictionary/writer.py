"""Writing to a dictionary: one entry for each observation, and the least recently used go."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from distrl.arrays import Array, State
from distrl.networks.dictionary.columns import Column
from distrl.networks.dictionary.dictionary import Dictionary
from distrl.networks.dictionary.indexer import Indexer

Rule = Callable[[Array, Array, Array], Array]
"""New values [entries], from the old ones (NaN for a new entry), and from the entry and the return
of each visit, in the order of the visits."""


class Visits(NamedTuple):
    """Steps that took one action, oldest first."""

    keys: Array
    hashes: Array
    returns: Array


class DictionaryWriter:
    def __init__(self, dictionary: Dictionary, capacity: int, exact_entries: int) -> None:
        self._dictionary, self._capacity = dictionary, capacity
        self._indexer, self._slots = Indexer(dictionary, exact_entries), _Slots(dictionary.hashes)
        self._used, self._clock = Column((), np.int64), 0
        self._oldest: Array = np.zeros((0, 2), np.int64)
        """The next slots to evict, each with its last use. One that was used since is skipped."""
        self.touch(np.arange(len(dictionary)))

    def write(self, visits: Visits, rule: Rule, refresh_keys: bool) -> Array:
        """Returns the slots that now hold a new entry. No visited entry is evicted for another."""
        dictionary = self._dictionary
        last, entry = _distinct(visits.hashes)
        slots = self._slots.find(visits.hashes[last])
        is_new = slots < 0
        old = np.full(len(slots), np.nan)
        old[~is_new] = dictionary.values.take(slots[~is_new])
        values = rule(old, entry, visits.returns)

        last, slots, is_new, values = (
            array[-self._capacity :] for array in (last, slots, is_new, values)
        )
        self.touch(slots[~is_new])
        slots[is_new] = self._vacate(int(is_new.sum()))
        self._used.put(slots, self._clock + 1 + np.arange(len(slots)))
        self._clock += len(slots)

        keyed = is_new | refresh_keys
        dictionary.values.put(slots, values)
        dictionary.keys.put(slots[keyed], visits.keys[last[keyed]])
        self._slots.assign(slots[is_new], visits.hashes[last[is_new]])
        if keyed.any():
            self._indexer.rewritten(slots[keyed])
        return slots[is_new]

    def touch(self, slots: Array) -> None:
        """Marks entries as used now."""
        self._clock += 1
        self._used.put(slots, self._clock)

    def state_dict(self) -> State:
        return {"used": self._used.rows(), "clock": np.array(self._clock)}

    def load_state_dict(self, state: State) -> None:
        """The dictionary is loaded first."""
        self._used.load(state["used"])
        self._oldest = self._oldest[:0]
        self._clock, self._slots = int(state["clock"]), _Slots(self._dictionary.hashes)

    def _vacate(self, count: int) -> Array:
        size = len(self._dictionary)
        slots = np.arange(size, min(size + count, self._capacity))
        while wanted := count - len(slots):
            if not len(self._oldest):
                self._line_up(wanted + size // 16)
            front, used = self._oldest[: wanted + 256].T
            places = (self._used.take(front) == used).nonzero()[0][:wanted]
            self._oldest = self._oldest[places[-1] + 1 if len(places) == wanted else len(front) :]
            self._used.put(front[places], self._clock + 1)  # Or it could line up again.
            slots = np.append(slots, front[places])
        return slots

    def _line_up(self, count: int) -> None:
        """One pass over all entries serves many writes. Ties go by slot, also after a resume."""
        used = self._used.rows()
        last = min(count, len(used)) - 1
        slots = (used <= np.partition(used, last)[last]).nonzero()[0]
        slots = slots[used[slots].argsort(kind="stable")]
        self._oldest = np.stack([slots, used[slots]], axis=1)


class _Slots:
    """Finds a hash's slot: in a sorted array, or among the few assigned since that was sorted."""

    def __init__(self, hashes: Column) -> None:
        self._hashes = hashes
        self._sort()

    def find(self, hashes: Array) -> Array:
        """−1 where there is none."""
        slots = np.array([self._recent.get(one, -1) for one in hashes.tolist()], np.int64)
        if len(self._order):
            places = self._sorted.searchsorted(hashes).clip(max=len(self._order) - 1)
            slots = np.where(slots < 0, self._order[places], slots)
        known = slots >= 0
        # The slot may have gone to another observation since.
        known[known] = self._hashes.take(slots[known]) == hashes[known]
        return np.where(known, slots, -1)

    def assign(self, slots: Array, hashes: Array) -> None:
        self._hashes.put(slots, hashes)
        self._recent.update(zip(hashes.tolist(), slots.tolist(), strict=True))
        if len(self._recent) > 16 + self._hashes.size // 16:
            self._sort()

    def _sort(self) -> None:
        hashes = self._hashes.rows()
        self._order = hashes.argsort()
        self._sorted = hashes[self._order]
        self._recent: dict[int, int] = {}


def _distinct(hashes: Array) -> tuple[Array, Array]:
    """The last visit of each observation, in order; and for each visit, which of those it is."""
    _, from_end, inverse = np.unique(hashes[::-1], return_index=True, return_inverse=True)
    order = (-from_end).argsort()
    return len(hashes) - 1 - from_end[order], order.argsort()[inverse[::-1]]
