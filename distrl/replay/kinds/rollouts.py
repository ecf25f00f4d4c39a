"""Rounds of rollouts, learned from in minibatches."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distrl.arrays import EXTRAS, INFO, LAST_REWARD, TOTALS, Array, under
from distrl.config.settings import Config
from distrl.errors import InputError
from distrl.networks.devices import Gather, as_dtype, as_tensor
from distrl.networks.encoders import Tensors
from distrl.replay.chunk import STATE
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
    info: Tensors = {}  # noqa: RUF012
    state: Tensors = {}  # noqa: RUF012
    """With sequences: the policy's, before each step."""
    first: Tensor = torch.ones(1, 0, dtype=torch.bool)
    """[T, sequences], the layout of the B steps: where one does not follow on the one before."""

    def unroll(
        self, step: Callable[[Tensor, Tensors], tuple[Tensor, Tensors]], inputs: Tensor
    ) -> Tensor:
        """[B, ...]: the outputs of `step(inputs, state)`, which also gives the next state."""
        stored = {k: v.unflatten(0, self.first.shape).unbind() for k, v in self.state.items()}
        state, outputs = {name: values[0] for name, values in stored.items()}, []
        for time, given in enumerate(inputs.unflatten(0, self.first.shape).unbind()):
            for name, values in stored.items() if time else ():
                first = self.first[time].view(-1, *[1] * (values[time].ndim - 1))
                is_given = name == LAST_REWARD
                state[name] = values[time] if is_given else values[time].where(first, state[name])
            output, state = step(given, dict(state))
            outputs.append(output)
        return torch.cat(outputs)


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
        self.extras, self.info = (self._columns(rows, group, steps) for group in (EXTRAS, INFO))
        self.episode_info = self._columns(rows, TOTALS, steps[rows.ends[steps]])
        """The sum of each key of `info` over each episode that has ended in this round."""
        self._state = self._columns(rows, STATE, seen)
        self._goes_on, self._actions = rows.owned[seen], self._tensor(rows.action[seen])
        self._env_rewards = self._tensor(rows.env_rewards[seen]).float()

    def values(self, value: Callable[..., Any]) -> tuple[Tensor, Tensor]:
        """`value` of each step's observation, and of the one that truly followed it.

        With sequences it is `value(observation, action, state)`, and gives the next state too.
        Those take the place of the stored ones, which may stem from older weights.
        """
        if self._state:
            found = self._follow(value)
        else:
            parts = torch.arange(self._seen, device=self._device).split(self._part)
            found = torch.cat([value(self._observation(some)) for some in parts])
        return found[self._steps], found[self._steps + 1]

    def map(self, function: Callable[..., Tensor]) -> Tensor:
        """[N, ...]: `function` of the observations, the actions and any states, in parts."""
        return torch.cat([function(*self._arguments(one)) for one in self._steps.split(self._part)])

    def _follow(self, value: Callable[..., Any]) -> Tensor:
        """Goes through all the runs of steps side by side, each from its stored first state."""
        rows, places, found = np.append(True, ~self._goes_on[:-1]).nonzero()[0], [], []
        while len(rows):
            places.append(some := self._tensor(rows))
            values, after = value(*self._arguments(some))
            found.append(values)
            going = self._tensor(self._goes_on[rows].nonzero()[0])
            for name, state in self._state.items():
                new = self._env_rewards[some] if name == LAST_REWARD else after[name]
                state[some[going] + 1] = new[going].to(state.dtype)
            rows = rows[self._goes_on[rows]] + 1
        return torch.cat(found)[torch.cat(places).argsort()]

    def _arguments(self, some: Tensor) -> tuple[Any, ...]:
        state = [_picked(self._state, some)] if self._state else []
        return self._observation(some), self._actions[some], *state

    def _minibatches(self, targets: Tensors, epochs: int, length: int = 1) -> Iterator[Minibatch]:
        """All of one size. So an epoch leaves out, or repeats, up to half a minibatch of steps."""
        count, width = len(self._steps), max(1, self._batch_size // length)
        starts, first = math.ceil(count / length), ~self.continues.roll(1)
        for _ in range(epochs):
            order = np.resize(
                torch.randperm(starts).numpy(), (max(1, round(starts / width)), width)
            )
            shift = int(torch.randint(length, ())) if length > 1 else 0
            steps = (length * order[:, None] + shift + np.arange(length)[:, None]) % count
            for grid in self._tensor(steps):
                seen = self._steps[picked := grid.view(-1)]
                yield Minibatch(
                    self._observation(seen),
                    self.action[picked],
                    _picked(self.extras, picked),
                    _picked(targets, picked),
                    _picked(self.info, picked),
                    _picked(self._state, seen),
                    first[grid],
                )

    def _observations(self) -> Iterator[Tensors]:
        return map(self._observation, self._steps.split(self._part))

    def _columns(self, rows: EpisodeRows, group: str, some: Array) -> Tensors:
        return {name: self._tensor(one[some]) for name, one in under(group, rows.columns).items()}

    @property
    def _part(self) -> int:
        """With no gradients to keep, more steps fit in memory at once."""
        return 4 * self._batch_size

    def _observation(self, some: Tensor) -> Tensors:
        return {key: frames.take(some) for key, frames in self._frames.items()}

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)


def _picked(named: Tensors, some: Tensor) -> Tensors:
    return {name: values[some] for name, values in named.items()}


@dataclass(frozen=True)
class Rollouts(OnPolicy):
    """Rounds of consecutive steps from every env, each learned from in minibatches and dropped."""

    length: int = 128
    """The steps of each env in a round."""
    epochs: int = 1
    """Passes over a round, in minibatches of `learner.batch_size`."""
    max_lag: int = 0
    """How many rounds actors may be ahead of the learner."""
    sequence_steps: int = 0
    """If set, a minibatch is made of sequences of so many steps, and has the policy's state."""

    @property
    def records_state(self) -> bool:
        return self.sequence_steps > 0

    def check(self, config: Config, shards: int) -> None:
        super().check(config, shards)
        if config.learner.batch_size < self.sequence_steps:
            raise InputError(
                f"a sequence has {self.sequence_steps:,} steps, which is more than "
                "learner.batch_size. Raise that, or shorten the sequences."
            )

    def recorded_bytes(self, columns: dict[str, Array]) -> int:
        state = sum(one.nbytes for one in under(STATE, columns).values())
        return super().recorded_bytes(columns) + state

    def writer(self, layout: ChunkLayout, envs: int, actor: int, restart: int) -> RoundWriter:
        return RoundWriter(layout, envs, actor, restart)

    def flow(self, spec: FlowSpec) -> RoundControl:
        return RoundControl(spec, self.max_lag, spec.batch_size, self.length * spec.envs_each)

    def updates_per_step(self, config: Config) -> float:
        return self.epochs / config.learner.batch_size

    def batches(self, rows: EpisodeRows, learning: Learning) -> Iterator[Minibatch]:
        rows.rewards = learning.fit_reward_scale(rows).rewards(rows.rewards, rows.discounts)
        rollouts = RolloutBatch(rows, learning.batch_size, learning.device)
        targets = learning.prepare(rollouts)
        yield from rollouts._minibatches(targets, self.epochs, self.sequence_steps or 1)
        for observation in rollouts._observations():
            learning.observe(observation)
