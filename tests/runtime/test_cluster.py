"""Runs on a cluster of three nodes, two of which cannot see the driver's folder."""

import shutil
import time
from pathlib import Path

import pytest

import distrl
from tests import namespaces
from tests.namespaces import ADDRESS, HEAD, RAY
from tests.support import COMMAND, QUICK, ROOT, live_command, wait_until, words

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster")]

MAZE = """
import time
from pathlib import Path

import gymnasium as gym
import rules

PAY = float(Path(__file__).with_name("pay.txt").read_text())


class Maze(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, gate="/"):
        self.gate = Path(gate)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.door = int(self.np_random.integers(2))
        return self.door, {}

    def step(self, action):
        time.sleep(0.002)
        return 0, PAY * rules.is_right(action, self.door) * self.gate.exists(), True, False, {}
"""
ENCODER = """
from torch import nn


class Plain(nn.Linear):
    def __init__(self, observation_space):
        super().__init__(observation_space.shape[0], 8)
"""
AGENT = """
from distrl.agents import Dqn


class Steep(Dqn):
    class Settings(Dqn.Settings):
        steepness: float = 1.0

    def loss(self, error):
        return self.settings.steepness * error.square()
"""
SETTINGS = {"runtime": "ray", "env.id": "maze.py:Maze", "actors.count": 2, "stop.steps": 1000}


@pytest.fixture(scope="module")
def hidden(tmp_path_factory):
    return tmp_path_factory.mktemp("hidden")


@pytest.fixture(scope="module")
def cluster(hidden):
    if reason := namespaces.why_impossible():
        pytest.skip(reason)
    cluster = namespaces.Cluster(hidden)
    try:
        cluster.start_head()
        cluster.wait_for(cluster.add_node("--labels=tier=stable"), cluster.add_node())
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def project(hidden, request, monkeypatch):
    """The user's folder, and the current one."""
    (folder := hidden / request.node.name).mkdir()
    (folder / "maze.py").write_text(MAZE)
    (folder / "rules.py").write_text("def is_right(action, door):\n    return action == door\n")
    (folder / "pay.txt").write_text("3")
    (folder / "encoder.py").write_text(ENCODER)
    (folder / "steep.py").write_text(AGENT)
    monkeypatch.chdir(folder)
    return folder


def train(cluster, settings, **variables):
    given = QUICK | SETTINGS | {"run_dir": "run", "ray_address": ADDRESS} | settings
    return cluster.run(*COMMAND, "train", "dqn", *words(given), **variables)


def nodes(summary, role):
    return sorted(one["node"] for one in summary["processes"] if one["role"] == role)


@pytest.mark.parametrize(
    ("address", "variables", "cause"),
    [
        ("127.0.0.1:8265", {}, "is not the head of a Ray cluster"),
        (ADDRESS, {"RAY_AUTH_TOKEN": "wrong"}, "wants a token"),
    ],
    ids=["dashboard", "token"],
)
def test_a_wrong_address_or_token_leaves_no_run(cluster, project, address, variables, cause):
    done = train(cluster, {"ray_address": address}, **variables)
    assert (done.returncode, done.stderr.count("\n"), cause in done.stderr) == (2, 1, True), done
    assert not (project / "run").exists()


def test_with_no_room_for_the_learner_it_says_what_is_needed_and_what_there_is(cluster, project):
    done = train(cluster, {"learner.device": "cuda", "cluster.wait_seconds": 2})
    assert done.returncode == 1
    assert "one node with 1 CPU, 1 GPU. The cluster's nodes have 3 CPU, 0 GPU in all" in done.stderr


def test_a_node_without_a_package_is_named(cluster, project):
    (installed := project.parent / "site-packages").mkdir()
    (installed / "physics.py").touch()
    (project / "maze.py").write_text(f"import physics\n{MAZE}")
    done = train(cluster, {"actors.count": 1}, PYTHONPATH=f"{installed}:{ROOT}")
    assert done.returncode == 2
    assert "needs the module physics, which node 10.77.0." in done.stderr


def test_a_node_with_another_distrl_is_named(cluster, project, tmp_path):
    shutil.copytree(ROOT / "distrl", tmp_path / "distrl")
    with (tmp_path / "distrl" / "seeds.py").open("a") as file:
        file.write("# Another version.\n")
    odd = cluster.add_node('--resources={"odd": 1}', PYTHONPATH=str(tmp_path))
    try:
        cluster.wait_for(odd)
        done = train(cluster, {"cluster.stable_resources.odd": 0.1})
    finally:
        cluster.kill(odd)
    assert done.returncode == 2
    assert f"node {cluster.address(odd)} has distrl" in done.stderr


def test_a_submitted_job_trains_with_its_learner_on_the_stable_node(cluster, project):
    settings = QUICK | SETTINGS | {"run_dir": str(project / "run"), "eval.every_steps": 500}
    settings |= {"cluster.stable_labels.tier": "stable", "network.encoder": "encoder.py:Plain"}
    settings |= {"agent.name": "steep.py:Steep", "agent.steepness": 2}
    submit = [RAY, "job", "submit", "--address=http://127.0.0.1:8265", "--working-dir=.", "--"]
    done = cluster.run(*submit, "distrl", "train", "dqn", *words(settings))
    assert done.returncode == 0, done.stdout
    summary = distrl.load_run("run").summary
    assert (summary["status"], summary["score"]) == ("finished", 3)
    assert nodes(summary, "learner") == nodes(summary, "replay") == [cluster.address(2)]
    # The job's copy of the folder lasts no longer than the cluster.
    cluster.clear_job_folders()
    assert distrl.evaluate("run", 2).mean == 3


def test_a_run_outlasts_a_lost_node_and_a_cut_link_and_leaves_nothing(cluster, project, tmp_path):
    settings = SETTINGS | {"ray_address": ADDRESS, "actors.count": 3, "stop.steps": None}
    settings |= {"env.kwargs.gate": str(gate := tmp_path / "gate"), "stop.score": 3}
    settings |= {"eval.every_steps": 500, "network.encoder": "encoder.py:Plain"}
    with live_command(
        project / "run", settings, prefix=cluster.on_head, env=cluster.environment
    ) as command:

        def goes_on_with(*numbers):
            wanted = sorted(map(cluster.address, numbers))
            before = command.wait_for(
                lambda now: nodes(now, "actor") == wanted and now["actors"] == len(wanted)
            )
            command.wait_for(lambda now: now["updates"] > before["updates"] + 100)

        goes_on_with(2, 3)
        assert nodes(command.summary(), "learner") == nodes(command.summary(), "replay") == [HEAD]
        # The count is higher if the other two were slow to start.
        wait_until(lambda: "of 3 actors wait" in Path("run/train.log").read_text())
        cluster.kill(3)
        goes_on_with(2)
        goes_on_with(2, new := cluster.add_node())
        cluster.set_link(2, "down")
        time.sleep(5)
        cluster.set_link(2, "up")
        goes_on_with(2, new)
        gate.touch()
        status, _, errors = command.finish()
    assert status == 0, errors
    assert command.summary()["stop_reason"] == "stop.score"
    assert command.summary()["restarts"] >= 1
    wait_until(lambda: cluster.state() == {"processes": [], "cpus": 0}, seconds=30)
