"""Changing a live run's number of actors."""

import os
import socket
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

import distrl
from distrl.errors import InputError
from distrl.runtime.plan import Hardware, fitted, make_plan, scaled
from tests.support import COMMAND, TINY, distrl_in_process, is_alive, live_command, wait_until

ENDLESS = {"env.id": f"{TINY}:Faulty", "stop.steps": None}


def shares_rescaled(test):
    return pytest.mark.slow(pytest.mark.xdist_group("rescaled")(test))


@pytest.fixture(scope="module")
def rescaled(tmp_path_factory):
    """One run, which goes from 1 actor to 3 and then to 2, until its driver is killed."""
    folder = tmp_path_factory.mktemp("rescaled")
    (diary := folder / "diary").mkdir()
    settings = ENDLESS | {"env.kwargs": {"diary": str(diary), "child": True}, "actors.count": 1}
    settings |= {"replay.samples_per_insert": 256}
    seen = SimpleNamespace(folder=folder / "run")
    with live_command(seen.folder, settings, cwd=folder) as command:
        command.wait_for(lambda summary: summary["updates"] and summary["bottleneck"] == "learner")
        learner = command.pid("learner")
        seen.up = distrl_in_process("scale", seen.folder, 3)
        seen.status = distrl_in_process("status", seen.folder)
        before = command.wait_for(lambda summary: summary["actors"] == 3)
        third = next(one["pid"] for one in before["processes"] if one["index"] == 2)
        seen.down = distrl_in_process("scale", seen.folder, 2)
        after = command.wait_for(lambda summary: summary["actors"] == 2)
        wait_until(lambda: not any(one.pid == third and is_alive(one) for one in command.family))
        seen.third_diaries = [file.read_text() for file in diary.glob(f"{third}-*")]
        command.wait_for(lambda summary: summary["env_steps"] > after["env_steps"])
        seen.learners = learner, command.pid("learner")
        seen.second_train = distrl_in_process("train", "cartpole", f"run_dir={seen.folder}")
        # The process that clears up learns of the newest envs' children every two seconds.
        command.wait_for(lambda summary: summary["seconds"] > before["seconds"] + 3)
        seen.last = distrl.load_run(seen.folder).summary
        command.process.kill()
        wait_until(lambda: not command.survivors(), seconds=15)
    return seen


@shares_rescaled
def test_actors_come_and_go_with_no_restart(rescaled):
    assert rescaled.up.stdout.startswith("The run goes from 1 to 3 actors.\n")
    assert rescaled.down.returncode == 0
    assert (len(set(rescaled.learners)), rescaled.last["restarts"]) == (1, 0)


@shares_rescaled
def test_scale_and_status_say_when_more_actors_cannot_help(rescaled):
    for done in (rescaled.up, rescaled.status):
        assert "more actors cannot help. A lower replay.samples_per_insert" in done.stdout


@shares_rescaled
def test_an_actor_that_goes_closes_its_envs(rescaled):
    assert {text.splitlines()[-1] for text in rescaled.third_diaries} == {"closed"}


@shares_rescaled
def test_a_resume_keeps_the_number_of_actors(rescaled):
    resumed = make_plan(rescaled.folder / "config.yaml").coordinator
    assert (resumed.actors, resumed.envs_each) == (2, 4)


@shares_rescaled
def test_a_live_runs_folder_is_refused_to_another_command(rescaled):
    done = rescaled.second_train
    assert (done.returncode, "another command" in done.stderr) == (2, True)


@shares_rescaled
def test_a_killed_driver_leaves_nothing_and_status_says_so(rescaled):
    """The fixture has seen every process go."""
    assert rescaled.last["status"] == "running"
    assert distrl.load_run(rescaled.folder).summary["status"] == "failed"


@shares_rescaled
def test_a_run_that_is_over_cannot_be_scaled(rescaled):
    done = distrl_in_process("scale", rescaled.folder, 2)
    assert (done.returncode, "is not running" in done.stderr) == (2, True)


def test_an_inline_run_refuses_and_goes_on(train):
    asking, statuses = [], []

    def ask_and_wait(summary):
        if not asking:
            arguments = [*COMMAND, "scale", "run", "2"]
            asking.append(subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True))
        if asking[0].poll() is not None:
            statuses.append(summary["status"])
        return not statuses

    train(ENDLESS | {"run_dir": "run", "env.kwargs.seconds": 0.002}, callback=ask_and_wait)
    errors = asking[0].communicate()[1]
    assert (asking[0].returncode, "resume it with runtime=ray" in errors) == (2, True)
    assert statuses[0] == "running"
    assert not list(Path("run").glob(".scale*"))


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


def test_an_address_where_nothing_listens_leaves_no_run():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"ray_address=127.0.0.1:{closed.getsockname()[1]}"
        done = distrl_in_process("train", "cartpole", "run_dir=run", address)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "no Ray cluster answers" in done.stderr
    assert not Path("run").exists()
