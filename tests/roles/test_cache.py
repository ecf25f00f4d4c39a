"""Batches from the device cache against streamed ones, bit for bit."""

import copy
import dataclasses
import itertools
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import distrl
from distrl import machine
from distrl.config.values import Position
from distrl.errors import InputError
from distrl.networks import devices
from distrl.replay.chunk import ChunkId
from distrl.replay.flow.control import TrainJob
from distrl.replay.shard import Shard
from distrl.roles.learner import cache, loader
from distrl.roles.learner.loader import Loader
from distrl.roles.learner.placement import Placement
from distrl.roles.messages import RolloutJob
from distrl.roles.weights import LocalStore, Weights
from distrl.runtime.plan import make_plan, sizes
from distrl.storage.transitions.export import export_replay
from distrl.watchdog import Watchdog
from tests import tiny
from tests.support import QUICK


class Mixed(tiny.Noise):
    def __init__(self):
        super().__init__(longest=4)
        self.observation_space = Dict(
            eye=Box(0, 255, (20, 20, 3), np.uint8),
            depth=Box(0, 999, (20, 30), np.uint16),
            rows=Box(0, 1, (3,)),
            gear=Discrete(4),
            action_mask=Box(0, 1, (2,), np.int8),
        )

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample() | {"action_mask": self.np_random.permutation(2)}


CASES = {
    "stacked frames": (lambda: tiny.Noise((36, 36), "uint8", 30), {"env.frame_stack": 4}),
    "single images on disk": (lambda: tiny.Noise((36, 36), "uint8"), {"replay.storage": "disk"}),
    "vectors": (tiny.Noise, {"env.frame_stack": 2}),
    "a Dict": (Mixed, {"env.frame_stack": 2}),
}
SMALL = {
    "replay.capacity": 90,
    "replay.warmup": 0,
    "learner.batch_size": 8,
    "network.encoder": "flat",
}
SMALL |= {"actors.envs_total": 2, "actors.sync_every_steps": 12}


class Replay:
    """Real shards. For each draw that a cache gets, it keeps what a stream would have got."""

    def __init__(self, env, more, device, shards):
        where = {"replay.shards": shards, "learner.device": device, "learner.device_cache": True}
        self.plan = plan = make_plan("dqn", QUICK | SMALL | more | where, env)
        self._chunks, self._numbers, self._streamed = [], itertools.count(1), {}
        actor = plan.actor.open(
            0, LocalStore(), lambda one, _: self._chunks.append(one), Watchdog()
        )
        for steps in range(4, 40, 2):
            actor.play(RolloutJob(steps, Weights(), Position(0, 0, 0, 2)), lambda: False)
        self.shards = [Shard(plan.shard(index, Path())) for index in range(shards)]

    def loaders(self, rows=None):
        spec = self.plan.learner
        spec = dataclasses.replace(
            spec, cache=dataclasses.replace(spec.cache, rows=rows or spec.cache.rows)
        )
        streaming = dataclasses.replace(
            spec, settings=spec.settings.model_copy(update={"device_cache": False})
        )
        return (
            Loader(Placement(spec), self._draw, np.random.default_rng(0)),
            Loader(
                Placement(streaming),
                lambda asked: [self._streamed[i] for i in asked],
                np.random.default_rng(0),
            ),
        )

    def insert(self, shard, count):
        for number in itertools.islice(self._numbers, count):
            chunk = dataclasses.replace(
                self._chunks[number % len(self._chunks)], id=ChunkId(0, 0, number)
            )
            self.shards[shard].insert(chunk, np.arange(1, chunk.transitions + 1))

    def replace(self, index, restores):
        saved = self.shards[index].unsaved(0, False)
        self.shards[index] = shard = Shard(self.plan.shard(index, Path(), next(self._numbers)))
        if restores and saved.chunks:
            shard.restore([(chunk, np.ones(chunk.transitions)) for chunk in saved.chunks])

    def job(self):
        return TrainJob(0, 3, [shard.status().mass for shard in self.shards])

    def _draw(self, requests):
        replies = []
        for index, request in requests.items():
            shard = self.shards[index]
            rng = copy.deepcopy(shard._rng)
            replies.append(shard.sample(*request))
            rng, shard._rng = shard._rng, rng
            self._streamed[index], shard._rng = shard.sample(request.items), rng
        return replies


