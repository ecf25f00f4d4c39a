"""The memory that a plan predicts, against what runs take."""

import itertools
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from gymnasium import spaces

from distrl import machine
from distrl.envs.trial import probe
from distrl.errors import InputError
from distrl.runtime.plan import make_plan
from tests import tiny
from tests.support import QUICK, run_inline

FILLING = {"replay.capacity": 1000, "replay.samples_per_insert": 1e-9, "stop.steps": 1200}


class Still(tiny.Counter):
    """Each env shows a picture of its own, which compresses only beside itself."""

    observation_space = spaces.Box(0, 255, (64, 64), np.uint8)

    def __init__(self, length=500, env_index=0):
        super().__init__(((length,),))
        self.picture = np.random.default_rng(env_index).integers(256, size=(64, 64), dtype=np.uint8)

    def observe(self):
        return self.picture


@pytest.mark.parametrize(
    "settings",
    [
        {"actors.envs_total": 1, "actors.sync_every_steps": 1, "agent.n_step": 1},
        {"env.exclusive": True, "actors.sync_every_steps": "auto", "env.frame_stack": 4},
    ],
)
def test_the_estimate_holds_for_the_shortest_chunks_and_the_longest(tmp_path, settings):
    settings = FILLING | settings | {"env.max_episode_steps": 100, "stop.steps": 400}
    settings |= {"replay.capacity": 400}
    taken = run_inline(tmp_path, settings, Still).shards[0].status().nbytes
    assert 0.9 < make_plan("dqn", QUICK | settings, Still).replay_memory / taken < 1.2


@pytest.mark.parametrize("preset", ["nec", "reinforce"])
def test_the_estimate_holds_for_long_episodes(tmp_path, preset):
    def env():
        return tiny.Noise([4000], longest=10**9)

    settings = FILLING | {"env.max_episode_steps": 230, "network.hidden": [4]}
    settings |= {"agent.round_steps": 10} if preset == "reinforce" else {}
    run_inline(
        tmp_path / "imports", settings | {"env.max_episode_steps": 2, "stop.steps": 8}, env, preset
    )
    tracemalloc.start()
    try:
        run_inline(tmp_path / "run", settings | {"checkpoint.replay": False}, env, preset)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < make_plan(preset, QUICK | settings, env).local_memory < 2.5 * peak


def test_episodes_that_may_outgrow_the_memory_are_named(monkeypatch, capsys):
    monkeypatch.setattr(machine, "free_memory", lambda: 2**27)
    make_plan("reinforce", QUICK | {"env.max_episode_steps": 500}, Still)
    assert not capsys.readouterr().err
    make_plan("reinforce", QUICK, Still)
    assert "If they last 10,000 steps, they need up to 667 MiB" in capsys.readouterr().err


@pytest.mark.parametrize(("shape", "is_large"), [((240, 320, 3), True), ((84, 84), False)])
def test_a_replay_of_large_images_is_told_to_resize_them(shape, is_large):
    with pytest.raises(InputError, match=r"Lower replay\.capacity") as raised:
        make_plan("dqn", QUICK | {"replay.capacity": 10**12}, lambda: tiny.Noise(shape, "uint8"))
    assert ("are 240×320: env.resize=[84,84]" in str(raised.value)) == is_large


def test_a_slow_envs_short_chunks_are_foreseen(tmp_path, monkeypatch):
    """On Ray, four envs whose steps take 0.3 s get one step each before the rollout's end."""

    def env():
        return tiny.Noise([500], longest=200)

    settings = FILLING | {"env.frame_stack": 4, "agent.n_step": 3, "actors.count": 1}
    system = run_inline(tmp_path, settings | {"actors.sync_every_steps": 4}, env)
    taken = system.shards[0].status().nbytes
    monkeypatch.setattr(probe, "time", mock.Mock(monotonic=itertools.count(0, 0.3).__next__))
    monkeypatch.setattr(machine, "free_memory", lambda: 2**33)
    on_ray, inline = (
        make_plan("dqn", QUICK | settings | {"runtime": one}, env) for one in ("ray", "inline")
    )
    assert on_ray.replay_memory == pytest.approx(taken, rel=0.1)
    assert inline.replay_memory < taken / 4


@pytest.mark.parametrize(("name", "steps"), [("CartPole-v1", 500), ("ALE/Pong-v5", 27_000)])
def test_an_envs_own_limit_bounds_its_episodes(name, steps):
    assert make_plan("reinforce", QUICK | {"env.id": name}).env.longest_episode == steps
