"""The lowest and the highest values that training has seen."""

import numpy as np

from distrl.arrays import INFO, Array, State, under
from distrl.envs.spaces.codec import Codec
from distrl.replay.chunk import Chunk
from distrl.replay.frames import Blocks

MOST_ELEMENTS = 4096
"""A longer vector gets no range, since each policy's header holds them all."""


class Ranges:
    """Each is [2, elements], for the vectors of the observation and for the recorded `info`."""

    def __init__(self, state: State | None = None) -> None:
        self.observation, self.info = (
            {key: np.array(one) for key, one in (state or {}).get(group, {}).items()}
            for group in ("observation", "info")
        )

    def see(self, chunk: Chunk, codec: Codec) -> None:
        for part in codec.parts:
            frames = chunk.frames.get(part.key)
            if frames is not None and part.kind == "vector" and part.shape[0] <= MOST_ELEMENTS:
                plain = frames.unpack() if isinstance(frames, Blocks) else frames
                _widen(self.observation, part.key, plain)
        for key, values in under(INFO, chunk.columns).items():
            _widen(self.info, key, values[:, None])

    def add(self, other: "Ranges") -> None:
        for own, theirs in ((self.observation, other.observation), (self.info, other.info)):
            for key, values in theirs.items():
                _widen(own, key, values)

    def state_dict(self) -> State:
        return {group: {k: v.tolist() for k, v in one.items()} for group, one in vars(self).items()}


def _widen(ranges: dict[str, Array], key: str, rows: Array) -> None:
    low, high = ranges.get(key, (np.inf, -np.inf))
    ranges[key] = np.array([np.minimum(low, rows.min(0)), np.maximum(high, rows.max(0))], float)
