"""Filling shards from the saved replay, and only then letting the other roles at them."""

import contextlib
from concurrent.futures import Future
from typing import Any

import ray
from ray.exceptions import RayError

from distrl.replay.samples import ShardStatus
from distrl.runtime.driver.saver import Saver
from distrl.runtime.ray.supervise.worker import Worker
from distrl.runtime.ray.supervise.worker_group import WorkerGroup
from distrl.runtime.ray.workers.links import SECONDS_TO_ANSWER
from distrl.storage.checkpoints.archive import ShardGone


class Restores:
    def __init__(self, group: WorkerGroup, saver: Saver) -> None:
        self._group, self._saver = group, saver
        self.under_way: dict[Future[list[ShardStatus]], list[Worker]] = {}
        self.first_is_done = False

    def tend(self) -> None:
        """At the start all shards are filled together, since their number may have changed."""
        shards = self._group.of_role("replay")
        if self.first_is_done:
            busy = {shard for some in self.under_way.values() for shard in some}
            for shard in shards:
                if not (shard.is_ready or shard.entering or shard in busy):
                    self.under_way[self._saver.restore(shard.index)] = [shard]
        elif not self.under_way and not any(shard.entering for shard in shards):
            self.under_way[self._saver.restore()] = shards
        for restore in [restore for restore in self.under_way if restore.done()]:
            filled = self.under_way.pop(restore)
            with contextlib.suppress(ShardGone):  # Its ping will fail too.
                for shard, status in zip(filled, restore.result(), strict=True):
                    shard.is_ready = True
                    self._group.coordinator.handle.offer_shard.remote(shard.handle, status)
                self.first_is_done = True


def call_shard(group: WorkerGroup, index: int, method: str, *arguments: Any) -> Any:
    """For the saver's thread. A shard that is ready only gives, and any other only takes."""
    shard = group.get("replay", index)
    if shard is None or shard.entering or (method == "unsaved") != shard.is_ready:
        raise ShardGone
    try:
        return ray.get(shard.handle.call.remote(method, *arguments), timeout=SECONDS_TO_ANSWER)
    except RayError as error:
        raise shard.failure(error) or ShardGone from None
