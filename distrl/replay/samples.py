"""What passes between a shard and the other roles."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from distrl.arrays import Array
from distrl.replay.chunk import Chunk, ChunkId
from distrl.replay.frames import Blocks, PackedSelection

ROWS, AGES = "rows", "ages"


class Keys(NamedTuple):
    """Names transitions for as long as they exist, and never others."""

    shard: int
    restart: int
    serial: Array
    """How many transitions the shard had taken before each."""


class PriorityUpdate(NamedTuple):
    keys: Keys
    priorities: Array


class ShardStatus(NamedTuple):
    shard: int
    size: int
    nbytes: int
    mass: float
    """The sum of its priorities, each to the power α."""
    inserted: int
    dropped_updates: int
    restart: int = 0


@dataclass(frozen=True)
class UnsavedChunks:
    """The next of a shard's chunks that are not yet saved."""

    status: ShardStatus
    chunks: list[Chunk]
    masses: Array
    """Of their transitions."""
    end: int
    """The number of the transition after their last."""
    all_masses: Array | None
    """Of all that the shard holds, if they were asked for."""


class CacheState(NamedTuple):
    """What the learner's device cache holds of one shard."""

    restart: int
    end: int
    """The number of the row after its last."""
    room: int
    """The most rows that it can hold."""
    most_bytes: float
    """Of new frames in one reply."""
    streamed_items: int = 0
    """The frames of so many of the first draws are sent all the same, to compare the cache with."""


class SampleRequest(NamedTuple):
    """The arguments of `Shard.sample`."""

    items: int
    updates: Sequence[PriorityUpdate] = ()
    cache: CacheState | None = None


class NewRows(NamedTuple):
    """The next frames that a device cache lacks."""

    frames: dict[str, Array | Blocks]
    sent: range
    held: range
    """The numbers of their rows, and of all the rows that the shard holds."""

    def completes(self, room: int) -> bool:
        """Whether a cache of this size then holds every row."""
        return self.sent.stop == self.held.stop and len(self.held) <= room


@dataclass(frozen=True)
class Sample:
    """One shard's answer: independent draws."""

    status: ShardStatus
    keys: Keys
    probability: Array
    """Within the shard."""
    frames: dict[str, Array | PackedSelection]
    """The stacks that end in the rows of `Items.read`. For a device cache it holds no frames, but
    those `ROWS`, and their `AGES`: how many rows of its episode lie before each."""
    fields: dict[str, Array]
    """[items, ...]: `action`, `reward`, `discount`, and the policy's extras."""
    new_rows: NewRows | None = None
    """For a device cache. They come with the draws, so no row arrives before its frame."""
    streamed: dict[str, Array | PackedSelection] = field(default_factory=dict)
    """For a device cache: `frames` as they would be without it, of the first items."""


def shard_for(chunk: ChunkId, shards: int) -> int:
    """Each actor deals its chunks out in turn, so shards fill alike and a retry finds the same."""
    return (chunk.actor + chunk.sequence) % shards
