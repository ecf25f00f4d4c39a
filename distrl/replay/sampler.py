"""How several shards act as one replay."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from distrl.arrays import MASK, Array, Observation
from distrl.replay.frames import PackedSelection, Unpacker
from distrl.replay.samples import Keys, PriorityUpdate, Sample


@dataclass(frozen=True)
class Batches:
    """Several batches. Every array is [batches, batch size, ...]."""

    observation: Observation
    next_observation: Observation
    fields: dict[str, Array]
    """Those of a `Sample`, and the `importance` weight."""
    keys: list[Keys]
    order: Array | None
    """Where each item stood among the samples, laid end to end; None if it has not moved."""

    def updates(self, priorities: Array) -> list[PriorityUpdate]:
        """Each shard's share of new priorities, for the first batches. NaN stands for none."""
        by_sample = np.full(self.fields["importance"].size, np.nan)
        given = slice(priorities.size)
        by_sample[given if self.order is None else self.order[given]] = priorities.ravel()
        shares = np.split(by_sample, np.cumsum([len(keys.serial) for keys in self.keys[:-1]]))
        return [
            PriorityUpdate(keys._replace(serial=keys.serial[used]), share[used])
            for keys, share in zip(self.keys, shares, strict=True)
            if (used := ~np.isnan(share)).any()
        ]


class ShardedSampler:
    """Draws from all shards in proportion to their mass.

    The masses are those last reported, so a little old. The importance weights use the probability
    with which each item was really drawn, which makes up for that.
    """

    def __init__(
        self,
        batch_size: int,
        rng: np.random.Generator,
        unpacker: Unpacker | None = None,
        logs: int | None = None,
    ) -> None:
        """The shard of the `logs` is meant to have its share, so no weight makes up for that."""
        self._logs = logs
        self._batch_size, self._rng, self._unpacker = batch_size, rng, unpacker or Unpacker()

    def split(self, batches: int, masses: Sequence[float]) -> tuple[Array, Array]:
        """How many items to ask of each shard, and each shard's probability to be asked."""
        shares = np.array(masses) / sum(masses)
        return self._rng.multinomial(batches * self._batch_size, shares), shares

    def mix(self, samples: list[Sample], shares: Array, beta: float) -> Batches:
        samples = [sample for sample in samples if len(sample.probability)]
        count = sum(len(sample.probability) for sample in samples)
        order = self._rng.permutation(count) if len(samples) > 1 else None

        def join(pieces: list[Array]) -> Array:
            items = pieces[0] if order is None else np.concatenate(pieces)[order]
            return items.reshape(-1, self._batch_size, *items.shape[1:])

        probability = join([sample.probability * shares[sample.keys.shard] for sample in samples])
        fields = {name: join([one.fields[name] for one in samples]) for name in samples[0].fields}
        if self._logs is not None:
            is_logged = join(
                [np.full(len(x.probability), x.keys.shard == self._logs) for x in samples]
            )
            least = np.where(is_logged, 1, probability).min(axis=1, keepdims=True)
            probability = np.where(is_logged, least, probability)
        # (N·P)^−β over the batch's largest: N cancels.
        fields["importance"] = (
            (probability.min(axis=1, keepdims=True) / probability) ** beta
        ).astype(np.float32)
        observation, next_observation = sides = Observation(), Observation()
        for key in samples[0].frames:
            frames = self._gathered([sample.frames[key] for sample in samples], order)
            for side, own in zip(
                sides, frames[..., -1, :] if key == MASK else frames, strict=False
            ):
                side[key] = own.reshape(-1, self._batch_size, *own.shape[1:])
        return Batches(observation, next_observation, fields, [one.keys for one in samples], order)

    def _gathered(self, pieces: list[Array | PackedSelection], order: Array | None) -> Array:
        """As in a `Sample`. Images are large, so each is unpacked straight into its place."""
        packed = [piece for piece in pieces if isinstance(piece, PackedSelection)]
        if not packed:
            plain = cast(list[Array], pieces)
            return plain[0] if order is None else np.concatenate(plain, axis=1).take(order, axis=1)
        ends = np.cumsum([piece.block.shape[1] for piece in packed])
        shape = (len(packed[0].block), int(ends[-1]), *packed[0].block.shape[2:])
        rows = np.arange(math.prod(shape)).reshape(shape)
        rows = rows if order is None else rows[:, order.argsort()]
        frames = self._unpacker.selections(packed, np.split(rows, ends[:-1], axis=1))
        return frames.reshape(*shape, *frames.shape[1:])
