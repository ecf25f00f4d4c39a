"""What the learner chooses. A build of torch without CUDA plays a card on which no kernel runs."""

import json
from pathlib import Path

import pytest
import torch

from distrl import machine
from distrl.cli.findings import in_words
from distrl.errors import InputError
from distrl.networks import drivers
from distrl.roles.learner.placement import Placement
from distrl.runtime.checking import check
from distrl.runtime.plan import make_plan
from tests import tiny
from tests.support import QUICK

LARGE = {"network.hidden": [1024, 1024], "learner.device": "auto", "stop.steps": 160}


@pytest.fixture
def broken_card(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("this machine's GPU works")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


@pytest.mark.parametrize(
    ("preset", "settings", "device", "why"),
    [
        ("cartpole", {}, "cpu", "too small to gain"),
        ("cartpole", {"learner.cuda_graph": True}, "cuda", "cuda_graph is true"),
        ("cartpole", {"learner.device": "cuda"}, "cuda", "learner.device is cuda"),
        ("pong", {}, "cuda", "large enough to gain"),
        ("qbert-mfec", {"learner.device": "cuda"}, "cpu", "no learned layer"),
    ],
)
def test_a_gpu_is_proposed_only_where_it_gains(broken_card, preset, settings, device, why):
    learner = make_plan(preset, settings).learner
    assert learner.device == device
    assert why in learner.why_device


def test_the_convolutions_of_a_users_encoder_count(broken_card):
    Path("eyes.py").write_text(
        "from torch import nn\n"
        "make = lambda _: nn.Sequential(nn.Conv2d(3, 8, 5), nn.AdaptiveAvgPool2d(1), nn.Flatten())"
    )
    plan = make_plan("dqn", {"network.encoder": "eyes.py:make", "network.hidden": []}, tiny.Catch)
    assert plan.footprint.multiplications == pytest.approx(32 * 32 * 8 * 75, rel=0.01)
    assert plan.learner.device == "cuda"


def test_auto_passes_over_a_card_on_which_no_kernel_runs(broken_card, train, capsys):
    run = train(LARGE, tiny.Noise)
    assert (run.summary["device"]["name"], run.summary["device"]["cache"]) == ("cpu", False)
    assert run.summary["updates"] > 0
    why = "the learner is on the CPU: there is a GPU, but no kernel runs on it"
    assert why in capsys.readouterr().err
    assert why in (run.path / "train.log").read_text()
    findings = check("dqn", QUICK | LARGE | {"env.id": "CartPole-v1"})
    assert findings["processes"]["learner_device"] == "cpu"
    assert why in in_words(json.loads(json.dumps(findings)))["device"]


@pytest.mark.parametrize("setting", ["learner.device", "actors.device"])
def test_a_named_card_that_does_not_work_is_refused(broken_card, train, setting):
    with pytest.raises(InputError, match=rf"{setting} is cuda, but no kernel runs.*{setting}=cpu"):
        train({setting: "cuda"}, tiny.Noise)


@pytest.mark.parametrize(
    ("preset", "settings", "message"),
    [
        ("cartpole", {"learner.cuda_graph": True, "learner.device": "cpu"}, "needs a GPU"),
        ("cartpole-reinforce", {"learner.cuda_graph": True}, "reinforce cannot be captured"),
        ("cartpole-reinforce", {"learner.publish_every_updates": 2}, "newest weights"),
        ("cartpole", {"actors.device": "cuda"}, "Set actors.device=cpu"),
    ],
)
def test_what_cannot_be_met_is_refused_before_the_start(monkeypatch, preset, settings, message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(InputError, match=message):
        make_plan(preset, settings)


def test_the_log_says_what_was_chosen_and_why(train):
    log = (train({"stop.steps": 100}, tiny.Noise).path / "train.log").read_text()
    assert "the learner is on the CPU, since learner.device is cpu." in log
    assert "batches are streamed, since a CPU gains little" in log
    assert "updates run eagerly, since a CUDA graph needs a GPU." in log


@pytest.mark.parametrize(
    ("preset", "cores", "threads"),
    [
        ("bench-cnn", 1, 1),
        ("bench-cnn", 2, 2),
        ("bench-cnn", 16, 8),
        ("bench-mlp", 2, 1),
    ],
)
def test_a_large_network_takes_the_second_core(monkeypatch, preset, cores, threads):
    monkeypatch.setattr(machine, "cores", lambda: cores)
    assert make_plan(preset).learner.threads == threads


@pytest.mark.parametrize(
    ("cuda", "driver", "cause", "remedy"),
    [
        ("13.0", "550.54.15", "needs NVIDIA's driver 580, and this one is 550", "+cu126 --index"),
        (None, "580.82.07", "is a build without CUDA", "+cu130 --index"),
        ("13.0", "470.256.02", "this one is 470", "update the driver to 525"),
    ],
)
def test_a_torch_that_does_not_suit_the_driver_is_named_and_the_cpu_is_planned_for(
    broken_card, monkeypatch, cuda, driver, cause, remedy
):
    Path("version").write_text(f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Tue")
    monkeypatch.setattr(drivers, "DRIVER_FILE", Path("version"))
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(bool(cuda)))
    monkeypatch.setattr(machine, "cores", lambda: 16)
    placement = Placement(make_plan("bench-cnn", {"learner.device": "auto"}).learner)
    on_cpu = Placement(make_plan("bench-cnn", {"learner.device": "cpu"}).learner)
    assert (placement.threads, placement.batches_per_call) == (8, on_cpu.batches_per_call)
    text, is_warning = placement.notices[0]
    assert (cause in text, remedy in text, is_warning) == (True, True, True)
