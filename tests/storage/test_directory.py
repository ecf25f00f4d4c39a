import errno
import fcntl
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import distrl
from distrl.errors import InputError, RunError
from distrl.roles.messages import Metric
from distrl.storage import lease, lock, metrics
from distrl.storage.transitions.export import export_replay
from tests import tiny
from tests.support import curve


def test_a_run_holds_what_the_manual_says(train):
    run = train({"env.id": "CartPole-v1", "eval.every_steps": 500})
    summary = json.loads((run.path / "summary.json").read_text())
    assert summary == run.summary
    assert run.path.parent.name == "runs"
    assert (summary["best_episodes"], summary["best_is_provisional"]) == (10, False)
    assert summary["score"] == curve(run, "eval/score")[-1]
    assert summary["steps_per_second"] / summary["updates_per_second"] == pytest.approx(4, rel=0.02)
    assert run.metrics().column_names == ["env_steps", "seconds", "name", "value"]
    assert all(
        curve(run, name) for name in ("train/score", "learner/loss", "speed/steps_per_second")
    )
    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("eval/score")
    assert [event.value for event in events] == pytest.approx(curve(run, "eval/score"))
    assert "torch" in (run.path / "train.log").read_text()


def test_the_saved_config_trains_the_same_run_again(train):
    first = train({"env.id": "CartPole-v1", "run_dir": "first"})
    text = (first.path / "config.yaml").read_text()
    assert "count: auto" in text
    assert "run_dir" not in text
    second = distrl.train(first.path / "config.yaml", progress=False)
    assert (first.path / "last.safetensors").read_bytes() == (
        second.path / "last.safetensors"
    ).read_bytes()


