"""Changing a live run's number of actors."""

import os
from pathlib import Path

import pytest

from distrl.errors import InputError
from distrl.runtime.plan import Hardware, fitted, make_plan, scaled
from tests.support import TINY, distrl_command, is_alive, live_command, wait_until

ENDLESS = {"env.id": f"{TINY}:Faulty", "stop.steps": None}


@pytest.mark.slow
def test_actors_come_and_go_with_no_restart_and_a_resume_keeps_their_number(tmp_path):
    (diary := tmp_path / "diary").mkdir()
    settings = ENDLESS | {"env.kwargs": {"diary": str(diary)}, "actors.count": 1}
    settings |= {"replay.samples_per_insert": 256}
    with live_command(tmp_path / "run", settings) as command:
        command.wait_for(lambda summary: summary["updates"] and summary["bottleneck"] == "learner")
        learner = command.pid("learner")
        done = distrl_command("scale", command.folder, 3)
        assert done.stdout.startswith("The run goes from 1 to 3 actors.\n")
        for text in (done.stdout, distrl_command("status", command.folder).stdout):
            assert "more actors cannot help. A lower replay.samples_per_insert" in text
        before = command.wait_for(lambda summary: summary["actors"] == 3)
        third = next(one["pid"] for one in before["processes"] if one["index"] == 2)
        assert distrl_command("scale", command.folder, 2).returncode == 0
        after = command.wait_for(lambda summary: summary["actors"] == 2)
        wait_until(lambda: not any(one.pid == third and is_alive(one) for one in command.family))
        assert all(file.read_text().endswith("closed\n") for file in diary.glob(f"{third}-*"))
        command.wait_for(lambda summary: summary["env_steps"] > after["env_steps"])
        assert (command.pid("learner"), command.summary()["restarts"]) == (learner, 0)
        command.process.terminate()
        assert command.finish()[0] == 143
    resumed = make_plan(command.folder / "config.yaml").coordinator
    assert (resumed.actors, resumed.envs_each) == (2, 4)
    refused = distrl_command("scale", command.folder, 2)
    assert (refused.returncode, "is not running" in refused.stderr) == (2, True)


@pytest.mark.slow
def test_an_inline_run_refuses_and_goes_on(tmp_path):
    with live_command(tmp_path / "run", ENDLESS | {"runtime": "inline"}) as command:
        command.wait_for(lambda summary: summary["updates"])
        done = distrl_command("scale", command.folder, 2)
        assert (done.returncode, "resume it with runtime=ray" in done.stderr) == (2, True)
        assert command.process.poll() is None
        assert not list(command.folder.glob(".scale*"))


@pytest.mark.parametrize(
    ("settings", "count", "cause"),
    [({"env.exclusive": True}, 2, "exclusive"), ({}, 10**6, "Ask for fewer")],
)
def test_what_cannot_be_scaled_is_refused(settings, count, cause):
    with pytest.raises(InputError, match=cause):
        scaled(make_plan("cartpole", settings), count)


def test_auto_fits_the_cluster_and_not_this_machine():
    plan = make_plan(
        "dqn", {"env.id": "CartPole-v1", "ray_address": "head:6379", "network.hidden": [512] * 2}
    )
    large, small = (fitted(plan, Hardware(*one, is_cluster=True)) for one in ((64, 1), (3, 0)))
    assert (large.coordinator.actors, large.actor.envs, large.learner.device) == (16, 1, "cuda")
    assert (small.coordinator.actors, small.actor.envs, small.learner.device) == (2, 8, "cpu")
    assert "ray_address" not in plan.config.saved()


def test_the_address_comes_from_the_environment_unless_a_setting_says_otherwise(monkeypatch):
    monkeypatch.setitem(os.environ, "RAY_ADDRESS", "head:6379")
    given = [{}, {"ray_address": "local"}, {"runtime": "inline"}, {"ray_address": "other:1"}]
    found = [make_plan("cartpole", one).config.cluster_address for one in given]
    assert found == ["head:6379", None, None, "other:1"]
    with pytest.raises(InputError, match="remove ray_address"):
        make_plan("cartpole", {"runtime": "inline", "ray_address": "head:6379"})


@pytest.mark.parametrize("address", ["ray://head:10001", "head", "head:port"])
def test_an_address_of_the_wrong_form_is_refused_before_any_connection(train, address):
    with pytest.raises(InputError, match="HOST:PORT"):
        train({"env.id": "CartPole-v1", "runtime": "ray", "ray_address": address})
    assert not Path("runs").exists()
