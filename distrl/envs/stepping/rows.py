"""What an actor steps. A row is anything that observes and acts."""

from typing import Any, NamedTuple, Protocol

from distrl.arrays import Array, Observation
from distrl.envs.stepping.records import Outcome


class Last(NamedTuple):
    envs: Array
    """Which envs it is for. The arrays have a row for all."""
    frames: Observation
    observation: Observation


class Rows(Protocol):
    """Call `reset`, then `step` again and again. Every array has an entry for each row.

    A row that is not `ready` has a step open, and goes on showing what its action was chosen on.
    Writers keep the arrays, so a step makes new ones and never changes the old.
    """

    count: int
    frames: Observation
    """The newest."""
    observation: Observation
    """The stack of frames, padded with an episode's first."""
    first: Array
    reward: Array
    """Of its latest step."""
    ended: Array
    """Whether it shows an episode's last observation. Its next action only starts a new episode."""
    last: Last | None
    """Rows that have reset at once are never `ended`. This has their last observations."""

    @property
    def ready(self) -> Array | None:
        """Those that wait for an action. None stands for all."""

    @property
    def answered(self) -> Array | None:
        """Those whose open step or reset the latest call has finished. None stands for all."""

    def reset(self) -> None:
        """Starts a new episode in every row, and drops the open steps."""

    def step(self, actions: Array, playing: Array) -> Outcome:
        """Gives the ready rows their actions, and waits for some.

        A row that is not `playing` is of no more use until the next `reset`.
        """

    def set_attributes(self, attributes: dict[str, Any]) -> None: ...

    def take_faults(self) -> list[str]:
        """What the envs that were made anew have raised since the last call."""

    def close(self) -> None: ...
