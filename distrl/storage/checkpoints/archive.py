"""The replay's copy on the driver's disk: pulling new chunks from shards, and serving them back."""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from distrl.arrays import Array, State
from distrl.replay.chunk import Chunk
from distrl.replay.samples import UnsavedChunks
from distrl.storage.checkpoints.chunk_files import ChunkFile, read_chunk_file, write_chunk_file

Call = Callable[..., Any]
"""`call(shard, method, *arguments)` calls a `Shard`'s method, or raises `ShardGone`."""
_STORED_NAMES = ("packs", "weights", "weights_end", "dropped_updates")


class ShardGone(Exception):
    """The shard has died, or is not yet restored."""


@dataclass
class SavedShard:
    """What is saved of one shard."""

    chunk_files: list[ChunkFile] = field(default_factory=list)
    masses: Array = field(default_factory=lambda: np.zeros(0))
    masses_end: int = 0
    """`masses` are those of the transitions up to this number, and are newer than the files'."""
    dropped_updates: int = 0

    @property
    def end(self) -> int:
        return self.chunk_files[-1].end if self.chunk_files else 0

    def state_dict(self) -> State:
        return dict(zip(_STORED_NAMES, vars(self).values(), strict=True))

    @staticmethod
    def from_state(state: State) -> "SavedShard":
        chunk_files, *others = (state[name] for name in _STORED_NAMES)
        return SavedShard([ChunkFile(*one) for one in chunk_files], *others)

    def newest_masses(self, file: ChunkFile, masses: Array) -> Array:
        places = np.arange(file.first, file.end) - (self.masses_end - len(self.masses))
        known = (places >= 0) & (places < len(self.masses))
        masses = masses.copy()
        masses[known] = self.masses[places[known]]
        return masses


class Archive:
    """One thread at a time may use it. A file at a time passes through memory."""

    def __init__(
        self, folder: Path, packed: frozenset[str], call: Call, is_kept: bool = True
    ) -> None:
        """If the replay is not `is_kept`, the archive only fills the first shards."""
        self._folder, self._packed, self._call, self._is_kept = folder, packed, call, is_kept
        self.shards: list[SavedShard] = []

    def pull(self, shard: int, with_masses: bool = False, until: float = math.inf) -> None:
        """Saves the chunks that a shard has taken since the last time. A dead one has none.

        It leaves those from transition number `until` on, which the run's counters do not include
        yet. It also leaves those that come meanwhile, or with a slow disk it would never end.
        """
        with contextlib.suppress(ShardGone):
            unsaved: UnsavedChunks = self._call(shard, "unsaved", self.shards[shard].end, False)
            status = unsaved.status
            if (first := _first(unsaved)) > self.shards[shard].end:
                # Unsaved chunks were evicted, so as many newer ones stand in for them.
                until = math.inf if until >= status.size else first + until
            until = min(until, status.inserted)
            self._extend(shard, unsaved, until)
            while unsaved.chunks and unsaved.end < until:
                unsaved = self._call(shard, "unsaved", unsaved.end, False)
                self._extend(shard, unsaved, until)
            if with_masses:
                unsaved = self._call(shard, "unsaved", sys.maxsize, True)
                assert unsaved.all_masses is not None
                kept = self.shards[shard]
                kept.masses = unsaved.all_masses.copy()
                kept.masses_end = unsaved.status.inserted

    def restore_all(self, saved: list[SavedShard], shards: int) -> None:
        """Fills new shards. If they are not the ones that were saved, it deals the chunks anew."""
        has_gaps = any(a.end != b.first for one in saved for a, b in pairwise(one.chunk_files))
        if len(saved) == shards and not has_gaps:
            self.shards = list(saved)
            for shard in range(shards):
                self.restore(shard)
            if not self._is_kept:
                self.shards = [SavedShard() for _ in range(shards)]
            return
        self.shards = [SavedShard() for _ in range(shards)]
        by_age = [(file, kept) for kept in saved for file in kept.chunk_files]
        by_age.sort(key=lambda pair: pair[0].end - pair[1].end)
        self.deal(self._read(kept, file) for file, kept in by_age)

    def deal(self, piles: Iterable[Iterable[tuple[Chunk, Array]]]) -> None:
        """Shares chunks out evenly among empty shards, with one call to each for each pile."""
        sizes = np.zeros(len(self.shards), int)
        for pile in piles:
            hands: dict[int, list[tuple[Chunk, Array]]] = {}
            for chunk, masses in pile:
                sizes[shard := int(sizes.argmin())] += len(masses)
                hands.setdefault(shard, []).append((chunk, masses))
            for shard, hand in hands.items():
                self._call(shard, "restore", hand)
                if self._is_kept:  # At once, so that no checkpoint can come without them.
                    chunks, shares = map(list, zip(*hand, strict=True))
                    file = write_chunk_file(
                        self._folder, chunks, np.concatenate(shares), int(sizes[shard])
                    )
                    self.shards[shard].chunk_files.append(file)

    def forget_damaged(self, shard: int) -> int:
        """Before a shard is replaced. Returns how many transitions are lost."""
        kept = self.shards[shard]
        intact = [file for file in kept.chunk_files if file.is_intact(self._folder)]
        if len(intact) == len(kept.chunk_files):
            return 0
        chunk_files, end = list[ChunkFile](), 0
        for file in intact:
            chunk_files.append(ChunkFile(file.checksum, end, end := end + file.end - file.first))
        self.shards[shard] = SavedShard(chunk_files, dropped_updates=kept.dropped_updates)
        return sum(file.end - file.first for file in kept.chunk_files) - end

    def restore(self, shard: int) -> None:
        """Fills a new shard with what is saved of the one that it replaces."""
        kept = self.shards[shard]
        # It will give the numbers after its last file to new transitions.
        spare = max(0, kept.masses_end - kept.end)
        kept.masses = kept.masses[: max(0, len(kept.masses) - spare)]
        kept.masses_end -= spare
        first = kept.chunk_files[0].first if kept.chunk_files else 0
        self._call(shard, "begin_at", first, kept.dropped_updates)
        for file in kept.chunk_files:
            self._call(shard, "restore", list(self._read(kept, file)))

    def _extend(self, shard: int, unsaved: UnsavedChunks, until: float) -> None:
        kept, status, chunks = self.shards[shard], unsaved.status, list[Chunk]()
        chunk_files, end = kept.chunk_files, (first := _first(unsaved))
        for chunk in unsaved.chunks:
            if end < until:
                chunks.append(chunk)
                end += chunk.transitions
        if chunks:
            new = write_chunk_file(self._folder, chunks, unsaved.masses[: end - first], end)
            chunk_files = [*chunk_files, new] if first <= kept.end else [new]
            chunk_files = [file for file in chunk_files if file.end > end - status.size]
        self.shards[shard] = dataclasses.replace(
            kept, chunk_files=chunk_files, dropped_updates=status.dropped_updates
        )

    def _read(self, kept: SavedShard, file: ChunkFile) -> Iterator[tuple[Chunk, Array]]:
        chunks, masses = read_chunk_file(self._folder, file)
        masses, start = kept.newest_masses(file, masses), 0
        for chunk in chunks:
            yield chunk.repacked(self._packed), masses[start : start + chunk.transitions]
            start += chunk.transitions


def _first(unsaved: UnsavedChunks) -> int:
    return unsaved.end - len(unsaved.masses)
