"""Rounds of rollouts, learned from in minibatches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distrl.arrays import EXTRAS, Array, under
from distrl.config.settings import Config
from distrl.networks.devices import Gather, as_dtype, as_tensor
from distrl.networks.encoders import Tensors
from distrl.replay.flow.control import FlowSpec
from distrl.replay.flow.rounds import RoundControl
from distrl.replay.kinds.kind import Learning, OnPolicy
from distrl.replay.queued import EpisodeRows
from distrl.replay.writer import ChunkLayout, RoundWriter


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


@dataclass(frozen=True)
class Rollouts(OnPolicy):
    """Rounds of consecutive steps from every env, each learned from in minibatches and dropped."""

    length: int = 128
    """The steps of each env in a round."""
    epochs: int = 1
    """Passes over a round, in minibatches of `learner.batch_size`."""
    max_lag: int = 0
    """How many rounds actors may be ahead of the learner."""

    def writer(self, layout: ChunkLayout, envs: int, actor: int, restart: int) -> RoundWriter:
        return RoundWriter(layout, envs, actor, restart)

    def flow(self, spec: FlowSpec) -> RoundControl:
        return RoundControl(spec, self.max_lag, spec.batch_size, self.length * spec.envs_each)

    def updates_per_step(self, config: Config) -> float:
        return self.epochs / config.learner.batch_size

    def batches(self, rows: EpisodeRows, learning: Learning) -> Iterator[Minibatch]:
        rows.rewards = learning.fit_reward_scale(rows).rewards(rows.rewards, rows.discounts)
        rollouts = RolloutBatch(rows, learning.batch_size, learning.device)
        yield from rollouts._minibatches(learning.prepare(rollouts), self.epochs)
        for observation in rollouts._observations():
            learning.observe(observation)
