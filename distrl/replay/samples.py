"""What passes between a shard and the other roles."""

from dataclasses import dataclass
from typing import NamedTuple

from distrl.arrays import Array
from distrl.replay.chunk import Chunk, ChunkId
from distrl.replay.frames import PackedSelection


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
class Backlog:
    """The next of a shard's chunks that are not yet saved."""

    status: ShardStatus
    chunks: list[Chunk]
    weights: Array
    """Of their transitions."""
    end: int
    """The number of the transition after their last."""
    all_weights: Array | None
    """Of all that the shard holds, if they were asked for."""


@dataclass(frozen=True)
class Sample:
    """One shard's answer: independent draws."""

    status: ShardStatus
    keys: Keys
    probability: Array
    """Within the shard."""
    frames: dict[str, Array | PackedSelection]
    """[2, items, stack, ...]: the observation, and the one at the window's end."""
    fields: dict[str, Array]
    """[items, ...]: `action`, `reward` and `discount`."""


def shard_for(chunk: ChunkId, shards: int) -> int:
    """Each actor deals its chunks out in turn, so shards fill alike and a retry finds the same."""
    return (chunk.actor + chunk.sequence) % shards
