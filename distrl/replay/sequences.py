"""Sequences: cutting them from an actor's steps, and reading them from a shard's rows.

A sequence is consecutive rows of one env, and runs on through the ends of episodes, so none of it
is padding. Every step is in the replay once, as any transition is. Only those at which a sequence
starts have a stored state, and a priority.
"""

import dataclasses
from collections import deque

import numpy as np

from distrl.arrays import BATCHED, LAST_REWARD, Array, Observation, prefixed, under
from distrl.envs.stepping.records import Outcome
from distrl.replay.chunk import STARTS, STATE, STEP_COLUMNS, Chunk, ChunkId, ReturnRule
from distrl.replay.items import Items
from distrl.replay.storage import Storage
from distrl.replay.writer import ChunkLayout, ChunkWriter


class SequenceWriter(ChunkWriter):
    """Its columns hold the policy's state, from before it saw the frames, under `STATE`."""

    def __init__(
        self, layout: ChunkLayout, envs: int, actor: int, restart: int, span: int, stride: int
    ) -> None:
        """A sequence has `span` rows, and one starts in every `stride`."""
        super().__init__(layout, envs, actor, restart)
        self._span, self._stride, self._state = span, stride, dict[str, Array]()
        self._states = [deque[dict[str, Array]]() for _ in range(envs)]
        self._wait = np.zeros(envs, int)
        """The rows until each env's next sequence is due."""
        self._is_ending = False

    def append(
        self,
        frames: Observation,
        action: Array,
        columns: dict[str, Array],
        outcome: Outcome,
        only: Array | None = None,
    ) -> None:
        starts, self._state = outcome.stepped & (self._wait <= 0), under(STATE, columns)
        for env in starts.nonzero()[0].tolist():
            self._states[env].append({name: one[env].copy() for name, one in self._state.items()})
        self._wait = np.where(starts, self._stride, self._wait) - (1 if only is None else only)
        others = {name: one for name, one in columns.items() if not name.startswith(f"{STATE}/")}
        super().append(frames, action, others | {STARTS: starts}, outcome, only)

    def take(self, frames: Observation, is_last: bool = False) -> list[Chunk]:
        self._is_ending = is_last
        return super().take(frames)

    def _select(self) -> tuple[Array, Array, Array]:
        """A run is kept back until it is long, since its last sequence reaches past it."""
        rows, time, span = self._rows, np.arange(self._rows), self._span
        ready = np.where(
            rows - span + 1 - self._written >= self._layout.run_steps,
            rows - span + 1,
            self._written,
        )
        ready = np.full_like(ready, rows - 1) if self._is_ending else ready
        within = (time >= self._written[:, None]) & (time < ready[:, None])
        owned = within & self._tables["steps", "stepped"][:rows].T
        starts = self._tables["columns", STARTS][:rows].T
        starts[within & (time + span > rows)] = False
        end = np.maximum(ready + 1, np.where(starts & within, time + span, 0).max(axis=1))
        keep = (time > self._written[:, None] - self._layout.stack) & (time < end[:, None])
        return keep & owned.any(axis=1, keepdims=True), owned, ready

    def _chunk(self, keep: Array, owned: Array) -> Chunk:
        chunk = super()._chunk(keep, owned)
        starts = chunk.columns[STARTS] & chunk.owned
        taken = [self._states[env].popleft() for env in keep.nonzero()[0][starts].tolist()]
        states = {
            name: np.array([one[name] for one in taken], like.dtype).reshape(-1, *like.shape[1:])
            for name, like in self._state.items()
        }
        return dataclasses.replace(chunk, columns=chunk.columns | {STARTS: starts}, states=states)


@dataclasses.dataclass(frozen=True)
class SequenceItems(Items):
    """Only a step at which a sequence starts is ever drawn."""

    span: int
    slot = np.dtype([("row", "i8"), ("state", "i8")])

    def index(self, chunk: Chunk, storage: Storage) -> tuple[dict[str, Array], Array | bool]:
        starts = chunk.columns[STARTS][chunk.owned]
        states = storage.next_state + starts.cumsum() - 1
        return {"row": chunk.owned.nonzero()[0], "state": states}, starts

    def read(self, slots: Array, storage: Storage) -> tuple[Array, dict[str, Array]]:
        rows = slots["row"][:, None] + np.arange(self.span)
        return rows[None], _fields(storage, rows, slots["state"], self.rule)


def _fields(storage: Storage, rows: Array, states: Array, rule: ReturnRule) -> dict[str, Array]:
    """Those of a `SequenceBatch`, for the sequences in these rows, [items, steps]."""
    steps = {name: storage.take("steps", name, rows) for name in STEP_COLUMNS}
    stepped, state = steps["stepped"], storage.states(states)
    stepped[:, -1] = False
    flat = {name: values.reshape(rows.size, *values.shape[2:]) for name, values in steps.items()}
    windows = rule.windows(
        Chunk(ChunkId(0, 0, 0), {}, columns={}, states={}, **flat | {"owned": flat["stepped"]})
    )
    reward, discount = np.zeros(rows.shape, np.float32), np.ones(rows.shape, np.float32)
    next_step = np.tile(np.arange(rows.shape[1]), (len(rows), 1))
    reward[stepped], discount[stepped] = windows.reward, windows.discount
    next_step[stepped] += windows.length
    first, last_reward = np.roll(~stepped, 1, axis=1), np.roll(steps["reward"] * stepped, 1, axis=1)
    first[:, 0], last_reward[:, 0] = False, state.get(LAST_REWARD, 0)
    extras = [name for name in storage.names("columns") if name.startswith(BATCHED)]
    return {
        "action": steps["action"],
        "reward": reward,
        "discount": discount,
        "next_step": next_step,
        "stepped": stepped,
        "first": first,
        LAST_REWARD: last_reward.astype(np.float32),
        **{name: storage.take("columns", name, rows) for name in extras},
        **prefixed(STATE, state),
    }
