"""What stepping envs gives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from distrl.arrays import Array, Observation

RELABELED = "_distrl_copies"
"""The key of `info` that holds an episode's `RelabeledSteps`."""


Act = Callable[[Observation, Array, Array, Array], Array]
"""Takes the observations of some envs; and for all envs, which those are, which have just begun an
episode, and their last rewards. Gives the actions of those."""
Rule = Callable[[Any, float, Any], Any]
"""Takes one env's own observation, its last reward and any mask. Gives its own kind of action."""
Trace = list[dict[str, Any]]
"""The numbers of each step of an episode."""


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
    trace: Trace = []  # noqa: RUF012
    actions: list[Any] = []  # noqa: RUF012
    """The env's own. It has these two if they were asked for."""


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


class Outcome(NamedTuple):
    """One call of `Rows.step`, with arrays of one entry per row."""

    stepped: Array
    """False where the call was no step, but a reset or a wait. The other entries are then zero."""
    reward: Array
    terminated: Array
    truncated: Array
    """Never set together with `terminated`."""
    life_lost: Array
    episodes: list[Episode]
    relabeled: dict[int, tuple[RelabeledSteps, Observation]] = {}  # noqa: RUF012
    """With hindsight, for each env that has ended: its copies, and all envs' newest frames."""
    info: dict[str, Array] = {}  # noqa: RUF012
    """The columns of the keys that the agent has asked for."""

    @staticmethod
    def idle(envs: int) -> "Outcome":
        no = np.zeros(envs, bool)
        return Outcome(no, np.zeros(envs), no, no, no, [])