def assert_same(cached, streamed):
    assert len(list(cached)) == 3
    torch.testing.assert_close(list(cached), list(streamed), atol=0, rtol=0)
    torch.testing.assert_close(
        dict(cached.observations), dict(streamed.observations), atol=0, rtol=0
    )


EVENTS = st.lists(
    st.tuples(
        st.sampled_from(["insert"] * 3 + ["draw"] * 3 + ["shard", "learner"]),
        st.integers(0, 2),
        st.integers(0, 9),
    ),
    min_size=5,
    max_size=25,
)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("case", CASES)
def test_cached_batches_equal_streamed_ones_through_inserts_evictions_and_restarts(
    device, monkeypatch, case, shards
):
    monkeypatch.setattr(cache, "PIECE_BYTES", 25_000)
    replay = Replay(*CASES[case], device, shards)

    @settings(max_examples=12, suppress_health_check=list(HealthCheck))
    @given(EVENTS, st.sampled_from([1, 2**24]), st.sampled_from([None, 20]))
    def check(events, refill_bytes, rows):
        monkeypatch.setattr(loader, "REFILL_BYTES", refill_bytes)
        for index in range(shards):
            replay.replace(index, restores=False)
        loaders = replay.loaders(rows)
        for kind, shard, count in [*events, ("insert", 0, 1), ("draw", 0, 0)]:
            if kind == "insert":
                replay.insert(shard % shards, count)
            elif kind == "shard":
                replay.replace(shard % shards, restores=count > 3)
            elif kind == "learner":
                loaders = replay.loaders(rows)
            elif any((job := replay.job()).masses):
                cached, streamed = (one.fetch(job).drawn for one in loaders)
                assert cached.cache is not None
                assert_same(cached, streamed)
                loaders[0].give_back(cached, np.full((3, 8), count))

    check()


@pytest.mark.parametrize("event", ["lap", "replacement", "growth"])
def test_batches_that_wait_keep_their_frames_whatever_is_fetched_next(device, event):
    replay = Replay(*CASES["stacked frames"], device, 1)
    replay.insert(0, 2)
    loaders = replay.loaders(rows=60 if event == "growth" else None)
    cached, streamed = (one.fetch(replay.job()).drawn for one in loaders)
    if event == "replacement":
        replay.replace(0, restores=False)
    replay.insert(0, 2 if event == "replacement" else 30)
    ahead = threading.Thread(target=loaders[0].fetch, args=[replay.job()], daemon=True)
    ahead.start()
    ahead.join(0.3)
    assert ahead.is_alive()
    assert_same(cached, streamed)
    loaders[0].give_back(cached, np.ones((3, 8)))
    ahead.join(60)
    assert not ahead.is_alive()


def test_each_frame_is_sent_once_and_a_refill_comes_in_pieces(monkeypatch):
    monkeypatch.setattr(loader, "REFILL_BYTES", 30_000)
    replay, sent = Replay(*CASES["stacked frames"], "cpu", 1), []
    sample, (cached, _) = replay.shards[0].sample, replay.loaders()

    def watched(*request):
        reply = sample(*request)
        sent.extend([reply.new_rows.sent] if reply.new_rows else [])
        return reply

    replay.shards[0].sample = watched
    for chunks in (6, 0, 1, 1):
        replay.insert(0, chunks)
        cached.give_back(cached.fetch(replay.job()).drawn, np.ones((3, 8)))
    assert [row for rows in sent for row in rows] == list(range(sent[-1].stop))
    assert len(sent) > 5


def test_a_refill_catches_up_with_actors_that_are_faster_than_its_pieces(monkeypatch):
    monkeypatch.setattr(loader, "REFILL_BYTES", 2000)
    replay, calls = Replay(*CASES["stacked frames"], "cpu", 1), itertools.count()
    sample = replay.shards[0].sample

    def busy(*request):
        assert next(calls) < 50
        replay.insert(0, 3)
        return sample(*request)

    replay.insert(0, 5)
    replay.shards[0].sample = busy
    assert replay.loaders()[0].fetch(replay.job()).drawn is not None


