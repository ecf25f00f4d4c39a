"""The replay's copy on disk, beside real shards that may be slow to reach, or gone."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from distrl.experiments.display import Silent
from distrl.replay.chunk import ReturnRule
from distrl.replay.items import Items
from distrl.replay.samples import ShardStatus
from distrl.replay.shard import Shard, ShardSpec
from distrl.roles.coordinator.coordinator import Coordinator
from distrl.roles.messages import TrainReport
from distrl.roles.weights import Weights
from distrl.runtime.driver.recorder import Recorder
from distrl.runtime.driver.saver import MOST_UNSAVED_BYTES, Saver
from distrl.runtime.plan import make_plan
from distrl.storage.checkpoints.archive import Archive, SavedShard, ShardGone
from distrl.storage.checkpoints.manager import Checkpoint
from tests.support import QUICK, chunk_of


class Replay:
    def __init__(self, count, is_kept=True):
        self.shards = [self.new_shard(index) for index in range(count)]
        self.archive = Archive(Path("saved"), frozenset(), self.call, is_kept)
        self.archive.restore_all([], count)
        self.on_backlog, self._sequence = lambda: None, itertools.count()

    @staticmethod
    def new_shard(index, capacity=1000):
        return Shard(ShardSpec(index, capacity, 0.0, Items(ReturnRule(1.0))))

    def call(self, index, method, *arguments):
        if method == "unsaved":
            self.on_backlog()
        return getattr(self.shards[index], method)(*arguments)

    def insert(self):
        number = next(self._sequence)
        self.shards[0].insert(chunk_of([number] * 10, sequence=number), np.ones(10))

    def held(self):
        return {int(r) for shard in self.shards for r in shard.sample(500).fields.get("reward", ())}


def three_packs():
    replay = Replay(1)
    for _ in range(3):
        replay.insert()
        replay.archive.pull(0, with_masses=True)
    return replay


def test_chunks_that_are_dealt_anew_are_saved_before_any_shard_is_asked_for_them():
    def refuse():
        raise ShardGone

    dealt = Replay(2)
    dealt.archive.restore_all(three_packs().archive.shards, 2)
    dealt.on_backlog = refuse
    dealt.archive.pull(0, with_masses=True)
    again = Replay(2)
    again.archive.restore_all(dealt.archive.shards, 2)
    assert (again.held(), [shard.size for shard in again.shards]) == ({0, 1, 2}, [20, 10])


def test_a_pull_ends_though_chunks_come_faster_than_they_are_saved():
    replay = three_packs()
    answer = replay.shards[0].unsaved
    replay.shards[0].unsaved = lambda *arguments: answer(*arguments, most_bytes=0)
    replay.on_backlog = lambda: (replay.insert(), replay.insert())
    replay.archive.pull(0, with_masses=True)
    assert 50 <= replay.archive.shards[0].end < replay.shards[0].size
    replay.shards[0] = replay.new_shard(0)
    replay.archive.restore(0)
    assert replay.held() == set(range(replay.archive.shards[0].end // 10))


def test_a_pull_leaves_the_chunks_that_came_after_its_moment():
    replay = three_packs()
    for _ in range(3):
        replay.insert()
    replay.archive.pull(0, with_masses=True, until=40)
    replay.shards[0] = replay.new_shard(0)
    replay.archive.restore(0)
    assert replay.held() == {0, 1, 2, 3}


@pytest.mark.parametrize(("until", "held"), [(20, {6, 7}), (50, {6, 7, 8, 9})])
def test_newer_chunks_stand_in_for_those_that_were_evicted_unsaved(until, held):
    replay = Replay(1)
    replay.shards[0] = replay.new_shard(0, capacity=40)
    for number in range(10):
        replay.insert()
        if number == 0:
            replay.archive.pull(0)
    replay.archive.pull(0, with_masses=True, until=until)
    replay.shards[0] = replay.new_shard(0)
    replay.archive.restore(0)
    assert replay.held() == held


def test_a_replaced_shard_gets_the_packs_that_are_intact_and_goes_on():
    replay = three_packs()
    replay.archive.shards[0].chunk_files[1].file(Path("saved")).write_bytes(b"")
    replay.shards[0] = replay.new_shard(0)
    assert replay.archive.forget_damaged(0) == 10
    replay.archive.restore(0)
    replay.insert()
    replay.archive.pull(0)
    assert (replay.held(), replay.archive.shards[0].end) == ({0, 2, 3}, 30)


def test_a_replay_that_is_no_longer_kept_is_restored_once():
    replay = Replay(1, is_kept=False)
    replay.archive.restore_all(three_packs().archive.shards, 1)
    assert (replay.held(), replay.archive.shards[0].chunk_files) == (
        {0, 1, 2},
        SavedShard().chunk_files,
    )


def test_actors_wait_while_the_disk_is_far_behind():
    plan, start, replay = make_plan("cartpole", QUICK), Checkpoint(), Replay(1)
    recorder = Recorder(plan, Path("run"), start, Silent(), None)
    saver = Saver(plan, recorder, start, replay.call, in_background=False)
    saver.restore()
    coordinator = Coordinator(plan.coordinator)
    coordinator.start(TrainReport(0, Weights()))
    for nbytes, waits in ((2 * MOST_UNSAVED_BYTES, True), (MOST_UNSAVED_BYTES // 2, False)):
        coordinator.holds_actors = saver.is_behind([ShardStatus(0, 100, nbytes, 1.0, 100, 0)])
        assert (coordinator.next_rollout(0) is None) == waits
    recorder.close()
