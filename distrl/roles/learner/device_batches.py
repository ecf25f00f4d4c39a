"""Batches from the replay, as the loader hands them to the learner."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from distrl.agent import Batch, SequenceBatch
from distrl.arrays import EXTRAS, under
from distrl.networks.devices import Gather
from distrl.networks.encoders import Tensors
from distrl.replay.chunk import STATE
from distrl.replay.sampler import Batches
from distrl.roles.learner.cache import DeviceCache


class Observations(Mapping[str, Tensor]):
    """Those of a call's batches. As a mapping it gives them end to end."""

    def __init__(self, parts: Mapping[str, Tensor | Gather], has_steps: bool = False) -> None:
        self._parts, self._has_steps = parts, has_steps

    def __getitem__(self, key: str) -> Tensor:
        return self._take(key, slice(None)).flatten(0, 1 + self._has_steps)

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def of_batch(self, index: int) -> Tensors:
        return {key: self._take(key, index) for key in self._parts}

    def _take(self, key: str, batch: int | slice) -> Tensor:
        part = self._parts[key]
        return part.take(batch) if isinstance(part, Gather) else part[batch]


@dataclass(frozen=True)
class DeviceBatches:
    """Batches from the replay, on the device. They hold until they are given back."""

    observations: Observations
    next_observations: Observations
    fields: list[Tensors]
    source: Batches
    cache: DeviceCache | None

    def __iter__(self) -> Iterator[Batch | SequenceBatch]:
        now, then = self.observations, self.next_observations
        for index, fields in enumerate(self.fields):
            yield batch_of(now.of_batch(index), then.of_batch(index), fields)


def batch_of(now: Tensors, then: Tensors, fields: Tensors) -> Batch | SequenceBatch:
    """Sequences have no next observations."""
    named, extras = {k: v for k, v in fields.items() if "/" not in k}, under(EXTRAS, fields)
    if then:
        return Batch(now, then, **named, extras=extras)
    return SequenceBatch(now, under(STATE, fields), **named, extras=extras)
