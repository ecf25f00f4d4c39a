"""A real MLflow store in a file, and Weights & Biases offline."""

import json
import os
import pty
import subprocess
import threading
from pathlib import Path

import pytest

import distrl
from distrl.runtime.driver import trackers
from distrl.runtime.plan import make_plan
from tests.runtime.test_callbacks import EVALUATED, SHOP
from tests.support import COMMAND, QUICK, wait_until, words

pytestmark = pytest.mark.usefixtures("offline_trackers")


def trained_and_resumed(train, tracker):
    run = train(SHOP | EVALUATED | {"trackers": [tracker], "stop.steps": 400})
    distrl.resume(run.path, {"stop.steps": 800}, progress=False)
    return run, sorted(
        (row["name"], row["env_steps"], row["value"]) for row in run.metrics().to_pylist()
    )


@pytest.mark.slow
def test_mlflow_holds_the_settings_every_metric_and_the_best_policy(train):
    run, rows = trained_and_resumed(train, "mlflow")
    from mlflow import MlflowClient

    client = MlflowClient()
    (tracked,) = client.search_runs(client.get_experiment_by_name("distrl").experiment_id)
    identity, data = tracked.info.run_id, tracked.data
    held = [one for name in data.metrics for one in client.get_metric_history(identity, name)]
    assert sorted((one.key, one.step, one.value) for one in held) == rows
    assert (data.params["agent.name"], data.params["stop.steps"]) == ("dqn", "400")
    assert (data.tags["resumed.stop.steps"], tracked.info.status) == ("800", "FINISHED")
    policy = Path(client.download_artifacts(identity, "best.safetensors", "."))
    assert policy.read_bytes() == (run.path / "best.safetensors").read_bytes()


def records_of(file):
    """Its format is LevelDB's log: blocks of 32 KiB, in which each piece has a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, pieces = file.read_bytes(), 7, b""
    while place + 7 <= len(data):
        size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        pieces, place = pieces + data[place + 7 : place + 7 + size], place + 7 + size
        place += -place % 2**15 if -place % 2**15 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


@pytest.mark.slow
def test_wandb_holds_the_settings_every_metric_and_the_best_policy(train):
    run, rows = trained_and_resumed(train, "wandb")
    parts = sorted(run.path.glob("wandb/offline-run-*/*.wandb"))
    assert (len(parts), len({file.name for file in parts})) == (2, 1)
    records, held = [record for file in parts for record in records_of(file)], []
    for record in records:
        row = {
            one.key or one.nested_key[0]: json.loads(one.value_json) for one in record.history.item
        }
        held += [(name, row["env_steps"], value) for name, value in row.items() if "/" in name]
    assert sorted(held) == rows
    settings = {one.key: one.value_json for record in records for one in record.config.update}
    assert (settings["agent.name"], settings["stop.steps"]) == ('"dqn"', "800")
    paths = [one.path for record in records for one in record.artifact.manifest.contents]
    assert paths == ["best.safetensors"] * 2


@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_a_tracker_that_fails_costs_one_warning(train, monkeypatch, capsys, fault):
    released = threading.Event()

    def start(*_):
        if fault == "hangs":
            released.wait()
        raise ConnectionError("no route")

    monkeypatch.setitem(trackers.SERVICES, "mlflow", start)
    monkeypatch.setattr(trackers, "SECONDS_TO_FINISH", 0.5)
    run = train(SHOP | {"trackers": "MLflow", "stop.steps": 200})
    assert (run.summary["status"], capsys.readouterr().err.count("warning: mlflow")) == (
        "finished",
        1,
    )
    released.set()
    for thread in threading.enumerate():
        if thread.name.endswith("(_work)"):
            thread.join(5)
    assert capsys.readouterr().err == ""


@pytest.mark.slow
def test_an_mlflow_that_refuses_the_settings_for_a_while_gets_one_run(train, monkeypatch):
    from mlflow import MlflowClient

    log_batch, failures = MlflowClient.log_batch, iter(range(2))

    def failing(*arguments, **options):
        if next(failures, None) is not None:
            raise OSError("it is busy")
        return log_batch(*arguments, **options)

    monkeypatch.setattr(MlflowClient, "log_batch", failing)
    monkeypatch.setattr(trackers, "SECONDS_BEFORE_RETRYING", 0)
    config, client = make_plan("dqn", QUICK | SHOP).config, MlflowClient()
    tracker = trackers.Tracker("mlflow", config, Path.cwd(), print)
    wait_until(lambda: tracker.log([]) or not tracker._settings)
    tracker.close("finished")
    (tracked,) = client.search_runs(client.get_experiment_by_name("distrl").experiment_id)
    assert tracked.data.params["agent.name"] == "dqn"


@pytest.mark.slow
def test_wandb_without_a_key_asks_nothing_on_a_terminal_and_warns_once(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    ours, theirs = pty.openpty()
    command = [*COMMAND, "train", "dqn", *words(QUICK | SHOP), "trackers=wandb"]
    done = subprocess.run(command, stdin=theirs, stderr=theirs, stdout=subprocess.PIPE, timeout=200)
    (line,) = os.read(ours, 10_000).decode().splitlines()
    assert (done.returncode, line.startswith("warning: wandb failed (it has no key")) == (0, True)
    os.close(ours)
    os.close(theirs)
