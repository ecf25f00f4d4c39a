"""What stepping envs gives."""

from typing import NamedTuple

import numpy as np

from distrl.arrays import Array

RELABELED = "_distrl_copies"
"""The key of `info` that holds an episode's `RelabeledSteps`."""


class Episode(NamedTuple):
    env_index: int
    score: float
    length: int
    info: dict[str, float]
    """The numbers in the last step's `info`."""
    has_failed: bool = False
    """Whether the env raised in it, each time that it was played."""
    is_cut: bool = False
    """Whether it had not ended when its evaluation stopped it."""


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

    @staticmethod
    def idle(envs: int) -> "Outcome":
        no = np.zeros(envs, bool)
        return Outcome(no, np.zeros(envs), no, no, no, [])


class RelabeledSteps(NamedTuple):
    """Steps of one episode under other goals, with arrays of one entry per copy."""

    step: Array
    goal: Array
    """The number of the later observation whose achieved goal it aims at."""
    length: Array
    """Of its n-step window."""
    reward: Array
    """[copies, n]: of each step in the window."""
    terminated: Array
    """At the window's end."""