def test_paths_with_a_tilde_spaces_and_accents(train, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    run = train({"run_dir": "~/été [1] *", "stop.steps": 100}, tiny.Counter)
    assert run.path == tmp_path / "été [1] *"
    assert distrl.load_run("~/été [1] *").metrics().num_rows
    assert distrl.evaluate("~/été [1] *", 1).lengths == [3]


def test_the_users_own_files_are_not_overwritten(train, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match=r"holds config\.yaml"):
        train({"run_dir": "."}, tiny.Counter)
    with pytest.raises(InputError, match="cannot write to"):
        train({"run_dir": "config.yaml/run"}, tiny.Counter)
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_metrics_can_be_read_at_any_moment(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "ROWS_PER_FILE", 100)
    writer = metrics.MetricsWriter(tmp_path)
    thread = threading.Thread(
        target=lambda: [writer.add([Metric(i, 0.0, "x", 1.0)]) for i in range(450)]
    )
    thread.start()
    while thread.is_alive():
        steps = pq.read_table(tmp_path / "metrics")["env_steps"].to_pylist()
        assert steps == list(range(len(steps)))
    writer.close()
    assert pq.read_table(tmp_path / "metrics").num_rows == 450


@pytest.mark.parametrize("name", ["best.safetensors", "last.safetensors", "snapshots"])
def test_a_folder_with_a_policy_of_the_users_is_refused(train, name):
    Path(name).write_text("mine")
    with pytest.raises(InputError, match=f"already holds {name}"):
        train({"env.id": "CartPole-v1", "run_dir": "."})
    assert Path(name).read_text() == "mine"


def test_a_run_from_a_newer_version_says_so():
    Path("summary.json").write_text('{"status": "finished", "format_version": 2}')
    with pytest.raises(InputError, match="Upgrade distrl"):
        distrl.load_run(".")


SHORT = {"run_dir": "run", "stop.steps": 100}


@pytest.fixture
def eager(monkeypatch):
    """The driver works after every step."""
    monkeypatch.setattr("distrl.runtime.driver.recorder.SECONDS_BETWEEN_STATUSES", 0)


@pytest.fixture
def plain_disk(monkeypatch):
    def unsupported(*_, **__):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(os, "chmod", unsupported)


def status():
    return distrl.load_run("run").summary["status"]


def left_running(train):
    run = train(SHORT, tiny.Counter)
    (run.path / "summary.json").write_text(json.dumps(run.summary | {"status": "running"}))


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("fate", ["renamed", "deleted", "replaced"])
def test_a_run_whose_folder_goes_stops_and_writes_nothing_in_its_place(train, fate):
    def move(summary):
        if summary["checkpoint_steps"] and not Path("moved").exists():
            Path("run").rename("moved")
            if fate == "deleted":
                shutil.rmtree("moved")
            if fate == "replaced":
                Path("run").mkdir()

    settings = SHORT | {"stop.steps": 2000, "checkpoint.every_seconds": 1e-6}
    with pytest.raises(RunError, match="run was renamed, deleted or taken over"):
        train(settings, tiny.Counter, callback=move)
    assert list(Path().glob("run/*")) == []
    assert Path("run").exists() == (fate == "replaced")
    if fate == "renamed":
        assert distrl.resume("moved", {"stop.steps": 1}, progress=False).summary["replay_size"]


@pytest.mark.parametrize("run_dir", ["run", None])
def test_an_env_that_changes_folder_does_not_move_the_run(train, tmp_path, run_dir):
    def env():
        os.chdir(tmp_path / "elsewhere")
        return tiny.Counter()

    Path("elsewhere").mkdir()
    run = train(SHORT | {"run_dir": run_dir}, env)
    assert run.path.parent == tmp_path / ("" if run_dir else "runs")
    train(SHORT | {"run_dir": "next", "init_from": str(run.path.relative_to(tmp_path))}, env)
    assert (Path.cwd(), list(Path("elsewhere").iterdir())) == (tmp_path, [])


@pytest.mark.usefixtures("eager", "plain_disk")
def test_without_flock_or_chmod_it_trains_and_is_known_to_live(train):
    def look(_):
        with pytest.raises(InputError, match="another command"):
            distrl.resume("run")
        seen.append(status())
        if len(seen) == 1:
            subprocess.run(["cp", "-r", "run", "copy"], check=True)
            assert distrl.load_run("copy").summary["status"] == "failed"

    seen = []
    train(SHORT | {"stop.steps": 8}, tiny.Counter, callback=look)
    assert (seen[0], seen[-1]) == ("running", "finished")


@pytest.mark.usefixtures("plain_disk")
def test_a_driver_on_another_host_lives_for_as_long_as_it_beats(train, monkeypatch):
    left_running(train)
    monkeypatch.setattr(lease, "SECONDS_BETWEEN_BEATS", 0.05)
    with lock.holding(Path("run").absolute(), ""):
        monkeypatch.setattr(socket, "gethostname", lambda: "another")
        assert status() == "running"
        with pytest.raises(InputError, match="another command"):
            distrl.resume("run")
        record = (file := Path("run", lease.name_of(1))).read_bytes()
    file.write_bytes(record)
    assert status() == "running"
    monkeypatch.setattr(lease, "SECONDS_TO_EXPIRE", 0.05)
    time.sleep(0.25)
    assert status() == "failed"
    monkeypatch.setattr(lease, "SECONDS_TO_EXPIRE", 0.3)
    assert distrl.resume("run", {"stop.steps": 200}, progress=False).summary["env_steps"] >= 200


@pytest.mark.usefixtures("plain_disk")
def test_a_driver_that_was_taken_over_stays_out_once_the_other_has_ended(tmp_path, monkeypatch):
    (suspended := lease.Lease(lock.Folder(tmp_path))).take()
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    monkeypatch.setattr(lease, "SECONDS_TO_EXPIRE", 0.05)
    monkeypatch.setattr(lease, "SECONDS_BETWEEN_BEATS", 0.05)
    with lock.holding(tmp_path, ""):
        pass
    assert (suspended.is_held(), lock.is_held(tmp_path)) == (False, False)


def test_a_driver_lives_on_when_the_clock_is_set(tmp_path, monkeypatch):
    booted, started = psutil.boot_time(), psutil.Process.create_time
    with lock.holding(tmp_path, ""):
        at = started(psutil.Process())
        monkeypatch.setattr(psutil, "boot_time", lambda: booted + 3600)
        monkeypatch.setattr(psutil.Process, "create_time", lambda _: at + 3600)
        assert lock.is_held(tmp_path)


def test_arrow_is_given_no_memory_of_pythons_to_release_on_its_threads(train, monkeypatch):
    """Doing so while Python exits aborts the process. scripts/bench/exits.py counts such exits."""
    run, given = train({"stop.steps": 100}, tiny.Noise), []
    for module, name in ((pa, "BufferReader"), (pa.ipc, "open_file")):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, lambda one, f=original: given.append(type(one)) or f(one))
    assert len(run.metrics()) > 0
    assert export_replay(run.path, Path("steps.parquet"), print) >= 100
    assert (set(given), len(given) > 1) == ({pa.Buffer}, True)


def test_a_run_is_not_begun_in_a_folder_that_ray_will_delete(train, monkeypatch):
    (job := Path("runtime_resources/working_dir_files/_ray_pkg_1").absolute()).mkdir(parents=True)
    monkeypatch.chdir(job)
    with pytest.raises(distrl.InputError, match="Set run_dir to an absolute path"):
        train({}, tiny.Noise)
    assert not list(job.iterdir())
