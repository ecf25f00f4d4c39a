"""Estimates of the bytes that a replay takes, and episodes that are held until they end."""

import math

from distrl.envs.spaces.codec import Codec
from distrl.envs.trial.probe import Probe
from distrl.replay.flow.control import FlowSpec
from distrl.replay.frames import Blocks
from distrl.replay.shard import BYTES_PER_SLOT
from distrl.replay.writer import ChunkLayout
from distrl.roles.learner.cache import CacheSpec
from distrl.roles.messages import ROLLOUT_SECONDS

BYTES_PER_ROW = 24
"""A row's action, reward and flags."""
BYTES_PER_PACKED_ROW = 13
BYTES_PER_CHUNK = 240
"""A shard's note of where a chunk lies."""
BYTES_PER_HELD_ROW = 64
"""A row's action, reward and flags, and the indices and returns that are worked out for it."""
CACHE_SLACK = 1.05
"""Rows stay in the device cache a little past their eviction, for the batches that wait."""


def steps_each(env: Probe, flow: FlowSpec, envs_each: int, runtime: str) -> float:
    """The steps that one env adds to a chunk. Infinite if no episode is ever cut."""
    if env.recipe.source.settings.exclusive:
        return math.inf
    steps = flow.rollout_steps / envs_each
    if runtime == "ray" and env.recipe.step_seconds:
        steps = min(steps, ROLLOUT_SECONDS / env.recipe.step_seconds / envs_each)
    return math.ceil(steps)


def rows_each(layout: ChunkLayout, steps: float) -> float:
    """Rows for each transition: its own, the overlap of chunks, and episodes' last observations."""
    overlap = 0 if layout.n_step is None else layout.n_step + layout.stack - 1
    return (1.05 + overlap / max(steps, layout.run_steps) + layout.copies * (overlap + 1)) / (
        1 + layout.copies
    )


def cache_spec(codec: Codec, layout: ChunkLayout, flow: FlowSpec, envs_each: int) -> CacheSpec:
    """A ring that proves too small grows, so it starts from no more than two rows a transition."""
    capacity = math.ceil(flow.replay.capacity / flow.shards)
    most = math.inf if layout.copies or layout.run_steps > 1 else 2.0
    each = min(most, rows_each(layout, math.ceil(flow.rollout_steps / envs_each)))
    rows = CACHE_SLACK * capacity * each
    return CacheSpec(codec, flow.shards, capacity, int(rows) + 2 * flow.rollout_steps)


def replay_bytes(
    env: Probe,
    layout: ChunkLayout,
    flow: FlowSpec,
    envs_each: int,
    extras_bytes: int,
    runtime: str,
) -> tuple[int, int]:
    """Memory and disk. Compression is measured on the frames that the probe saw."""
    steps = steps_each(env, flow, envs_each, runtime)
    each = rows_each(layout, steps)
    plain, packed = float(BYTES_PER_ROW + extras_bytes), 0.0
    for key, frames in env.frames.items():
        if key in layout.packed:
            plain += BYTES_PER_PACKED_ROW
            # Frames compress well only beside their neighbours, and a short chunk has few.
            run = (
                len(frames)
                if layout.n_step is None
                else int(min(len(frames), max(steps, layout.run_steps) * each))
            )
            runs = (frames[first : first + run] for first in range(0, len(frames), run))
            packed += sum(Blocks.pack(one).data.nbytes for one in runs) / len(frames)
        else:
            plain += frames[0].nbytes
    capacity = flow.replay.capacity
    rows, chunks = capacity * each, capacity / (steps * envs_each)
    on_disk = int(rows * packed) if flow.replay.storage == "disk" else 0
    total = capacity * BYTES_PER_SLOT + chunks * BYTES_PER_CHUNK + rows * (plain + packed)
    return int(total) - on_disk, on_disk
