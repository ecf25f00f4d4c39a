import functools
import sys

import pytest
import torch

from distrl import machine
from distrl.errors import InputError
from distrl.networks import devices
from distrl.roles.learner.placement import Placement
from distrl.runtime.plan import make_plan
from distrl.runtime.plan.hardware import GPU_BYTES_PER_ACTOR
from tests import tiny
from tests.support import QUICK, run_inline


@pytest.mark.parametrize(("cores", "actors"), [(1, 1), (2, 1), (4, 2), (8, 6), (16, 14), (64, 16)])
def test_the_actors_fit_the_cores_and_the_envs_stay_the_same(monkeypatch, cores, actors):
    monkeypatch.setattr(machine, "cores", lambda: cores)
    flow = make_plan("cartpole", {"actors.envs_total": 16}).coordinator
    shares = [flow.shares.of(index) for index in range(flow.actors)]
    assert (len(shares), sum(shares)) == (actors, 16)
    assert max(shares) - min(shares) <= 1


def test_uneven_actors_hold_each_rung_of_the_ladder_once(tmp_path):
    positions = {}

    def watch(system):
        for index, actor in enumerate(system.actors):
            actor.behaviour.follow = functools.partial(positions.__setitem__, index)

    settings = {"actors.count": 3, "actors.envs_total": 8, "stop.steps": 200}
    system = run_inline(tmp_path, settings, tiny.Noise, before=watch)
    assert [actor.rows.count for actor in system.actors] == [3, 3, 2]
    assert [rank * 7 for i in range(3) for rank in positions[i].ranks] == pytest.approx(range(8))


def test_a_round_has_as_many_steps_however_the_envs_are_shared(tmp_path):
    settings = {"actors.count": 3, "actors.envs_total": 4, "agent.rollout_steps": 30}
    flow = make_plan("ppo", QUICK | settings, tiny.Noise).coordinator.flow
    assert 3 * flow.rollout_steps(3) == 4 * 30


@pytest.mark.parametrize(
    ("preset", "cores", "gib", "actors", "cache"),
    [
        ("pong", 16, 80, 14, True),
        ("atari", 16, 80, 14, True),
        ("apex-atari", 16, 80, 14, True),
        ("btr", 16, 80, 14, True),
        ("btr", 10, 16.5, 8, True),
        ("atari", 64, 12, 32, True),
        ("apex-atari", 64, 12, 62, False),
        ("btr", 64, 12, 1, True),
        ("btr", 64, 8, 8, False),
    ],
)
def test_a_large_machine_is_used_as_far_as_its_gpu_allows(
    monkeypatch, preset, cores, gib, actors, cache
):
    total, context = gib * 2**30, GPU_BYTES_PER_ACTOR
    monkeypatch.setattr(machine, "cores", lambda: cores)
    monkeypatch.setattr(machine, "free_memory", lambda: 2**37)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "total_memory", lambda _: total)
    monkeypatch.setattr(
        devices, "free_memory", lambda _, share=1: min(total - context, share * total)
    )
    monkeypatch.setattr(Placement, "_choose_device", lambda _: torch.device("cuda"))
    plan = make_plan(preset)
    placement, flow = Placement(plan.learner), plan.coordinator
    assert (plan.learner.device, flow.actors, placement.cache) == ("cuda", actors, cache)
    assert sum(map(flow.shares.of, range(actors))) == plan.config.actors.envs_total
    assert plan.learner.actors_bytes + cache * plan.learner.cache.nbytes + 2**30 < total - context


@pytest.mark.parametrize(("cores", "batches"), [(2, 48), (16, 84)])
def test_two_cached_calls_span_no_more_than_a_rollout_of_each_actor(monkeypatch, cores, batches):
    monkeypatch.setattr(machine, "cores", lambda: cores)
    plan = make_plan("pong", {"learner.device": "cpu", "learner.device_cache": True})
    assert Placement(plan.learner).batches_per_call == batches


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
    assert plan.coordinator.flow.spec.batches_per_call == batches
