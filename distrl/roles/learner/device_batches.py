"""Batches from the replay, as the loader hands them to the learner."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from distrl.networks.devices import Gather
from distrl.networks.encoders import Tensors
from distrl.replay.kinds.kind import Kind
from distrl.replay.sampler import Batches
from distrl.roles.learner.cache import DeviceCache


class Observations(Mapping[str, Tensor]):
    """Those of a call's batches. As a mapping it gives them end to end."""

    def __init__(self, parts: Mapping[str, Tensor | Gather], axes: int) -> None:
        """So many `axes` come before an observation's own."""
        self._parts, self._axes = parts, axes

    def __getitem__(self, key: str) -> Tensor:
        return self._take(key, slice(None)).flatten(0, self._axes - 1)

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
    kind: Kind

    def __iter__(self) -> Iterator[Any]:
        now, then = self.observations, self.next_observations
        for index, fields in enumerate(self.fields):
            yield self.kind.batch(now.of_batch(index), then.of_batch(index), fields)
