"""The loader: fetches what the learner is to learn from next, and puts it on its device."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from distrl import machine
from distrl.agent import Batch, SequenceBatch
from distrl.arrays import EXTRAS, Array, under
from distrl.config.values import value_at
from distrl.networks.devices import Transfer
from distrl.networks.encoders import Tensors
from distrl.replay.chunk import STATE
from distrl.replay.episodes import EpisodeRows
from distrl.replay.frames import Unpacker
from distrl.replay.sampler import Batches, ShardedSampler
from distrl.replay.samples import PriorityUpdate, Sample, SampleRequest, ShardStatus
from distrl.roles.cache import CacheSpec, DeviceCache, Gather
from distrl.roles.messages import TrainJob
from distrl.roles.placement import Placement

Draw = Callable[[dict[int, SampleRequest]], list[Sample]]
"""Asks these shards at once. One that has died while the run stops gives no answer."""

REFILL_BYTES = 2**24
"""Of frames in one reply, while the cache catches up with a shard."""
UNPACKING_THREADS = 4
"""For a GPU. Part of the work holds the GIL, so more gain nothing."""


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
class Drawn:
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


@dataclass
class Prefetched:
    job: TrainJob
    episodes: EpisodeRows | None = None
    drawn: Drawn | None = None
    shards: list[ShardStatus] = field(default_factory=list)
    seconds: float = 0.0


class Loader:
    """Give back all that was drawn, in order. `fetch` may run ahead, on another thread."""

    def __init__(self, placement: Placement, draw: Draw, rng: np.random.Generator) -> None:
        self._placement, self._spec, self._draw = placement, placement.spec, draw
        self._transfer = Transfer(placement.device)
        threads = 1 if placement.device.type == "cpu" else min(UNPACKING_THREADS, machine.cores())
        unpacker = Unpacker(threads, self._transfer.allocate)
        self._sampler = ShardedSampler(self._spec.settings.batch_size, rng, unpacker)
        self._priorities: deque[PriorityUpdate] = deque()
        self._cache = self._make_cache(self._spec.cache) if placement.cache else None

    def fetch(self, job: TrainJob) -> Prefetched:
        started, prefetched, agent = time.perf_counter(), Prefetched(job), self._spec.agent
        if job.chunks:
            stack = agent.spec.codec.stack
            prefetched.episodes = EpisodeRows(job.chunks, agent.data_spec.rule, stack)
        if job.batches:
            counts, shares = self._sampler.split(job.batches, job.masses)
            samples = self._sample(self._requests(counts.tolist()))
            prefetched.shards = [sample.status for sample in samples]
            # A shard that was replaced may be empty. The next train job will know.
            if sum(len(sample.probability) for sample in samples) == counts.sum():
                beta = value_at(self._spec.replay.beta, job.env_steps)
                prefetched.drawn = self._send(self._sampler.mix(samples, shares, beta))
        prefetched.seconds = time.perf_counter() - started
        return prefetched

    def give_back(self, drawn: Drawn, errors: Array | None) -> None:
        """Takes the errors, whose priorities ride on the next sample call."""
        if drawn.cache is not None:
            drawn.cache.release()
        if errors is not None and self._spec.replay.alpha > 0:
            priorities = np.abs(errors) + self._spec.replay.priority_epsilon
            self._priorities.extend(drawn.source.updates(priorities))

    def flush(self) -> None:
        """Sends the priorities that no sample call will come for."""
        if shards := max((update.keys.shard + 1 for update in self._priorities), default=0):
            self._draw(self._requests([0] * shards))

    def _requests(self, counts: list[int]) -> dict[int, SampleRequest]:
        updates: list[list[PriorityUpdate]] = [[] for _ in counts]
        while self._priorities:
            update = self._priorities.popleft()
            updates[update.keys.shard].append(update)
        return dict(enumerate(map(SampleRequest, counts, updates)))

    def _sample(self, requests: dict[int, SampleRequest]) -> list[Sample]:
        """With a cache, a shard is asked again until the cache has caught up with it."""
        if (cache := self._cache) is None:
            return self._draw(requests)
        again = {shard: SampleRequest(request.items) for shard, request in requests.items()}
        samples: dict[int, Sample] = {}
        most_bytes, gaps = REFILL_BYTES, dict.fromkeys(requests, math.inf)
        while requests:
            asked = {
                i: one._replace(cache=cache.state(i, most_bytes)) for i, one in requests.items()
            }
            requests = {}
            for reply in self._draw(asked):
                status, shard, new = reply.status, reply.status.shard, reply.new_rows
                assert new is not None
                if len(new.held) > cache.spec.rows:
                    cache.close()
                    self._cache = self._make_cache(cache.spec.grown(status, len(new.held)))
                    # The other shards' rows went with the rings, so all draw again.
                    return self._sample(again)
                cache.add(status, new)
                if new.completes(cache.spec.rows):
                    samples[shard] = cache.located(reply)
                    continue
                if (gap := new.held.stop - new.sent.stop) >= gaps[shard]:
                    most_bytes *= 2  # The actors must not outrun the refill.
                requests[shard], gaps[shard] = again[shard], gap
        return [samples[shard] for shard in sorted(samples)]

    def _make_cache(self, spec: CacheSpec | None) -> DeviceCache | None:
        assert spec is not None
        return self._placement.allocated(
            spec.nbytes, lambda: DeviceCache(spec, self._placement.device, self._transfer)
        )

    def _send(self, source: Batches) -> Drawn:
        cache, sides = self._cache, (source.observation, source.next_observation)
        sent = (
            [cache.gather(one) if one else {} for one in sides]
            if cache
            else self._transfer.send(*sides)
        )
        now, then = (Observations(one, not source.next_observation) for one in sent)
        (fields,) = self._transfer.send(source.fields)
        if cache is not None:
            cache.lend()
        rows = zip(*fields.values(), strict=True)
        return Drawn(
            now, then, [dict(zip(fields, row, strict=True)) for row in rows], source, cache
        )
