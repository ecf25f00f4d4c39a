"""Sequences, sampled from the replay by priority. `replay/sequences.py` cuts and stores them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from distrl.arrays import Array, under
from distrl.config.settings import Config
from distrl.errors import InputError
from distrl.networks.encoders import Tensors
from distrl.replay.chunk import STARTS, STATE, ReturnRule
from distrl.replay.kinds.kind import Kind, named_fields, weighted_mean
from distrl.replay.sequences import SequenceItems, SequenceWriter
from distrl.replay.writer import ChunkLayout

BATCHES_PER_CALL = 8
"""Each is tens of times the work of a batch of transitions."""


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
    info: Tensors = {}  # noqa: RUF012

    def mean(self, losses: Tensor) -> Tensor:
        """Of each sequence's loss, [B], weighted by `importance`."""
        return weighted_mean(losses, self.importance, "sequence")


@dataclass(frozen=True)
class Sequences(Kind):
    """Consecutive steps of one env, sampled by priority, with the policy's state at their start."""

    length: int = 40
    """The steps to learn from. A sequence starts every half of that."""
    burn_in: int = 0
    """Steps before those."""
    n_step: int = 1
    """Rewards summed before the next observation. So many more steps follow."""

    @property
    def records_state(self) -> bool:
        return True

    @property
    def steps_each(self) -> int:
        return self.length

    @property
    def observations_each(self) -> int:
        return self.burn_in + self.length + self.n_step

    @property
    def stride(self) -> int:
        return max(1, self.length // 2)

    def check(self, config: Config, shards: int) -> None:
        super().check(config, shards)
        if config.replay.capacity < 2 * shards * self.observations_each:
            raise InputError(
                f"a sequence has {self.observations_each:,} steps, and each shard needs room for "
                "two. Raise replay.capacity, or shorten the sequences."
            )

    def layout(self, stack: int = 1, packed: frozenset[str] = frozenset()) -> ChunkLayout:
        """A run of steps is stored with one more sequence's rows, so large frames get long runs."""
        run_steps = (16 if packed else 4) * self.stride
        return ChunkLayout(self.observations_each + 1, stack, packed, run_steps=run_steps)

    def writer(self, layout: ChunkLayout, envs: int, actor: int, restart: int) -> SequenceWriter:
        return SequenceWriter(layout, envs, actor, restart, self.observations_each, self.stride)

    def kept(self, columns: dict[str, Array]) -> dict[str, Array]:
        return super().kept(columns) | {name: columns[name] for name in columns.keys() & {STARTS}}

    def recorded_bytes(self, columns: dict[str, Array]) -> int:
        state = sum(one.nbytes for one in under(STATE, columns).values())
        return super().recorded_bytes(columns) + math.ceil(state / self.stride)

    def items(self, rule: ReturnRule) -> SequenceItems:
        return SequenceItems(rule, self.observations_each)

    def batches_per_call(self, batch_size: int) -> int:
        return BATCHES_PER_CALL

    def batch(self, now: Tensors, then: Tensors, fields: Tensors) -> SequenceBatch:
        return SequenceBatch(now, under(STATE, fields), **named_fields(fields))
