"""Moving a dictionary's fresh entries into segments, on a thread of its own."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from distrl.arrays import Array
from distrl.networks.dictionary.dictionary import Dictionary
from distrl.networks.dictionary.segment import Segment

GROWTH = 4
"""A new segment takes in the older ones that are at most this much larger, so there are few."""
SLOTS_PER_WRITE = 64
"""A segment of n slots has until n / 64 more entries were written to be ready."""


@dataclass
class _Build:
    segment: Future[Segment]
    level: int
    writes_left: int
    written: list[Array] = field(default_factory=list)


class Indexer:
    """A segment is put to use after a set number of writes, so that a seed gives the same run."""

    def __init__(self, dictionary: Dictionary, exact_entries: int) -> None:
        self._dictionary, self._exact_entries = dictionary, exact_entries
        self._build: _Build | None = None

    def rewritten(self, slots: Array) -> None:
        """Call it when `slots` have been given new keys."""
        dictionary = self._dictionary
        dictionary.fresh = np.union1d(dictionary.fresh, slots)
        for segment in dictionary.segments:
            segment.drop(slots)
        if self._build is not None:
            self._build.written.append(slots)
            self._build.writes_left -= len(slots)
            if self._build.writes_left <= 0:
                self._finish(self._build)
        if self._build is None and len(dictionary.fresh) > self._exact_entries:
            self._start()

    def _start(self) -> None:
        dictionary = self._dictionary
        slots, level = dictionary.fresh, len(dictionary.segments)
        while level and dictionary.segments[level - 1].size <= GROWTH * len(slots):
            level -= 1
            slots = np.append(dictionary.segments[level].slots(), slots)
        pool = ThreadPoolExecutor(1)
        segment = pool.submit(Segment.build, dictionary.keys.take(slots), slots)
        pool.shutdown(wait=False)
        grace = max(self._exact_entries // 8, len(slots) // SLOTS_PER_WRITE)
        self._build = _Build(segment, level, grace)

    def _finish(self, build: _Build) -> None:
        dictionary, segment = self._dictionary, build.segment.result()
        dictionary.fresh = np.unique(np.concatenate(build.written))
        segment.drop(dictionary.fresh)
        dictionary.segments[build.level :] = [segment]
        self._build = None
