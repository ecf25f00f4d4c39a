"""What an agent's update is given: a batch, and the run's progress. See `distrl.agent`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distrl.arrays import EXTRAS, Array, under
from distrl.config.values import Linear, value_at
from distrl.errors import InputError
from distrl.networks.devices import as_tensors
from distrl.networks.encoders import Tensors
from distrl.replay.episodes import EpisodeRows


class Batch(NamedTuple):
    """B transitions, on the learner's device."""

    observation: Tensors
    next_observation: Tensors
    """The one after the n steps."""
    action: Tensor
    reward: Tensor
    """[B]: the discounted sum over the n steps, clipped and scaled as the settings say."""
    discount: Tensor
    """[B]: γ to the number of those steps, or 0 where the episode terminated."""
    importance: Tensor
    """[B]: multiplies each loss, to make up for prioritized sampling."""
    extras: Tensors = {}  # noqa: RUF012

    def mean(self, losses: Tensor) -> Tensor:
        """Of each transition's loss, [B], weighted by `importance`."""
        if losses.shape != self.importance.shape:
            raise InputError(
                f"the agent's loss has shape {list(losses.shape)}. Give one number for each "
                f"transition: {list(self.importance.shape)}."
            )
        return (self.importance * losses).mean()


class EpisodeBatch:
    """The N steps of some whole episodes, end to end, on the learner's device.

    Observations can be large, so they are fetched for a part of the steps at a time.
    """

    def __init__(self, rows: EpisodeRows, batch_size: int, device: torch.device) -> None:
        self._rows, self._batch_size, self._device = rows, batch_size, device
        self._steps = steps = rows.stepped.nonzero()[0]
        self.action = self._tensor(rows.action[steps])
        self.reward = self._tensor(rows.rewards[steps]).float()
        self.first = self._tensor(rows.ages[steps] == 0)
        """[N]: whether the step begins an episode."""
        self.extras = {k: self._tensor(v[steps]) for k, v in under(EXTRAS, rows.columns).items()}

    def parts(self) -> list[slice]:
        """All the steps, in slices of at most `learner.batch_size`."""
        starts = range(0, len(self._steps), self._batch_size)
        return [slice(start, start + self._batch_size) for start in starts]

    def observation(self, steps: slice = slice(None)) -> Tensors:
        return as_tensors(self._rows.observation(self._steps[steps]), self._device)

    @torch.no_grad()
    def returns(self, value: Callable[[Tensors], Tensor] | None = None) -> Tensor:
        """[N], in float64. A truncated episode goes on with `value` of its last observation."""
        values, ends = np.zeros(len(self._rows.stepped)), (~self._rows.stepped).nonzero()[0]
        if value is not None:
            for some in np.array_split(ends, math.ceil(len(ends) / self._batch_size)):
                last = as_tensors(self._rows.observation(some), self._device)
                values[some] = value(last).tolist()
        return self._tensor(self._rows.returns(values)[self._steps])

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)


class Progress:
    """How far the run has come. A graph freezes the two counts, but not what `at` gives."""

    def __init__(self, device: torch.device) -> None:
        self.env_steps = self.updates = 0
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
