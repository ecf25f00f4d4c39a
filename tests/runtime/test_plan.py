import sys

import pytest
import torch

from distrl import machine
from distrl.errors import InputError
from distrl.runtime.plan import make_plan
from tests import tiny
from tests.support import QUICK, run_inline


@pytest.mark.parametrize(("cores", "actors"), [(1, 1), (2, 1), (4, 2), (8, 4), (64, 16)])
def test_the_actors_fit_the_cores_and_the_envs_stay_the_same(monkeypatch, cores, actors):
    monkeypatch.setattr(machine, "cores", lambda: cores)
    flow = make_plan("cartpole", {"actors.envs_total": 16}).coordinator
    assert (flow.actors, flow.actors * flow.envs_each) == (actors, 16)


def test_the_capacity_is_shared_out_exactly(tmp_path):
    plan = make_plan("cartpole", {"replay.capacity": 10_001, "replay.shards": 3})
    assert [plan.shard(index, tmp_path).capacity for index in range(3)] == [3334, 3334, 3333]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env.id": "Cartpole-v1"}, r"Did you mean CartPole-v1\?"),
        ({"env.id": None}, "no env is set"),
        ({"env.id": "Pendulum-v1"}, r"dqn needs a discrete action space, and Pendulum-v1 has Box"),
        (
            {"agent.name": "naf"},
            r"naf needs a Box .* CartPole-v1 has Discrete\(2\). Try dqn, ppo, iqn, r2d2, mfec, nec",
        ),
        ({"agent.noise": "ou"}, r"agent.noise is a setting of naf, not of dqn.*Remove it"),
        ({"env.kwargs.gravty": 1}, "gravty"),
        (
            {"replay.capacity": 10**13},
            r"replay needs about \d+ TiB and .* is free. Lower replay.capacity",
        ),
        ({"actors.count": 60_000}, "Lower actors.count"),
        ({"learner.device": f"cuda:{torch.cuda.device_count()}"}, "Set learner.device=auto"),
    ],
)
def test_what_cannot_run_is_refused_before_the_start(settings, message):
    with pytest.raises(InputError, match=message):
        make_plan("cartpole", settings)


def test_a_missing_package_comes_with_its_install_command(monkeypatch):
    for name in [name for name in sys.modules if "box2d" in name.lower()]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "Box2D", None)
    with pytest.raises(InputError, match=r"pip install 'gymnasium\[box2d\]'"):
        make_plan("lunarlander")


@pytest.mark.parametrize(
    ("membership", "contents"),
    [
        (
            "0::/pod/box",
            {
                "pod/cpu.max": "50000 100000",
                "pod/box/cpu.max": "max 100000",
                "pod/box/memory.max": "3000000",
                "pod/box/memory.current": "2500000",
                "pod/box/memory.stat": "anon 2000000\ninactive_file 500000",
            },
        ),
        (
            "4:memory:/elsewhere\n2:cpu,cpuacct:/elsewhere",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "100000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "3000000",
                "memory/memory.usage_in_bytes": "2000000",
            },
        ),
    ],
)
def test_a_containers_limits_count(tmp_path, monkeypatch, membership, contents):
    for name, text in (contents | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "membership")
    assert (machine.cores(), machine.free_memory()) == (1, 1_000_000)
    with pytest.raises(InputError, match="977 KiB is free"):
        make_plan("cartpole", {"runtime": "inline"})


def test_the_estimate_of_memory_is_close_to_what_a_full_replay_takes(tmp_path):
    def env():
        return tiny.Noise([500], longest=100)

    settings = QUICK | {"replay.capacity": 20_000, "replay.samples_per_insert": 1e-9}
    settings |= {"actors.sync_every_steps": "auto", "actors.envs_total": 16, "stop.steps": 30_000}
    taken = run_inline(tmp_path, settings, env).shards[0].status().nbytes
    assert make_plan("dqn", settings, env).replay_memory == pytest.approx(taken, rel=0.06)


@pytest.mark.parametrize(
    ("preset", "batch_size", "batches"),
    [("dqn", 1024, 64), ("dqn", 128, 128), ("dqn", 8, 256), ("nec", 8, 64)],
)
def test_a_call_brings_more_batches_if_they_are_small(preset, batch_size, batches):
    plan = make_plan(preset, {"env.id": "CartPole-v1", "learner.batch_size": batch_size})
    assert plan.coordinator.flow.batches_per_call == batches
