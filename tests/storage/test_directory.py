import json
import threading
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import distrl
from distrl.errors import InputError
from distrl.roles.messages import Metric
from distrl.storage import metrics
from tests import tiny
from tests.support import curve


def test_a_run_holds_what_the_manual_says(train):
    run = train({"env.id": "CartPole-v1", "eval.every_steps": 500})
    summary = json.loads((run.path / "summary.json").read_text())
    assert summary == run.summary
    assert run.path.parent.name == "runs"
    assert summary["best_score"] == max(curve(run, "eval/score"))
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
