"""What stepping envs gives."""

from typing import NamedTuple

from distrl.arrays import Array


class Episode(NamedTuple):
    env_index: int
    score: float
    length: int
    info: dict[str, float]
    """The numbers in the last step's `info`."""


class Outcome(NamedTuple):
    """One call of `EnvBatch.step`, with arrays of one entry per env."""

    stepped: Array
    """False where the call was no step, but a reset or a wait. The other entries are then zero."""
    reward: Array
    terminated: Array
    truncated: Array
    """Never set together with `terminated`."""
    life_lost: Array
    episodes: list[Episode]
