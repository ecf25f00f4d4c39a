"""The loader: fetches what the learner is to learn from next, and puts it on its device."""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from distrl import machine
from distrl.arrays import Array
from distrl.config.values import value_at
from distrl.networks import devices
from distrl.networks.devices import Transfer
from distrl.replay.flow.control import TrainJob
from distrl.replay.frames import Unpacker
from distrl.replay.queued import EpisodeRows
from distrl.replay.sampler import Batches, ShardedSampler
from distrl.replay.samples import (
    CacheState,
    NewRows,
    PriorityUpdate,
    Sample,
    SampleRequest,
    ShardStatus,
)
from distrl.roles.learner.cache import CacheSpec, DeviceCache
from distrl.roles.learner.device_batches import DeviceBatches, Observations
from distrl.roles.learner.placement import Placement, batch_bytes

Draw = Callable[[dict[int, SampleRequest]], list[Sample]]
"""Asks these shards at once. One that has died while the run stops gives no answer."""

REFILL_BYTES = 2**24
"""Of frames in one reply, while the cache catches up with a shard."""
COMPARED_BYTES, CALLS_BETWEEN_COMPARISONS = 2**23, 256
"""So much of the first call is streamed too, to compare the cache with, and of a later one now and
then, since some faults would show only once the rings have gone round."""
UNPACKING_THREADS = 4
"""For a GPU. Part of the work holds the GIL, so more gain nothing."""


@dataclass
class Prefetched:
    job: TrainJob
    episodes: EpisodeRows | None = None
    drawn: DeviceBatches | None = None
    shards: list[ShardStatus] = field(default_factory=list)
    seconds: float = 0.0


class Loader:
    """Give back all that was drawn, in order. `fetch` may run ahead, on another thread."""

    def __init__(self, placement: Placement, draw: Draw, rng: np.random.Generator) -> None:
        self._placement, self._spec, self._draw = placement, placement.spec, draw
        self._transfer = Transfer(placement.device)
        threads = 1 if placement.device.type == "cpu" else min(UNPACKING_THREADS, machine.cores())
        unpacker = Unpacker(threads, self._transfer.allocate)
        self._sampler = ShardedSampler(
            self._spec.settings.batch_size, rng, unpacker, self._spec.logs_shard
        )
        self._priorities: deque[PriorityUpdate] = deque()
        self._cache = self._make_cache(self._spec.cache) if placement.cache else None
        self._unpacking, self._calls_to_comparison = ThreadPoolExecutor(1), 0

    def fetch(self, job: TrainJob) -> Prefetched:
        started, prefetched, agent = time.perf_counter(), Prefetched(job), self._spec.agent
        if job.chunks:
            stack = agent.spec.codec.stack
            prefetched.episodes = EpisodeRows(job.chunks, agent.rule, stack)
        if job.batches:
            counts, shares = self._sampler.split(job.batches, job.masses)
            samples = self._sample(self._requests(counts.tolist()))
            prefetched.shards = [sample.status for sample in samples]
            # A shard that was replaced may be empty. The next train job will know.
            if sum(len(sample.probability) for sample in samples) == counts.sum():
                beta = value_at(self._spec.replay.beta, job.progress)
                prefetched.drawn = self._send(self._sampler.mix(samples, shares, beta))
        prefetched.seconds = time.perf_counter() - started
        return prefetched

    def give_back(self, drawn: DeviceBatches, errors: Array | None) -> None:
        """Takes the errors, whose priorities ride on the next sample call."""
        if drawn.cache is not None:
            devices.marker(self._placement.device)()  # The updates may not have run yet.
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
        if (cache := self._cache) is None:
            return self._draw(requests)
        if (samples := self._sample_cached(cache, requests)) is None:
            return self._sample(requests)
        if all(map(cache.equals_streamed, samples)):
            self._calls_to_comparison -= 1
            if any(sample.streamed for sample in samples):
                self._calls_to_comparison = CALLS_BETWEEN_COMPARISONS
            return samples
        cache.close()
        self._cache = None
        self._placement.drop_cache("cached batches differ from streamed ones")
        return self._draw(requests)

    def _sample_cached(
        self, cache: DeviceCache, requests: dict[int, SampleRequest]
    ) -> list[Sample] | None:
        """None if the cache had to be replaced. Priorities that it sends leave `requests`.

        The new frames are fetched first, so that the shards draw while those are unpacked. A shard
        is asked again until the cache has caught up with it.
        """
        samples: dict[int, Sample] = {}
        most_bytes, gaps = REFILL_BYTES, dict.fromkeys(requests, math.inf)
        item_bytes = batch_bytes(self._spec.agent, len(requests))
        compared = math.ceil(COMPARED_BYTES / item_bytes) * (self._calls_to_comparison <= 0)
        asked = {i: SampleRequest(0, (), cache.state(i, most_bytes)) for i in requests}
        replies, is_first = self._draw(asked), True
        while replies:
            asked = {}
            for reply in replies:
                status, shard, new = reply.status, reply.status.shard, cast(NewRows, reply.new_rows)
                if len(new.held) > cache.spec.rows:
                    cache.close()
                    self._cache = self._make_cache(cache.spec.grown(status, len(new.held)))
                    return None
                if is_first or not new.completes(cache.spec.rows):
                    if (gap := new.held.stop - new.sent.stop) >= gaps[shard]:
                        most_bytes *= 2  # The actors must not outrun the refill.
                    gaps[shard], room = gap, cache.spec.rows
                    state = CacheState(status.restart, new.sent.stop, room, most_bytes, compared)
                    asked[shard] = requests[shard]._replace(cache=state)
            requests |= {shard: SampleRequest(one.items) for shard, one in asked.items()}
            added, is_first = self._unpacking.submit(_add_all, cache, replies), False
            later = self._draw(asked) if asked else []
            added.result()
            drawn = (one for one in replies if one.status.shard not in asked)
            samples, replies = samples | {r.status.shard: cache.located(r) for r in drawn}, later
        return [samples[shard] for shard in sorted(samples)]

    def _make_cache(self, spec: CacheSpec | None) -> DeviceCache | None:
        assert spec is not None
        return self._placement.allocated(
            spec.nbytes, lambda: DeviceCache(spec, self._placement.device, self._transfer)
        )

    def _send(self, source: Batches) -> DeviceBatches:
        cache, sides = self._cache, (source.observation, source.next_observation)
        sent = (
            [cache.gather(one) if one else {} for one in sides]
            if cache
            else self._transfer.send(*sides)
        )
        now, then = (Observations(one, source.fields["reward"].ndim) for one in sent)
        (fields,) = self._transfer.send(source.fields)
        if cache is not None:
            cache.lend()
        each = [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]
        return DeviceBatches(now, then, each, source, cache, self._spec.agent.data)


def _add_all(cache: DeviceCache, replies: list[Sample]) -> None:
    for reply in replies:
        cache.add(reply.status, cast(NewRows, reply.new_rows))
