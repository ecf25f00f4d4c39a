"""Every random stream of a run, derived from its one seed."""

from enum import IntEnum

import numpy as np


class Role(IntEnum):
    """Who draws from a stream. The numbers enter the seed, so they never change."""

    ACTOR = 0
    SHARD = 1
    LEARNER = 2
    EVALUATOR = 3
    PLAYER = 4
    """`distrl eval` and `distrl check`, which so never replay the episodes of a run."""


def stream(seed: int, role: Role, index: int = 0, restart: int = 0) -> np.random.Generator:
    """A generator that shares nothing with that of any other seed, role, index or restart."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(role, index, restart)))


def draw_seed(rng: np.random.Generator) -> int:
    """A seed for a library that takes an integer. ALE takes no more than 31 bits."""
    return int(rng.integers(2**31 - 1))
