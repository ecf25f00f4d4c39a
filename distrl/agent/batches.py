"""What an agent's update is given: a batch, and the run's progress. See `distrl.agent`."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distrl.arrays import EXTRAS, Array, under
from distrl.config.values import Linear, value_at
from distrl.errors import InputError
from distrl.networks.devices import Gather, as_dtype, as_tensor, as_tensors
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
        return _weighted_mean(losses, self.importance, "transition")


class SequenceBatch(NamedTuple):
    """B sequences of T steps: the burn-in, the length, and the n steps that follow.

    All but `state` and `importance` is [B, T, ...]. A sequence may hold several episodes.
    """

    observation: Tensors
    state: Tensors
    """The policy's, before it saw the first observation."""
    action: Tensor
    reward: Tensor
    discount: Tensor
    """As in a `Batch`, over each step's n steps."""
    next_step: Tensor
    """Which of the T observations follows those n steps."""
    stepped: Tensor
    """False for an episode's last observation, in which nothing was done."""
    first: Tensor
    """Where the state goes back to the initial one, before the observation is seen."""
    last_reward: Tensor
    """The env's own, of the step before, as the policy was given it."""
    importance: Tensor
    extras: Tensors = {}  # noqa: RUF012

    def mean(self, losses: Tensor) -> Tensor:
        """Of each sequence's loss, [B], weighted by `importance`."""
        return _weighted_mean(losses, self.importance, "sequence")


def _weighted_mean(losses: Tensor, importance: Tensor, item: str) -> Tensor:
    if losses.shape != importance.shape:
        raise InputError(
            f"the agent's loss has shape {list(losses.shape)}. Give one number for each "
            f"{item}: {list(importance.shape)}."
        )
    return (importance * losses).mean()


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


class Minibatch(NamedTuple):
    """B steps of a round of rollouts, on the learner's device."""

    observation: Tensors
    action: Tensor
    extras: Tensors
    targets: Tensors
    """These steps' share of what `prepare` returned."""


class RolloutBatch:
    """The N steps of a round, on the learner's device. Each env's steps follow one another."""

    def __init__(self, rows: EpisodeRows, batch_size: int, device: torch.device) -> None:
        self._batch_size, self._device, steps = batch_size, device, rows.owned.nonzero()[0]
        seen = np.union1d(steps, steps + 1)
        self._steps, self._seen = self._tensor(seen.searchsorted(steps)), len(seen)
        """Where the steps are among all the observations, and how many of those there are."""
        self._frames = {
            key: Gather(
                as_tensor(frames.reshape(len(frames), -1).view(np.uint8)).to(device),
                self._tensor(rows.places(key, seen)),
                frames.shape[1:],
                as_dtype(str(frames.dtype)),
            )
            for key, frames in rows.frames.items()
        }
        self.action = self._tensor(rows.action[steps])
        self.reward = self._tensor(rows.rewards[steps]).float()
        self.discount = self._tensor(rows.discounts[steps]).float()
        """[N]: γ, or 0 where the episode terminated."""
        self.continues = self._tensor(rows.owned[steps + 1])
        """[N]: whether the next of the N is this step's successor in its episode."""
        self.extras = {k: self._tensor(v[steps]) for k, v in under(EXTRAS, rows.columns).items()}

    def values(self, value: Callable[[Tensors], Tensor]) -> tuple[Tensor, Tensor]:
        """`value` of each step's observation, and of the one that truly followed it."""
        parts = torch.arange(self._seen, device=self._device).split(self._part)
        found = torch.cat([value(self._observation(some)) for some in parts])
        return found[self._steps], found[self._steps + 1]

    def map(self, function: Callable[[Tensors, Tensor], Tensor]) -> Tensor:
        """[N, ...]: `function` of the observations and the actions, a part at a time."""
        parts = zip(self._observations(), self.action.split(self._part), strict=True)
        return torch.cat([function(observation, action) for observation, action in parts])

    def _minibatches(self, targets: Tensors, epochs: int) -> Iterator[Minibatch]:
        """All of one size. So an epoch leaves out, or repeats, up to half a minibatch of steps."""
        count, size = len(self._steps), self._batch_size
        for _ in range(epochs):
            order = np.resize(torch.randperm(count).numpy(), (max(1, round(count / size)), size))
            for picked in self._tensor(order):
                extras, mine = (
                    {k: v[picked] for k, v in one.items()} for one in (self.extras, targets)
                )
                yield Minibatch(
                    self._observation(self._steps[picked]), self.action[picked], extras, mine
                )

    def _observations(self) -> Iterator[Tensors]:
        return map(self._observation, self._steps.split(self._part))

    @property
    def _part(self) -> int:
        """With no gradients to keep, more steps fit in memory at once."""
        return 4 * self._batch_size

    def _observation(self, some: Tensor) -> Tensors:
        return {key: frames.take(some) for key, frames in self._frames.items()}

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