@pytest.mark.parametrize(("preset", "shards"), [("dqn", 1), ("dqn", 2), ("nec", 1)])
def test_a_run_is_the_same_with_the_cache_through_prefill_and_resume(
    train, device, monkeypatch, preset, shards
):
    # When the rings grow, several shards draw again, and so draw other transitions.
    monkeypatch.setattr(sizes, "CACHE_SLACK", 1 if shards == 1 else 4)

    def env():
        return tiny.Noise((36, 36), "uint8", 30)

    common = {"env.frame_stack": 2, "network.encoder": "flat", "stop.steps": 200}
    export_replay(train(common, env).path, Path("shown.parquet"), print)
    common |= {"replay.prefill": "shown.parquet", "replay.capacity": 300, "replay.shards": shards}
    common |= {"learner.batches_per_call": 4, "learner.device": device, "learner.cuda_graph": False}
    policies = []
    for cached in (False, True):
        run = train(common | {"learner.device_cache": cached}, env, preset)
        distrl.resume(run, {"stop.steps": 500}, env=env, progress=False)
        assert run.summary["device"] == {
            "name": device,
            "precision": "fp32",
            "cache": cached,
            "graph": False,
        }
        policies.append((run.path / "last.safetensors").read_bytes())
    assert policies[0] == policies[1]


def test_a_cache_that_cannot_fit_is_refused_before_the_start(monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 2**31)
    with pytest.raises(InputError, match=r"device cache needs about .* Lower replay\.capacity"):
        make_plan(
            "atari", {"learner.device": "cpu", "learner.device_cache": True, "runtime": "inline"}
        )


@pytest.mark.parametrize("fault", ["no room", "taken meanwhile"])
def test_a_cache_that_cannot_grow_gives_way_to_streaming(device, monkeypatch, fault):
    replay = Replay(*CASES["vectors"], device, 2)
    cached, streamed = replay.loaders(rows=20)
    placement = cached._placement
    placement.spec = dataclasses.replace(
        placement.spec, settings=placement.spec.settings.model_copy(update={"device_cache": "auto"})
    )

    def fail(*_):
        raise torch.OutOfMemoryError

    if fault == "no room":
        monkeypatch.setattr(devices, "free_memory", lambda *_: 0)
    else:
        monkeypatch.setattr(loader, "DeviceCache", fail)
    for shard in range(2):
        replay.insert(shard, 5)
    drawn = cached.fetch(replay.job()).drawn
    assert_same(drawn, streamed.fetch(replay.job()).drawn)
    assert (drawn.cache, placement.cache, placement.notices[-1].is_warning) == (None, False, True)
    assert "batches are streamed" in placement.notices[-1].text


def test_rows_are_released_only_once_the_device_has_caught_up(monkeypatch):
    replay, lent = Replay(*CASES["vectors"], "cpu", 1), []
    replay.insert(0, 2)
    drawn = (cached := replay.loaders()[0]).fetch(replay.job()).drawn
    monkeypatch.setattr(devices, "marker", lambda _: lambda: lent.append(len(drawn.cache._lent)))
    cached.give_back(drawn, errors=None)
    assert (lent, len(drawn.cache._lent)) == ([1], 0)


def test_shards_draw_while_their_new_frames_are_unpacked(monkeypatch):
    replay, both = Replay(*CASES["stacked frames"], "cpu", 1), threading.Barrier(2, timeout=60)
    sample, write, met = replay.shards[0].sample, cache.DeviceCache._write, []

    def drawing(items, updates=(), state=None):
        met.extend([both.wait()] if items and state else [])
        return sample(items, updates, state)

    def unpacking(*arguments):
        met.append(both.wait())
        write(*arguments)

    replay.insert(0, 2)
    replay.shards[0].sample = drawing
    monkeypatch.setattr(cache.DeviceCache, "_write", unpacking)
    assert replay.loaders()[0].fetch(replay.job()).drawn is not None
    assert sorted(met) == [0, 1]
