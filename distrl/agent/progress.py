"""How far the run has come, as an update sees it."""

import torch
from torch import Tensor

from distrl.config.values import Linear, value_at
from distrl.networks.tape import purity


class Progress:
    """How far the run has come. A graph freezes the two counts, but not what `at` gives."""

    def __init__(self, device: torch.device) -> None:
        self._clock, self._updates, self._reward_factor = 0, 0, 1.0
        self._device, self._values = device, dict[Linear, Tensor]()

    @property
    def env_steps(self) -> int:
        purity.refuse("it reads progress.env_steps")
        return self._clock

    @property
    def updates(self) -> int:
        purity.refuse("it reads progress.updates")
        return self._updates

    @property
    def reward_factor(self) -> float:
        """What `agent.reward_scale=auto` has chosen, for an agent that is given raw returns."""
        purity.refuse("it reads progress.reward_factor")
        return self._reward_factor

    def at(self, schedule: float | Linear) -> Tensor | float:
        """The value of a `Schedule` now."""
        if not isinstance(schedule, Linear):
            return schedule
        if schedule not in self._values:
            purity.refuse("it begins a schedule")
            value = value_at(schedule, self._clock)
            self._values[schedule] = torch.tensor(value, device=self._device)
        return self._values[schedule]

    def _move_to(self, clock: int) -> None:
        if clock != self._clock:
            self._clock = clock
            for schedule, value in self._values.items():
                value.fill_(value_at(schedule, clock))
