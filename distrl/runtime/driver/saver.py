"""When checkpoints are made, and the thread that writes them."""

import copy
import math
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from distrl.arrays import State
from distrl.errors import DistrlError, RunError
from distrl.replay.samples import ShardStatus
from distrl.roles.messages import RunStatus, Saved
from distrl.roles.weights import Store
from distrl.runtime.driver.recorder import Recorder
from distrl.runtime.plan import Plan
from distrl.storage.checkpoints.archive import Archive, Call, SavedShard
from distrl.storage.checkpoints.manager import Checkpoint, CheckpointManager
from distrl.storage.files import FileError, FolderLost

SECONDS_BETWEEN_PULLS = 30.0
PULLS_PER_REPLAY = 32
"""A shard's new chunks are saved when they are that old, or this share of it, or this large."""
PULL_BYTES = 2**23
MOST_UNSAVED_BYTES = 2**28
"""With more than this in one shard, actors wait for the disk."""


class Saver:
    """Serves one set of roles, from `restore` to `finish`. The runtime shows it each status."""

    def __init__(
        self, plan: Plan, recorder: Recorder, start: Checkpoint, call: Call, in_background: bool
    ) -> None:
        self._settings, self._recorder, self._call = plan.config.checkpoint, recorder, call
        self._shards, self._saved_replay = plan.coordinator.flow.spec.replay_shards, start.replay
        self._plan = plan
        self._demonstrations = start.demonstrations
        self._pull_size = plan.config.replay.capacity / max(1, self._shards) / PULLS_PER_REPLAY
        self._checkpoints = CheckpointManager(recorder.path, recorder.log.alert)
        self._archive = Archive(
            self._checkpoints.folder, plan.actor.layout.packed, call, self._settings.replay
        )
        self._thread = ThreadPoolExecutor(1) if in_background else None
        self._job: Future[Any] | None = None
        self._saved_at = self._pulled_at = time.monotonic()
        self._started_at = (start.coordinator or {}).get("progress", 0)
        self._is_restored = self._is_failing = self._is_awaited = False

    def restore(self, shard: int | None = None) -> Future[list[ShardStatus]]:
        """Fills all shards at the start, or one that replaces another. Gives their statuses."""

        def fill() -> list[ShardStatus]:
            if shard is None:
                self._archive.restore_all(self._saved_replay, self._shards)
                self._archive.deal([one] for one in self._demonstrations)
                self._is_restored, self._saved_replay, self._demonstrations = True, [], []
            elif shard < self._shards:
                if lost := self._archive.forget_damaged(shard):
                    self._recorder.log.alert(f"{lost:,} saved transitions are damaged, and lost.")
                self._archive.restore(shard)
            filled = range(self._plan.coordinator.shards) if shard is None else [shard]
            for chunk in self._plan.logged_chunks() if self._shards in filled else ():
                self._call(self._shards, "restore", [(chunk, np.ones(chunk.transitions))])
            return [self._call(index, "status") for index in filled]

        return self._submit(fill)

    def takes_checkpoint(self) -> bool:
        """True once in each period. The coordinator must then be asked to save."""
        period = self._settings.every_seconds or math.inf
        if self._is_awaited or self._is_busy() or time.monotonic() - self._saved_at < period:
            return False
        self._is_awaited = True
        return True

    def is_behind(self, shards: list[ShardStatus]) -> bool:
        """A disk that has failed holds nobody up."""
        unsaved = (self._unsaved(one) * one.nbytes / max(1, one.size) for one in shards)
        return not self._is_failing and max(unsaved, default=0) > MOST_UNSAVED_BYTES

    def follow(self, status: RunStatus, store: Store) -> None:
        """Call it once the status is recorded, so that no checkpoint is ahead of the metrics."""
        if (saved := status.saved) is not None:
            self._is_awaited = False
            self._submit(self._guarded, self._save, *self._fetch(saved, store))
        elif not self._is_busy() and (due := self._due_pulls(status.shards)):
            self._submit(self._guarded, self._pull, due)

    def finish(self, saved: Saved | None, store: Store) -> None:
        """Makes the last checkpoint, if the learner got as far as giving its state."""
        self.close()
        if saved is not None:
            try:
                self._save(*self._fetch(saved, store))
            except FolderLost:
                raise
            except (DistrlError, OSError) as error:
                raise RunError(_failure(error)) from error

    def close(self) -> None:
        if self._thread is not None:
            self._thread.shutdown(cancel_futures=True)

    def _fetch(self, saved: Saved, store: Store) -> tuple[State, State, State]:
        return saved.coordinator, store.get([saved.learner])[0], self._recorder.state_dict()

    def _save(self, coordinator: State, learner: State, run: State) -> None:
        # A run that is stopped as it starts must not push older checkpoints out.
        if not self._is_restored or coordinator["progress"] == self._started_at:
            self._saved_at = time.monotonic()
            return
        started, replay = time.monotonic(), []
        inserted = coordinator["pace"].pop("inserted", [])
        if self._settings.replay:
            for shard, until in enumerate(inserted):
                self._archive.pull(shard, with_masses=True, until=until)
            replay = list(map(copy.copy, self._archive.shards))
        folder = self._checkpoints.add(Checkpoint(coordinator, learner, replay, run))
        self._prune(replay)
        self._saved_at = self._pulled_at = time.monotonic()
        steps, seconds = coordinator["progress"], self._saved_at - started
        self._recorder.checkpoint_steps = steps
        self._recorder.log.info(
            "checkpoint %s, at %d steps, took %.2f s", folder.name, steps, seconds
        )

    def _pull(self, shards: list[ShardStatus]) -> None:
        self._pulled_at = time.monotonic()
        for status in shards:
            self._archive.pull(status.shard, until=status.inserted)
        self._prune(self._archive.shards)

    def _prune(self, held: list[SavedShard]) -> None:
        try:
            self._checkpoints.prune(self._settings.keep, held)
        except (FileError, OSError) as error:
            self._recorder.log.alert(f"old checkpoints could not be deleted yet: {error}")

    def _due_pulls(self, shards: list[ShardStatus]) -> list[ShardStatus]:
        is_late = time.monotonic() - self._pulled_at >= SECONDS_BETWEEN_PULLS
        return [
            status
            for status in shards
            if (unsaved := self._unsaved(status)) > 0
            and (is_late or (not self._is_failing and self._is_large(unsaved, status)))
        ]

    def _is_large(self, unsaved: int, status: ShardStatus) -> bool:
        return unsaved >= self._pull_size or unsaved * status.nbytes >= PULL_BYTES * status.size

    def _unsaved(self, status: ShardStatus) -> int:
        if not self._settings.replay or not self._is_restored:
            return 0
        return min(status.size, status.inserted - self._archive.shards[status.shard].end)

    def _guarded(self, job: Callable[..., None], *arguments: Any) -> None:
        """Training goes on after a failed save, since the next may succeed."""
        try:
            job(*arguments)
            self._is_failing = False
        except FolderLost:
            self._is_failing = True  # The recorder ends the run.
        except Exception as error:
            self._is_failing = True
            self._recorder.log.alert(_failure(error), traceback.format_exc())
            if job == self._save:
                self._saved_at = time.monotonic()

    def _is_busy(self) -> bool:
        return self._job is not None and not self._job.done()

    def _submit(self, job: Callable[..., Any], *arguments: Any) -> Future[Any]:
        if self._thread is not None:
            self._job = self._thread.submit(job, *arguments)
        else:
            self._job = Future()
            self._job.set_result(job(*arguments))
        return self._job


def _failure(error: Exception) -> str:
    return f"a checkpoint could not be saved, and the earlier ones still stand: {error}"
