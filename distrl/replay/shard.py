"""One shard of the prioritized replay."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from distrl import machine, seeds
from distrl.arrays import Array
from distrl.errors import RunError
from distrl.replay.chunk import NO_ACTOR, Chunk, stack_rows
from distrl.replay.frames import PackedSelection
from distrl.replay.items import Items
from distrl.replay.samples import (
    AGES,
    ROWS,
    CacheState,
    Keys,
    PriorityUpdate,
    Sample,
    ShardStatus,
    UnsavedChunks,
)
from distrl.replay.storage import Storage

BYTES_PER_SLOT = Items.slot.itemsize + 10
"""With its share of the tree."""
BYTES_BETWEEN_CHECKS = 2**25
CHUNK_FILE_BYTES = 2**24


@dataclass(frozen=True)
class ShardSpec:
    index: int
    capacity: int
    alpha: float
    items: Items
    stack: int = 1
    seed: int = 0
    restart: int = 0
    rows_each: float = 1.25
    """The rows that a transition is expected to take. The storage grows if it takes more."""
    folder: Path | None = None
    """Where compressed frames go, if not into memory."""


class Shard:
    """Holds the latest `capacity` transitions. Transition number s lives in slot s mod capacity."""

    def __init__(self, spec: ShardSpec) -> None:
        # Imported here, so that the driver and the coordinator start without numba.
        from distrl.replay.tree import SumTree

        self.spec = spec
        self._rng = seeds.stream(spec.seed, seeds.Role.SHARD, spec.index, spec.restart)
        self._storage = Storage(int(spec.capacity * spec.rows_each) + 1024, spec.folder)
        self._tree = SumTree(spec.capacity)
        self._slots = np.empty(spec.capacity, spec.items.slot)
        self._first = self._inserted = 0
        self._dropped_updates = self._checked_bytes = 0
        self._highest_mass = 1.0
        self._demonstrations: deque[tuple[int, int]] = deque()
        """The number of each chunk's first transition, and how many it has."""
        self._last_sequence: dict[tuple[int, int], int] = {}

    @property
    def size(self) -> int:
        return min(self._inserted - self._first, self.spec.capacity)

    def status(self) -> ShardStatus:
        nbytes = self._storage.nbytes + self.size * BYTES_PER_SLOT
        return ShardStatus(
            self.spec.index,
            self.size,
            nbytes,
            self._tree.total,
            self._inserted,
            self._dropped_updates,
            self.spec.restart,
        )

    def insert(self, chunk: Chunk, priorities: Array | None) -> ShardStatus:
        """Adds the chunk's owned steps, with a priority each, or else the highest so far.

        A chunk that is sent twice counts once.
        """
        if chunk.id.sequence > self._last_sequence.get(chunk.id[:2], -1):
            self._last_sequence[chunk.id[:2]] = chunk.id.sequence
            self._keep_demonstrations(chunk.transitions)
            highest = np.full(chunk.transitions, self._highest_mass)
            self._add(chunk, highest if priorities is None else self._masses(priorities))
            self._check_memory()
        return self.status()

    def update(self, update: PriorityUpdate) -> None:
        """Sets new priorities. Those of transitions that are gone are dropped, and counted."""
        (_, restart, serial), priorities = update
        oldest = self._inserted - self.size if restart == self.spec.restart else np.inf
        if serial.min() < oldest:
            alive = serial >= oldest
            self._dropped_updates += len(alive) - int(np.count_nonzero(alive))
            serial, priorities = serial[alive], priorities[alive]
        self._set(serial % self.spec.capacity, self._masses(priorities))

    def sample(
        self, count: int, updates: Iterable[PriorityUpdate] = (), cache: CacheState | None = None
    ) -> Sample:
        """Applies `updates`, then draws `count` transitions, each with probability pᵅ / Σpᵅ.

        It draws none for a `cache` that this reply cannot bring up to date.
        """
        for update in updates:
            self.update(update)
        spec, storage, total, new_rows = self.spec, self._storage, self._tree.total, None
        if cache is not None:
            since = cache.end if cache.restart == spec.restart else 0
            new_rows = storage.rows_since(since, cache.most_bytes)
            count = count if new_rows.completes(cache.room) else 0
        slots = self._tree.find(self._rng.random(count if total else 0) * total)
        lap, newest = divmod(self._inserted, spec.capacity)
        keys = Keys(spec.index, spec.restart, slots + (lap - (slots >= newest)) * spec.capacity)
        if not len(slots):
            return Sample(self.status(), keys, np.zeros(0), {}, {}, new_rows)
        ends, fields = spec.items.read(self._slots.take(slots), storage)
        probability = self._tree.leaves[slots] / total
        if cache is None:
            return Sample(self.status(), keys, probability, self._frames(ends), fields)
        streamed = self._frames(ends[:, : cache.streamed_items]) if cache.streamed_items else {}
        ages = storage.take("steps", "age", ends)
        return Sample(
            self.status(), keys, probability, {ROWS: ends, AGES: ages}, fields, new_rows, streamed
        )

    def unsaved(
        self, since: int, with_masses: bool, most_bytes: float = CHUNK_FILE_BYTES
    ) -> UnsavedChunks:
        """For whoever has saved the transitions up to number `since`."""
        chunks, end = self._storage.chunks(since, most_bytes)
        masses = self._masses_of(end - sum(chunk.transitions for chunk in chunks), end)
        oldest = self._inserted - self.size
        all_masses = self._masses_of(oldest, self._inserted) if with_masses else None
        return UnsavedChunks(self.status(), chunks, masses, end, all_masses)

    def begin_at(self, serial: int, dropped_updates: int) -> None:
        """Makes a new shard number its transitions as the one did whose chunks it will get."""
        self._first = self._inserted = serial
        self._dropped_updates = dropped_updates

    def restore(self, saved: list[tuple[Chunk, Array]]) -> None:
        """Adds saved chunks, each with its transitions' masses."""
        for chunk, masses in saved:
            sender = chunk.id[:2]
            self._last_sequence[sender] = max(chunk.id.sequence, self._last_sequence.get(sender, 0))
            self._add(chunk, masses)
        self._check_memory()

    def _keep_demonstrations(self, coming: int) -> None:
        """Adds again those that so many new transitions would evict, up to half of the shard."""
        for _ in range(len(self._demonstrations)):
            first, count = self._demonstrations[0]
            if first >= self._inserted + coming - self.spec.capacity:
                return
            held = sum(one for _, one in self._demonstrations)
            self._demonstrations.popleft()
            if first >= self._inserted - self.size and held <= self.spec.capacity / 2:
                (chunk, *_), _ = self._storage.chunks(first, 0)
                self._add(chunk, self._masses_of(first, first + count))

    def _frames(self, ends: Array) -> dict[str, Array | PackedSelection]:
        """Of the stacks that end in these rows."""
        storage, rows = self._storage, ends[..., None]
        if self.spec.stack > 1:
            rows = stack_rows(ends, storage.take("steps", "age", ends), self.spec.stack)
        return {key: storage.frames(key, rows) for key in storage.names("frames")}

    def _check_memory(self) -> None:
        """Frames may compress less well than the estimate before the start had it."""
        if self._storage.nbytes < self._checked_bytes + BYTES_BETWEEN_CHECKS:
            return
        self._checked_bytes = self._storage.nbytes
        free = machine.free_memory()
        # Ray kills processes when 5% is left.
        if not self.spec.folder and free < 8 * BYTES_BETWEEN_CHECKS + 0.08 * self._checked_bytes:
            raise RunError(
                f"the replay has outgrown the memory at {self.size:,} transitions in shard "
                f"{self.spec.index}. Lower replay.capacity, or set replay.storage=disk."
            )

    def _masses_of(self, first: int, end: int) -> Array:
        return self._tree.leaves[np.arange(first, end) % self.spec.capacity]

    def _masses(self, priorities: Array) -> Array:
        return np.asarray(priorities, np.float64) ** self.spec.alpha

    def _set(self, slots: Array, masses: Array) -> None:
        self._tree.set(slots, masses)
        self._highest_mass = float(masses.max(initial=self._highest_mass))

    def _add(self, chunk: Chunk, masses: Array) -> None:
        capacity, entries = self.spec.capacity, np.empty(chunk.transitions, self._slots.dtype)
        if chunk.id.actor == NO_ACTOR:
            self._demonstrations.append((self._inserted, chunk.transitions))
        fields, is_drawn = self.spec.items.index(chunk, self._storage)
        for name, values in fields.items():
            entries[name] = values
        entries["row"] += self._storage.append(chunk, self._inserted + len(entries))
        slots = np.arange(self._inserted, self._inserted + len(entries))[-capacity:] % capacity
        self._slots[slots] = entries[-capacity:]
        self._set(slots, (masses * is_drawn)[-capacity:])
        self._inserted += len(entries)
        oldest = self._inserted - self.size
        self._storage.release(int(self._slots["row"][oldest % capacity]))
