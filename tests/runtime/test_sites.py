"""What each role asks of a Ray, and what becomes of a Ray that lacks a private name."""

import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from distrl.errors import RunError
from distrl.runtime.plan import Hardware, fitted, make_plan
from distrl.runtime.ray.launch import startup
from distrl.runtime.ray.launch.cluster import Cluster
from tests.support import ROOT

HEAD = {"CPU": 2, "memory": 2**34}


def cluster_of(*resources):
    """The first node is the driver's."""
    ids = [startup.import_ray().NodeID.from_random().hex() for _ in resources]
    nodes = [
        {"NodeID": name, "Alive": True, "Resources": one, "Labels": {}}
        for name, one in zip(ids, resources, strict=True)
    ]
    total = {name: sum(one.get(name, 0) for one in resources) for name in (*HEAD, "GPU")}
    cluster = object.__new__(Cluster)
    cluster._ray = SimpleNamespace(
        get_runtime_context=lambda: SimpleNamespace(get_node_id=lambda: ids[0]),
        nodes=lambda: nodes,
        cluster_resources=lambda: total,
    )
    return cluster


def plan_with(settings):
    plan = make_plan("cartpole", {"ray_address": "head:6379"} | settings)
    return fitted(plan, Hardware(8, 1, True))


def test_on_a_cluster_actors_reserve_their_share_of_a_gpu():
    plan, roles = (
        plan_with({"actors.device": "cuda", "cluster.actor_gpus": 0.1}),
        ("actor", "evaluator", "replay"),
    )
    shares = [cluster_of(HEAD).options(role, plan).get("num_gpus") for role in roles]
    assert shares == [0.1, 0.1, None]


def test_a_learner_prefers_the_drivers_node_only_if_that_could_hold_it():
    plan = plan_with({"learner.device": "cuda"})
    assert cluster_of(HEAD).options("learner", plan)["scheduling_strategy"] == "SPREAD"
    assert cluster_of(HEAD | {"GPU": 1}).options("learner", plan)["scheduling_strategy"].soft


def test_there_is_room_if_the_total_and_some_one_node_allow_it():
    cluster, one, three = cluster_of(HEAD, HEAD), {"num_cpus": 1}, {"num_cpus": 3}
    assert cluster.has_room([one] * 4)
    assert not cluster.has_room([one] * 5)
    assert not cluster.has_room([three])
    assert not cluster.has_room([one | {"label_selector": {"tier": "stable"}}])


@pytest.mark.parametrize(
    ("platform", "shared", "accepted"),
    [
        ("darwin", 0, 2**31),
        ("linux", 10**9, 9 * 10**8),
        ("linux", 2**26, 2**28),
        ("linux", 2**40, 2**35),
    ],
)
def test_the_object_store_stays_within_what_ray_accepts(monkeypatch, platform, shared, accepted):
    monkeypatch.setattr(startup, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(startup.shutil, "disk_usage", lambda _: SimpleNamespace(free=shared))
    assert startup.accepted_store_bytes(2**35) == accepted


def test_a_ray_that_would_take_an_outward_address_is_not_started(monkeypatch):
    ray = startup.import_ray()
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "192.0.2.1")
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("it was started"))
    with pytest.raises(RunError, match="beyond loopback"), startup.private_ray(1, None, 0):
        pass


WITHOUT_PRIVATE_NAMES = """
import psutil
from distrl.runtime.ray.launch import internals
from distrl.runtime.ray.launch import startup

internals._find = lambda ray, path: None
with startup.private_ray(1, None, 0):
    import ray

    assert ray.get(ray.remote(lambda: 7).remote()) == 7
    children = psutil.Process().children(recursive=True)
    assert any("monitor.py" in " ".join(one.cmdline()) for one in children)
    links = [link for one in children for link in one.net_connections()]
    print(*{link.laddr.ip.removeprefix("::ffff:") for link in links})
"""


@pytest.mark.slow
def test_without_its_private_names_ray_still_runs_and_keeps_to_loopback():
    command = [sys.executable, "-c", WITHOUT_PRIVATE_NAMES]
    assert subprocess.check_output(command, text=True, timeout=200).split() == ["127.0.0.1"]


def test_one_file_uses_private_names():
    users = [
        file.name
        for file in (ROOT / "distrl").rglob("*.py")
        if re.search(r"\bray\._[a-z]|\b_private\b|unittest", file.read_text())
    ]
    assert users == ["internals.py"]
