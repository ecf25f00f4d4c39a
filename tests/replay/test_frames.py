"""Sampled stacks against what the env showed, byte for byte."""

import os

import gymnasium as gym
import numpy as np
import pytest

import distrl
from distrl import machine
from distrl.errors import InputError, RunError
from distrl.replay import shard
from distrl.replay.byte_stores import DiskBytes
from distrl.replay.chunk import ReturnRule
from distrl.replay.items import Items
from distrl.replay.sampler import ShardedSampler
from distrl.replay.shard import Shard, ShardSpec
from distrl.runtime.plan import make_plan
from tests import tiny
from tests.support import chunk_of, run_inline

ACT_ONLY = {"replay.samples_per_insert": 1e-9, "network.encoder": "flat", "network.hidden": []}


class Witness(gym.Wrapper):
    """Notes, under each step's reward, the stacks before and after it."""

    def __init__(self, env, stack, seen):
        super().__init__(env)
        self.stack, self.seen = stack, seen

    def reset(self, **arguments):
        frame, info = self.env.reset(**arguments)
        self.frames = [frame] * self.stack
        return frame, info

    def step(self, action):
        frame, _, *rest = self.env.step(action)
        before, self.frames = self.frames, [*self.frames[1:], frame]
        self.seen.append((before, self.frames))
        return frame, len(self.seen) - 1, *rest


@pytest.mark.parametrize("storage", ["memory", "disk"])
@pytest.mark.parametrize(
    ("shape", "dtype", "stack"),
    [
        ((36, 40), "uint8", 4),
        ((3, 20, 20), "float32", 2),
        ((1, 260, 260), "uint8", 3),
        ((5,), "float32", 3),
    ],
)
def test_stacks_survive_episode_starts_chunk_edges_and_eviction(
    tmp_path, monkeypatch, storage, shape, dtype, stack
):
    monkeypatch.setattr(DiskBytes, "SMALLEST_FILE", 10_000)
    seen = []
    settings = ACT_ONLY | {
        "env.frame_stack": stack,
        "agent.n_step": 1,
        "actors.sync_every_steps": 22,
    }
    settings |= {
        "replay.capacity": 150,
        "replay.shards": 2,
        "replay.storage": storage,
        "stop.steps": 700,
    }
    settings |= {"replay.alpha": 0}

    def env():
        return Witness(tiny.Noise(shape, dtype, 20), stack, seen)

    system = run_inline(tmp_path, settings, env)
    # Shards restored from a checkpoint must hold the same.
    rebuilt = []
    run_inline(tmp_path, settings, env, before=lambda resumed: rebuilt.extend(resumed.shards))
    for shards in (system.shards, rebuilt):
        batches = ShardedSampler(400, np.random.default_rng(0)).mix(
            [one.sample(200) for one in shards], np.ones(2), 0
        )
        steps = batches.fields["reward"][0].astype(int)
        assert len(set(steps)) > 125
        assert steps.min() > 450
        for side, sampled in enumerate((batches.observation, batches.next_observation)):
            assert (
                sampled["observation"].tobytes()
                == np.array([seen[i][side] for i in steps]).tobytes()
            )


def test_atari_frames_take_under_1000_bytes_a_transition(tmp_path):
    settings = ACT_ONLY | {
        "env.id": "ALE/MsPacman-v5",
        "actors.sync_every_steps": "auto",
        "stop.steps": 2000,
    }
    status = run_inline(tmp_path, settings).shards[0].status()
    assert status.nbytes / status.size < 1000


def test_files_hold_the_frames_and_give_their_space_back(tmp_path, monkeypatch):
    monkeypatch.setattr(DiskBytes, "SMALLEST_FILE", 50_000)
    settings = ACT_ONLY | {"replay.storage": "disk", "replay.capacity": 500, "stop.steps": 5000}
    system = run_inline(tmp_path, settings, lambda: tiny.Noise((40, 40), "uint8"))
    open_here = [int(fd) for fd in os.listdir("/dev/fd")]  # noqa: PTH208
    sizes = [
        os.fstat(fd).st_size
        for fd in open_here
        if f"{tmp_path}/replay" in os.path.realpath(f"/dev/fd/{fd}")
    ]
    assert 500 * 1600 < sum(sizes) < 2 * 500 * 1600
    assert system.shards[0].size == 500


def test_the_estimate_knows_noise_from_a_game():
    def per_transition(settings, env=None):
        return make_plan("dqn", settings | {"replay.capacity": 10_000}, env).replay_memory / 10_000

    assert per_transition({"env.id": "ALE/Pong-v5"}) < 1000
    assert 7056 < per_transition({}, lambda: tiny.Noise((84, 84), "uint8")) < 9000


def test_a_replay_that_cannot_fit_on_disk_is_refused(monkeypatch):
    monkeypatch.setattr(machine, "free_disk", lambda path: 2**20)
    with pytest.raises(InputError, match=r"of disk and 1\.0 MiB is free"):
        make_plan("dqn", {"replay.storage": "disk"}, lambda: tiny.Noise((40, 40), "uint8"))


def test_a_replay_that_outgrows_its_estimate_stops_the_run_and_keeps_the_policy(train, monkeypatch):
    readings = iter([2**40])
    monkeypatch.setattr(machine, "free_memory", lambda: next(readings, 0))
    monkeypatch.setattr(shard, "BYTES_BETWEEN_CHECKS", 100_000)
    with pytest.raises(RunError, match=r"outgrown the memory.*replay\.storage=disk"):
        train({"run_dir": "run"}, lambda: tiny.Noise((40, 40), "uint8"))
    assert distrl.load_policy("run").act(np.zeros((40, 40))) in (0, 1)


def test_packed_frames_of_several_shards_are_mixed_as_plain_ones_are():
    def mixed(packed):
        samples = []
        for index, count in enumerate((5, 0, 11)):
            shard = Shard(ShardSpec(index, 100, 0.0, Items(ReturnRule(1.0)), stack=2))
            shard.insert(chunk_of(range(20 * index, 20 * index + 20)).repacked(packed), np.ones(20))
            samples.append(shard.sample(count))
        return ShardedSampler(8, np.random.default_rng(0)).mix(samples, np.ones(3), 1.0)

    packed, plain = mixed(frozenset("x")), mixed(frozenset())
    np.testing.assert_array_equal(packed.observation["x"][:, :, -1, 0], packed.fields["reward"])
    np.testing.assert_array_equal(packed.observation["x"], plain.observation["x"])
    np.testing.assert_array_equal(packed.next_observation["x"], plain.next_observation["x"])
