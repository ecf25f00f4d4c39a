"""How far the run has come, as an update sees it."""

import torch
from torch import Tensor

from distrl.config.values import Linear, value_at


class Progress:
    """How far the run has come. A graph freezes the two counts, but not what `at` gives."""

    def __init__(self, device: torch.device) -> None:
        self.env_steps = self.updates = 0
        self.reward_factor = 1.0
        """What `agent.reward_scale=auto` has chosen, for an agent that is given raw returns."""
        self._device, self._values = device, dict[Linear, Tensor]()

    def at(self, schedule: float | Linear) -> Tensor | float:
        """The value of a `Schedule` now."""
        if not isinstance(schedule, Linear):
            return schedule
        if schedule not in self._values:
            value = value_at(schedule, self.env_steps)
            self._values[schedule] = torch.tensor(value, device=self._device)
        return self._values[schedule]

    def _move_to(self, env_steps: int) -> None:
        if env_steps != self.env_steps:
            self.env_steps = env_steps
            for schedule, value in self._values.items():
                value.fill_(value_at(schedule, env_steps))
