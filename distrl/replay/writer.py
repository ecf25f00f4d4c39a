"""Cutting an actor's stream of steps into chunks."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from distrl.arrays import Array, Observation
from distrl.envs.stepping.records import Outcome
from distrl.replay.chunk import Chunk, ChunkId
from distrl.replay.frames import Blocks

MOST_GAPS = 128


@dataclass(frozen=True)
class ChunkLayout:
    n_step: int | None
    """The rows that must follow a step before it is written; None waits for the episode's end."""
    stack: int = 1
    packed: frozenset[str] = frozenset()
    """The observation's keys that are compressed."""
    has_frames: bool = True
    copies: int = 0
    """That hindsight makes of each step."""
    run_steps: int = 1
    """The fewest steps of an env in a chunk."""


class Writer(Protocol):
    """An actor appends what each call of its rows has finished, and takes after each rollout."""

    def append(
        self,
        frames: Observation,
        action: Array,
        columns: dict[str, Array],
        outcome: Outcome,
        only: Array | None = None,
    ) -> None:
        """`frames` is what `action` was chosen on, and `outcome` what followed.

        With `only`, the other envs get no row. None of those may have stepped.
        """

    def take(self, frames: Observation, is_last: bool = False) -> list[Chunk]:
        """What is ready to be sent. `frames` are those that the envs show now."""


class ChunkWriter:
    """Gives the steps whose window is complete."""

    def __init__(self, layout: ChunkLayout, envs: int, actor: int, restart: int = 0) -> None:
        self._layout = layout
        self._next_id = ChunkId(actor, restart, 0)
        self._tables: dict[tuple[str, str], Array] = {}
        """[time, env, ...], by (group, name)."""
        self._rows = 0
        self._partial: dict[int, Array] = {}
        """The envs that have a row at each time at which not all do."""
        self._written = np.zeros(envs, int)
        """For each env, the time before which all steps are in a chunk."""

    def append(
        self,
        frames: Observation,
        action: Array,
        columns: dict[str, Array],
        outcome: Outcome,
        only: Array | None = None,
    ) -> None:
        if only is not None:
            self._compact_if_sparse()
            self._partial[self._rows] = only
        steps = {
            "action": action,
            "reward": outcome.reward,
            "stepped": outcome.stepped,
            "terminated": outcome.terminated,
            "truncated": outcome.truncated,
            "life_lost": outcome.life_lost,
        }
        frames = frames if self._layout.has_frames else {}
        for group, named in (("frames", frames), ("columns", columns), ("steps", steps)):
            for name, values in named.items():
                table = self._tables.get((group, name))
                if table is None or len(table) == self._rows:
                    table = self._tables[group, name] = self._grown(table, values)
                table[self._rows] = values
        self._rows += 1

    def take(self, frames: Observation, is_last: bool = False) -> list[Chunk]:
        return [chunk] if (chunk := self.flush()) else []

    def flush(self) -> Chunk | None:
        if not self._rows:
            return None
        self._close_gaps()
        keep, owned, ready = self._select()
        chunk = self._chunk(keep, owned) if owned.any() else None
        self._written = ready
        self._forget(int(ready.min()) - (self._layout.stack - 1))
        return chunk

    def _select(self) -> tuple[Array, Array, Array]:
        """The rows of the next chunk and those that it owns, each [env, time]; and its ends."""
        n_step, stack = self._layout.n_step, self._layout.stack
        stepped = self._tables["steps", "stepped"][: self._rows].T
        time = np.arange(self._rows)
        last_break = np.where(stepped, 0, time).max(axis=1)
        ready = last_break if n_step is None else np.maximum(last_break, self._rows - n_step)
        ready = np.maximum(ready, self._written)
        owned = stepped & (time >= self._written[:, None]) & (time < ready[:, None])
        # Keep an owned row, the frames of its stack, and the rows of its window.
        keep, reach = owned.copy(), owned
        for _ in range(stack - 1):
            reach = _shift(reach, -1) & stepped
            keep |= reach
        reach = owned
        for _ in range(n_step or 1):
            reach = _shift(reach & stepped, 1)
            keep |= reach
        return keep, owned, ready

    def _compact_if_sparse(self) -> None:
        """Otherwise the tables would grow with the calls, of which few may bring an env a row."""
        if len(self._partial) >= max(MOST_GAPS, self._rows // 2):
            self._close_gaps()
            self._forget(int(self._written.min()) - (self._layout.stack - 1))

    def _close_gaps(self) -> None:
        """Moves each env's missing rows to the start, where they are steps that were not taken."""
        if not self._partial:
            return
        present, time = np.ones((self._rows, len(self._written)), bool), np.arange(self._rows)
        present[list(self._partial)], self._partial = list(self._partial.values()), {}
        self._written = self._rows - (present & (time[:, None] >= self._written)).sum(axis=0)
        order, env = present.argsort(axis=0, kind="stable"), np.arange(present.shape[1])
        for table in self._tables.values():
            table[: self._rows] = table[order, env]

    def _chunk(self, keep: Array, owned: Array) -> Chunk:
        env, time = keep.nonzero()
        groups: dict[str, dict[str, Array]] = {"frames": {}, "columns": {}, "steps": {}}
        for (group, name), table in self._tables.items():
            groups[group][name] = table[time, env]
        steps = groups["steps"]
        # The last row of a run is there for its observation alone.
        followed = _shift(keep, -1)[env, time]
        for name in ("stepped", "terminated", "truncated", "life_lost"):
            steps[name] &= followed
        steps["reward"] *= followed
        frames: dict[str, Array | Blocks] = {
            key: Blocks.pack(values) if key in self._layout.packed else values
            for key, values in groups["frames"].items()
        }
        chunk = Chunk(
            self._next_id,
            frames,
            owned=owned[env, time],
            columns=groups["columns"],
            states={},
            **steps,
        )
        self._next_id = self._next_id._replace(sequence=self._next_id.sequence + 1)
        return chunk

    def _forget(self, count: int) -> None:
        if count > 0:
            for table in self._tables.values():
                table[: self._rows - count] = table[count : self._rows]
            self._rows -= count
            self._written -= count

    def _grown(self, table: Array | None, values: Array) -> Array:
        grown = np.empty((max(32, 2 * self._rows), *values.shape), values.dtype)
        if table is not None:
            grown[: self._rows] = table
        return grown


class RoundWriter(ChunkWriter):
    """Gives all finished steps, also an env's latest. It is for windows of one step."""

    def take(self, frames: Observation, is_last: bool = False) -> list[Chunk]:
        if not self._rows:
            return []
        last = {key: table[self._rows - 1] for key, table in self._tables.items()}
        columns = {name: values for (group, name), values in last.items() if group == "columns"}
        self.append(frames, last["steps", "action"], columns, Outcome.idle(len(self._written)))
        chunks = super().take(frames)
        self._rows -= 1
        return chunks


def _shift(flags: Array, by: int) -> Array:
    """[env, time] flags moved one place later (1) or earlier (−1)."""
    shifted = np.roll(flags, by, axis=1)
    shifted[:, 0 if by > 0 else -1] = False
    return shifted
