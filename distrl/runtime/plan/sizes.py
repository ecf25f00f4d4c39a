"""Estimates of the bytes that a replay takes."""

import math

from distrl.envs.codec import Codec
from distrl.envs.probe import Probe
from distrl.replay.frames import Blocks
from distrl.replay.shard import BYTES_PER_SLOT
from distrl.replay.writer import ChunkLayout
from distrl.roles.cache import CacheSpec
from distrl.roles.flow_control import StreamPlan

BYTES_PER_ROW = 24
"""A row's action, reward and flags."""
BYTES_PER_PACKED_ROW = 13
CACHE_SLACK = 1.05
"""Rows stay in the device cache a little past their eviction, for the batches that wait."""


def rows_each(layout: ChunkLayout, flow: StreamPlan, envs_each: int) -> float:
    """Rows for each transition: its own, the overlap of chunks, and episodes' last observations."""
    overlap = 0 if layout.n_step is None else layout.n_step + layout.stack - 1
    return 1.05 + overlap / math.ceil(flow.rollout_steps / envs_each)


def cache_spec(codec: Codec, layout: ChunkLayout, flow: StreamPlan, envs_each: int) -> CacheSpec:
    """A ring that proves too small grows, so it starts from no more than two rows a transition."""
    capacity = math.ceil(flow.settings.capacity / flow.shards)
    rows = CACHE_SLACK * capacity * min(2.0, rows_each(layout, flow, envs_each))
    return CacheSpec(codec, flow.shards, capacity, int(rows) + 2 * flow.rollout_steps)


def replay_bytes(
    env: Probe, layout: ChunkLayout, flow: StreamPlan, envs_each: int, extras_bytes: int
) -> tuple[int, int]:
    """Memory and disk. Compression is measured on the frames that the probe saw."""
    plain, packed = float(BYTES_PER_ROW + extras_bytes), 0.0
    for key, frames in env.frames.items():
        if key in layout.packed:
            plain += BYTES_PER_PACKED_ROW
            packed += Blocks.pack(frames).data.nbytes / len(frames)
        else:
            plain += frames[0].nbytes
    capacity = flow.settings.capacity
    rows = capacity * rows_each(layout, flow, envs_each)
    on_disk = int(rows * packed) if flow.settings.storage == "disk" else 0
    return int(capacity * BYTES_PER_SLOT + rows * (plain + packed)) - on_disk, on_disk
