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
from distrl.replay.samples import Backlog
from distrl.storage.checkpoints.chunk_files import Pack, read_pack, write_pack

Call = Callable[..., Any]
"""`call(shard, method, *arguments)` calls a `Shard`'s method, or raises `ShardGone`."""
_STORED_NAMES = ("packs", "weights", "weights_end", "dropped_updates")


class ShardGone(Exception):
    """The shard has died, or is not yet restored."""


@dataclass
class Holding:
    """What is saved of one shard."""

    packs: list[Pack] = field(default_factory=list)
    masses: Array = field(default_factory=lambda: np.zeros(0))
    masses_end: int = 0
    """`masses` are those of the transitions up to this number, and are newer than the packs'."""
    dropped_updates: int = 0

    @property
    def end(self) -> int:
        return self.packs[-1].end if self.packs else 0

    def state_dict(self) -> State:
        return dict(zip(_STORED_NAMES, vars(self).values(), strict=True))

    @staticmethod
    def from_state(state: State) -> "Holding":
        packs, *others = (state[name] for name in _STORED_NAMES)
        return Holding([Pack(*one) for one in packs], *others)

    def newest_masses(self, pack: Pack, masses: Array) -> Array:
        places = np.arange(pack.first, pack.end) - (self.masses_end - len(self.masses))
        known = (places >= 0) & (places < len(self.masses))
        masses = masses.copy()
        masses[known] = self.masses[places[known]]
        return masses


class Archive:
    """One thread at a time may use it. A pack at a time passes through memory."""

    def __init__(
        self, folder: Path, packed: frozenset[str], call: Call, is_kept: bool = True
    ) -> None:
        """If the replay is not `is_kept`, the archive only fills the first shards."""
        self._folder, self._packed, self._call, self._is_kept = folder, packed, call, is_kept
        self.holdings: list[Holding] = []

    def pull(self, shard: int, with_masses: bool = False, until: float = math.inf) -> None:
        """Saves the chunks that a shard has taken since the last time. A dead one has none.

        It leaves those from transition number `until` on, which the run's counters do not include
        yet. It also leaves those that come meanwhile, or with a slow disk it would never end.
        """
        with contextlib.suppress(ShardGone):
            backlog: Backlog = self._call(shard, "backlog", self.holdings[shard].end, False)
            status = backlog.status
            if (first := _first(backlog)) > self.holdings[shard].end:
                # Unsaved chunks were evicted, so as many newer ones stand in for them.
                until = math.inf if until >= status.size else first + until
            until = min(until, status.inserted)
            self._extend(shard, backlog, until)
            while backlog.chunks and backlog.end < until:
                backlog = self._call(shard, "backlog", backlog.end, False)
                self._extend(shard, backlog, until)
            if with_masses:
                backlog = self._call(shard, "backlog", sys.maxsize, True)
                assert backlog.all_masses is not None
                holding = self.holdings[shard]
                holding.masses = backlog.all_masses.copy()
                holding.masses_end = backlog.status.inserted

    def restore_all(self, saved: list[Holding], shards: int) -> None:
        """Fills new shards. If they are not the ones that were saved, it deals the chunks anew."""
        has_gaps = any(a.end != b.first for one in saved for a, b in pairwise(one.packs))
        if len(saved) == shards and not has_gaps:
            self.holdings = list(saved)
            for shard in range(shards):
                self.restore(shard)
            if not self._is_kept:
                self.holdings = [Holding() for _ in range(shards)]
            return
        self.holdings = [Holding() for _ in range(shards)]
        by_age = [(pack, holding) for holding in saved for pack in holding.packs]
        by_age.sort(key=lambda pair: pair[0].end - pair[1].end)
        self.deal(self._read(holding, pack) for pack, holding in by_age)

    def deal(self, piles: Iterable[Iterable[tuple[Chunk, Array]]]) -> None:
        """Shares chunks out evenly among empty shards, with one call to each for each pile."""
        sizes = np.zeros(len(self.holdings), int)
        for pile in piles:
            hands: dict[int, list[tuple[Chunk, Array]]] = {}
            for chunk, masses in pile:
                sizes[shard := int(sizes.argmin())] += len(masses)
                hands.setdefault(shard, []).append((chunk, masses))
            for shard, hand in hands.items():
                self._call(shard, "restore", hand)
                if self._is_kept:  # At once, so that no checkpoint can come without them.
                    chunks, shares = map(list, zip(*hand, strict=True))
                    pack = write_pack(
                        self._folder, chunks, np.concatenate(shares), int(sizes[shard])
                    )
                    self.holdings[shard].packs.append(pack)

    def forget_damaged(self, shard: int) -> int:
        """Before a shard is replaced. Returns how many transitions are lost."""
        holding = self.holdings[shard]
        intact = [pack for pack in holding.packs if pack.is_intact(self._folder)]
        if len(intact) == len(holding.packs):
            return 0
        packs, end = list[Pack](), 0
        for pack in intact:
            packs.append(Pack(pack.checksum, end, end := end + pack.end - pack.first))
        self.holdings[shard] = Holding(packs, dropped_updates=holding.dropped_updates)
        return sum(pack.end - pack.first for pack in holding.packs) - end

    def restore(self, shard: int) -> None:
        """Fills a new shard with what is saved of the one that it replaces."""
        holding = self.holdings[shard]
        # It will give the numbers after its last pack to new transitions.
        spare = max(0, holding.masses_end - holding.end)
        holding.masses = holding.masses[: max(0, len(holding.masses) - spare)]
        holding.masses_end -= spare
        first = holding.packs[0].first if holding.packs else 0
        self._call(shard, "begin_at", first, holding.dropped_updates)
        for pack in holding.packs:
            self._call(shard, "restore", list(self._read(holding, pack)))

    def _extend(self, shard: int, backlog: Backlog, until: float) -> None:
        holding, status, chunks = self.holdings[shard], backlog.status, list[Chunk]()
        packs, end = holding.packs, (first := _first(backlog))
        for chunk in backlog.chunks:
            if end < until:
                chunks.append(chunk)
                end += chunk.transitions
        if chunks:
            new = write_pack(self._folder, chunks, backlog.masses[: end - first], end)
            packs = [*packs, new] if first <= holding.end else [new]
            packs = [pack for pack in packs if pack.end > end - status.size]
        self.holdings[shard] = dataclasses.replace(
            holding, packs=packs, dropped_updates=status.dropped_updates
        )

    def _read(self, holding: Holding, pack: Pack) -> Iterator[tuple[Chunk, Array]]:
        chunks, masses = read_pack(self._folder, pack)
        masses, start = holding.newest_masses(pack, masses), 0
        for chunk in chunks:
            yield chunk.repacked(self._packed), masses[start : start + chunk.transitions]
            start += chunk.transitions


def _first(backlog: Backlog) -> int:
    return backlog.end - len(backlog.masses)
