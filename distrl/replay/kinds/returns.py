"""The returns of each episode's steps as soon as it has ended, for episodic control."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from distrl.arrays import EXTRAS, Array, under
from distrl.config.settings import AgentSettings, Config
from distrl.networks.encoders import Tensors
from distrl.replay.chunk import Q_BEST, Q_TAKEN, Chunk, ReturnRule
from distrl.replay.kinds.kind import Delivery, Kind, Learning, named_fields
from distrl.replay.kinds.transitions import Batch
from distrl.replay.queued import EpisodeRows
from distrl.replay.reward_scale import RewardScale
from distrl.replay.writer import ChunkLayout


class ReturnBatch(NamedTuple):
    """The N steps of some whole episodes, with no observations. Returns are in the env's units."""

    action: Array
    returns: Array
    extras: dict[str, Array]

    @staticmethod
    def of(rows: EpisodeRows, returns: Array) -> "ReturnBatch":
        extras = {k: v[rows.stepped] for k, v in under(EXTRAS, rows.columns).items()}
        return ReturnBatch(rows.action[rows.stepped], returns, extras)


@dataclasses.dataclass(frozen=True)
class Returns(Kind):
    """One update for each `ReturnBatch`. A truncated episode goes on with its last value."""

    is_scaled = False

    def layout(self, stack: int = 1, packed: frozenset[str] = frozenset()) -> ChunkLayout:
        return ChunkLayout(None, stack, packed, has_frames=False)

    def kept(self, columns: dict[str, Array]) -> dict[str, Array]:
        return {}

    def deliver(self, chunk: Chunk, rule: ReturnRule, scale: RewardScale) -> Delivery:
        return Delivery(queued=chunk)

    def items(self, rule: ReturnRule) -> None:
        return None

    def updates_per_step(self, config: Config) -> None:
        return None

    def batches(self, rows: EpisodeRows, learning: Learning) -> Iterator[ReturnBatch]:
        yield ReturnBatch.of(rows, rows.returns(rows.columns[Q_BEST])[rows.stepped])


@dataclasses.dataclass(frozen=True)
class ReplayedReturns(Kind):
    """`prepare` gets each `ReturnBatch`, and `update` a `Batch` whose reward is the return."""

    is_scaled = False

    n_step: int = 100
    """Rewards summed before the value that the policy gave while it acted."""

    def rule(self, settings: AgentSettings) -> ReturnRule:
        return dataclasses.replace(super().rule(settings), bootstrap=Q_BEST)

    def layout(self, stack: int = 1, packed: frozenset[str] = frozenset()) -> ChunkLayout:
        return ChunkLayout(None, stack, packed)

    def kept(self, columns: dict[str, Array]) -> dict[str, Array]:
        return {Q_BEST: columns[Q_BEST]}

    def deliver(self, chunk: Chunk, rule: ReturnRule, scale: RewardScale) -> Delivery:
        windows = rule.windows(chunk)
        errors = scale.factor * (windows.reward - chunk.columns[Q_TAKEN][windows.row])
        stored, queued = (
            super().deliver(chunk, rule, scale).stored,
            dataclasses.replace(chunk, frames={}),
        )
        return Delivery(stored, errors if scale.is_chosen else None, queued)

    def batch(self, now: Tensors, then: Tensors, fields: Tensors) -> Batch:
        return Batch(now, then, **named_fields(fields))

    def batches(self, rows: EpisodeRows, learning: Learning) -> Iterator[Any]:
        learning.fit_reward_scale(rows)
        learning.prepare(ReturnBatch.of(rows, rows.window_returns()))
        yield from ()
