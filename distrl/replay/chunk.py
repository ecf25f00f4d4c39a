"""The chunk: raw steps as columns, and the transitions that are derived from them."""

import dataclasses
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from distrl.arrays import Array, prefixed, under
from distrl.replay.frames import Blocks

FLAGS = ("stepped", "terminated", "truncated", "life_lost", "owned")
STEP_COLUMNS = ("action", "reward", *FLAGS)
Q_TAKEN, Q_BEST = "q_taken", "q_best"
"""Columns from which an actor works out first priorities: Q of the action taken, and max Q."""
STARTS, STATE = "starts", "state"
"""The column that marks where sequences start, and the prefix of their states."""
NO_ACTOR = -1
"""In the id of a chunk that came from a file."""


class ChunkId(NamedTuple):
    actor: int
    restart: int
    sequence: int

    def of_copies(self) -> "ChunkId":
        """Hindsight's copies are numbered apart from the steps that were really taken."""
        return self._replace(actor=-2 - self.actor)

    @property
    def holds_copies(self) -> bool:
        return self.actor <= -2


@dataclass(frozen=True)
class Chunk:
    """Runs of consecutive rows from one actor's envs, one run after another. It never changes.

    A row is an observation and what was done in it. The row after a `stepped` one holds the
    observation that followed. A row that is not `stepped` ends an episode or a run, and holds
    only an observation.

    Each step is `owned` by exactly one chunk. The other rows are overlap: earlier frames for a
    stack, later steps for an n-step window. So a chunk is complete in itself.
    """

    id: ChunkId
    frames: dict[str, Array | Blocks]
    action: Array
    reward: Array
    stepped: Array
    terminated: Array
    truncated: Array
    life_lost: Array
    owned: Array
    columns: dict[str, Array]
    """The agent's own."""
    states: dict[str, Array] = field(default_factory=dict)
    """The policy's, with a row for each sequence that starts in it."""

    @property
    def transitions(self) -> int:
        return int(np.count_nonzero(self.owned))

    def ages(self) -> Array:
        """For each row, how many rows of the same episode lie right before it."""
        rows = np.arange(len(self.stepped))
        starts = np.where(np.append(True, ~self.stepped[:-1]), rows, 0)
        ages: Array = rows - np.maximum.accumulate(starts)
        return ages

    def plain_frames(self) -> dict[str, Array]:
        return {
            key: frames.unpack() if isinstance(frames, Blocks) else frames
            for key, frames in self.frames.items()
        }

    def repacked(self, packed: frozenset[str]) -> "Chunk":
        """The same, with these frames compressed and the others not."""
        if packed == {key for key, frames in self.frames.items() if isinstance(frames, Blocks)}:
            return self
        frames: dict[str, Array | Blocks] = {
            key: Blocks.pack(plain) if key in packed else plain
            for key, plain in self.plain_frames().items()
        }
        return dataclasses.replace(self, frames=frames)

    def to_arrays(self) -> dict[str, Array]:
        """The form in which it is stored. A `layout` has no rows, only a frame's shape and type."""
        arrays = {"id": np.array(self.id)} | {name: getattr(self, name) for name in STEP_COLUMNS}
        for key, frames in self.frames.items():
            if isinstance(frames, Blocks):
                arrays[f"blocks/{key}"], arrays[f"bounds/{key}"] = frames.data, frames.bounds
                arrays[f"layout/{key}"] = np.zeros((0, *frames.frame_shape), frames.dtype)
            else:
                arrays[f"frames/{key}"] = frames
        return arrays | prefixed("columns", self.columns) | prefixed("states", self.states)

    @staticmethod
    def from_arrays(arrays: dict[str, Array]) -> "Chunk":
        frames: dict[str, Array | Blocks] = dict(under("frames", arrays))
        for key, layout in under("layout", arrays).items():
            data, bounds = arrays[f"blocks/{key}"], arrays[f"bounds/{key}"]
            frames[key] = Blocks(data, bounds, layout.shape[1:], str(layout.dtype))
        steps = {name: arrays[name] for name in STEP_COLUMNS}
        identity = ChunkId(*arrays["id"].tolist())
        return Chunk(
            identity,
            frames,
            columns=under("columns", arrays),
            states=under("states", arrays),
            **steps,
        )


class Windows(NamedTuple):
    """One n-step transition for each owned row: from `row` to `row + length`."""

    row: Array
    length: Array
    reward: Array
    """The discounted sum over the window."""
    discount: Array
    """What the value at the window's end is worth: γ to the length, or 0 after termination."""


@dataclass(frozen=True)
class ReturnRule:
    """How raw steps become what is learned from."""

    gamma: float
    n_step: int = 1
    reward_scale: float = 1.0
    reward_clip: float | None = None
    terminal_on_life_loss: bool = False
    bootstrap: str | None = None
    """A column of values. If set, a window's reward includes the value at its end, and is final."""

    def rewards(self, chunk: Chunk) -> Array:
        clip = self.reward_clip
        return self.reward_scale * (chunk.reward.clip(-clip, clip) if clip else chunk.reward)

    def terminals(self, chunk: Chunk) -> Array:
        """The rows after which nothing more counts."""
        return (
            chunk.terminated | chunk.life_lost if self.terminal_on_life_loss else chunk.terminated
        )

    def windows(self, chunk: Chunk) -> Windows:
        rewards, terminals = self.rewards(chunk), self.terminals(chunk)
        row = chunk.owned.nonzero()[0]
        end, total, discount = row.copy(), np.zeros(len(row)), np.ones(len(row))
        going = np.ones(len(row), bool)
        for _ in range(self.n_step):
            total += going * discount * rewards[end]
            stops = going & terminals[end]
            discount *= np.where(going, self.gamma, 1.0) * ~stops
            end += going
            going &= ~stops & chunk.stepped[end]
            if not going.any():
                break
        if self.bootstrap is not None:
            total += discount * chunk.columns[self.bootstrap][end]
            end, discount = row, np.zeros(len(row))
        return Windows(row, end - row, total, discount)


def stack_rows(rows: Array, ages: Array, stack: int) -> Array:
    """[*rows.shape, stack]: the rows of each one's frames, padded with its episode's first."""
    stacked: Array = rows[..., None] - np.minimum(np.arange(stack)[::-1], ages[..., None])
    return stacked
