"""Logged steps, in the layout of chunks."""

import dataclasses
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from distrl.arrays import Array, Observation
from distrl.replay.chunk import NO_ACTOR, Chunk, ChunkId

CHUNK_BYTES = 2**22
SAMPLES, STRETCH_ROWS = 32, 64
FEWEST_EPISODES = 12
"""From fewer, none is held out."""
MOST_ROWS, MOST_BYTES, FEWEST_SAMPLED = 200_000, 2**27, 40
"""More rows than the first two would hardly narrow an estimate, but it needs so many episodes."""


class Layout(NamedTuple):
    """An entry for each row of the chunks."""

    source: Array
    """Which logged row it shows."""
    episode: Array
    stepped: Array
    terminated: Array
    start: Array
    """Whether it is a step from which a policy's value is measured."""


@dataclass(frozen=True)
class Logs:
    """The logged rows stay as they were read, so that sorting them copies nothing."""

    frames: Observation
    action: Array
    reward: Array
    probability: Array | None
    layout: Layout

    @cached_property
    def steps(self) -> int:
        return int(np.count_nonzero(self.layout.stepped))

    @cached_property
    def episodes(self) -> Array:
        """Their numbers."""
        return np.flatnonzero(np.bincount(self.layout.episode[self.layout.stepped]))

    @cached_property
    def checksum(self) -> str:
        digest = hashlib.sha256()
        for chunk in self.chunks():
            for array in chunk.to_arrays().values():
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    def samples(self) -> list[int]:
        """Hashes of a few stretches of rows, by which other logs can be seen to overlap these."""
        firsts = np.linspace(0, len(self.layout.source) - STRETCH_ROWS, SAMPLES).astype(int)
        found = (self._stretches(one, one + STRETCH_ROWS) for one in set(firsts.clip(0).tolist()))
        return sorted({int(one) for hashes in found for one in hashes})

    def overlaps(self, samples: list[int]) -> bool:
        """One stretch alone may be alike by chance, as when a plant stands still."""
        return bool(np.isin(samples, self._stretches(0, None)).sum() > 1)

    def _stretches(self, first: int, end: int | None) -> Array:
        """A hash of 52 bits for each that begins and ends within those rows."""
        rows = self.layout.source[first:end]
        arrays = (one[rows].reshape(len(rows), -1) for one in (self.reward, *self.frames.values()))
        hashes = sum(one.sum(1, dtype=float) for one in arrays).view(np.uint64)  # type: ignore[union-attr]
        for span in 2 ** np.arange(STRETCH_ROWS.bit_length() - 1):
            hashes = (hashes ^ hashes >> 31)[:-span] * np.uint64(0x9E3779B97F4A7C15) + hashes[span:]
        return np.asarray(hashes >> 12, np.int64)

    def chunks(self, n_step: int = 1, stack: int = 1, most_rows: int = 2**16) -> Iterator[Chunk]:
        size = max(1, min(most_rows, CHUNK_BYTES // self._row_bytes))
        for number, first in enumerate(range(0, len(self.layout.source), size)):
            earlier = min(first, stack - 1)
            chunk = self.chunk(first - earlier, first + size + n_step, number)
            chunk.owned[:earlier] = chunk.owned[earlier + size :] = False
            if chunk.owned.any():
                yield chunk

    def chunk(self, first: int = 0, end: int | None = None, number: int = 0) -> Chunk:
        rows = Layout(*(column[first:end] for column in self.layout))
        stepped = np.append(rows.stepped[:-1], False)
        action, reward = self.action[rows.source], self.reward[rows.source].astype(float)
        action[~stepped], reward[~stepped] = 0, 0
        frames = {key: values[rows.source] for key, values in self.frames.items()}
        terminated, is_last = rows.terminated & stepped, stepped & ~np.roll(rows.stepped, -1)
        flags = stepped, terminated, is_last & ~terminated, np.zeros_like(stepped), stepped.copy()
        return Chunk(ChunkId(NO_ACTOR, 0, number), dict(frames), action, reward, *flags, {})

    def only(self, episodes: Array) -> "Logs":
        kept = np.isin(self.layout.episode, episodes)
        return dataclasses.replace(self, layout=Layout(*(one[kept] for one in self.layout)))

    def copied(self) -> "Logs":
        """Without the rows that it does not show, for another process."""
        rows = self.layout.source
        return Logs(
            {key: values[rows] for key, values in self.frames.items()},
            self.action[rows],
            self.reward[rows],
            None if self.probability is None else self.probability[rows],
            self.layout._replace(source=np.arange(len(rows))),
        )

    def split(self, held_out: float, to_choose: float = 0.3) -> "Split":
        """The same for every seed, so that all runs of a sweep are tested on the same episodes.

        `to_choose` is a share of those that are held out.
        """
        order = np.random.default_rng(0).permutation(self.episodes)
        held = round(held_out * len(order)) * (len(order) >= FEWEST_EPISODES)
        if held < 4:
            return Split(self, None)
        tested = self._few(order[: held - max(2, round(to_choose * held))], 1)
        choosing = self._few(order[len(tested) : held], 0.25)
        rest = order[len(tested) + len(choosing) :]
        parts = (self.only(one).copied() for one in (self._few(rest, 0.5), choosing, tested))
        return Split(self.only(rest), HeldOut(*parts))

    @property
    def _row_bytes(self) -> int:
        return sum(int(values[0].nbytes) for values in self.frames.values())

    def _few(self, episodes: Array, share: float) -> Array:
        room = share * min(MOST_ROWS, MOST_BYTES / self._row_bytes)
        fitting = int(np.bincount(self.layout.episode)[episodes].cumsum().searchsorted(room))
        return episodes[: max(FEWEST_SAMPLED, fitting)]


class HeldOut(NamedTuple):
    seen: Logs
    """Some of the episodes that are trained on."""
    choosing: Logs
    test: Logs


class Split(NamedTuple):
    training: Logs
    held_out: HeldOut | None
