"""Rounds of whole episodes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distrl.arrays import EXTRAS, INFO, Array, under
from distrl.config.settings import Config
from distrl.networks.devices import as_tensors
from distrl.networks.encoders import Tensors
from distrl.replay.flow.control import FlowSpec
from distrl.replay.flow.rounds import RoundControl
from distrl.replay.kinds.kind import Learning, OnPolicy
from distrl.replay.queued import EpisodeRows
from distrl.replay.writer import ChunkLayout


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
        self.info = {k: self._tensor(v[steps]) for k, v in under(INFO, rows.columns).items()}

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


@dataclass(frozen=True)
class Episodes(OnPolicy):
    """Rounds of whole episodes, each played on one version of the weights and delivered once."""

    steps: int = 2000
    """The fewest in a round."""
    max_lag: int = 0
    """How many rounds actors may be ahead of the learner."""

    @property
    def why_eager(self) -> str:
        return "rounds of episodes differ in length"

    @property
    def publishing_periods(self) -> tuple[str | int, ...]:
        return "auto", 1

    def layout(self, stack: int = 1, packed: frozenset[str] = frozenset()) -> ChunkLayout:
        return ChunkLayout(None, stack, packed)

    def flow(self, spec: FlowSpec) -> RoundControl:
        return RoundControl(spec, self.max_lag, self.steps, whole=True)

    def updates_per_step(self, config: Config) -> float:
        return 1 / self.steps

    def batches(self, rows: EpisodeRows, learning: Learning) -> Iterator[EpisodeBatch]:
        rows.rewards = learning.fit_reward_scale(rows).rewards(rows.rewards, rows.discounts)
        yield (batch := EpisodeBatch(rows, learning.batch_size, learning.device))
        # Only now: the update must judge the steps by the very policy that took them.
        for part in batch.parts():
            learning.observe(batch.observation(part))
