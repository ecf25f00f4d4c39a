"""Hindsight replay (Andrychowicz et al. 2017): chunks of copies that aim at other goals."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from distrl.arrays import Array, Observation
from distrl.envs.spaces.parts import Part
from distrl.envs.stepping.records import Outcome, RelabeledSteps
from distrl.replay.chunk import Chunk, ChunkId
from distrl.replay.writer import ChunkLayout, Writer


class _Row(NamedTuple):
    """Of all the envs."""

    frames: Observation
    action: Array
    columns: dict[str, Array]


class RelabeledWriter:
    """Gives the chunks of another writer, and then one with the copies of the episodes that ended.

    A copy is a run of rows of its own, which all hold its goal: those of its stack, its step, and
    those of its n-step window. So a shard takes it as it takes any transition.
    """

    def __init__(
        self, inner: Writer, layout: ChunkLayout, goals: list[tuple[Part, Part]], first_id: ChunkId
    ) -> None:
        self._inner, self._layout, self._goals, self._next_id = inner, layout, goals, first_id
        self._episodes: defaultdict[int, list[_Row]] = defaultdict(list)
        self._added: list[Chunk] = []

    def append(
        self,
        frames: Observation,
        action: Array,
        columns: dict[str, Array],
        outcome: Outcome,
        only: Array | None = None,
    ) -> None:
        self._inner.append(frames, action, columns, outcome, only)
        row = _Row(frames, action, columns)
        for env in range(len(action)) if only is None else only.nonzero()[0].tolist():
            self._episodes[env].append(row) if outcome.stepped[env] else self._episodes[env].clear()
        for env, (copies, last_frames) in outcome.relabeled.items():
            self._add(env, copies, last_frames)

    def take(self, frames: Observation, is_last: bool = False) -> list[Chunk]:
        return self._inner.take(frames, is_last) + ([self._joined()] if self._added else [])

    def _add(self, env: int, copies: RelabeledSteps, last_frames: Observation) -> None:
        steps = self._episodes[env]
        rows = [*steps, steps[-1]._replace(frames=last_frames)]
        earlier = np.minimum(copies.step, self._layout.stack - 1)
        counts = earlier + copies.length + 1
        copy = np.arange(len(counts)).repeat(counts)
        offset = np.arange(len(copy)) - (counts.cumsum() - counts + earlier)[copy]
        source, length = copies.step[copy] + offset, copies.length[copy]
        episode = _of_env([row.frames for row in rows], env)
        frames = {key: values[source] for key, values in episode.items()}
        for achieved, desired in self._goals:
            goals = desired.encode(achieved.decode(episode[achieved.key][1:]))
            frames[desired.key] = goals[copies.goal[copy] - 1]
        stepped, never = offset < length, np.zeros(len(copy), bool)
        reward = copies.reward[copy, offset.clip(0, length - 1)] * (stepped & (offset >= 0))
        chunk = Chunk(
            self._next_id,
            dict(frames),
            np.array([row.action[env] for row in rows])[source],
            reward,
            stepped,
            terminated=copies.terminated[copy] & (offset == length - 1),
            truncated=never,
            life_lost=never,
            owned=offset == 0,
            columns={k: v[source] for k, v in _of_env([row.columns for row in rows], env).items()},
        )
        self._added.append(chunk)

    def _joined(self) -> Chunk:
        added, self._added, identity = self._added, [], self._next_id
        self._next_id = identity._replace(sequence=identity.sequence + 1)
        arrays = [chunk.to_arrays() for chunk in added]
        joined = {name: np.concatenate([one[name] for one in arrays]) for name in arrays[0]}
        return Chunk.from_arrays(joined | {"id": np.array(identity)}).repacked(self._layout.packed)


def _of_env(tables: list[dict[str, Array]], env: int) -> dict[str, Array]:
    return {name: np.array([table[name][env] for table in tables]) for name in tables[0]}
