"""Roles that are stuck in one call while their heartbeats go on, and those that are only slow."""

import os
import signal
import threading
from pathlib import Path

import pytest

import distrl
from distrl.runtime import signals
from distrl.watchdog import SECONDS_TO_MAKE, Watchdog
from tests.support import QUICK, TINY

ENCODER = """
import os, time
from pathlib import Path
from torch import nn

class Eyes(nn.Linear):
    def __init__(self, space):
        super().__init__(space.shape[0], 8)

    def forward(self, seen):
        if Path(__file__).with_name(f"hang-{os.getpid()}").exists():
            time.sleep(600)
        return super().forward(seen)
"""


def seconds_until_stuck(watchdog, most=5000):
    return next((second for second in range(most) if watchdog.trouble()), None)


def test_a_call_is_stuck_at_the_limit_and_the_first_has_time_to_compile():
    first, later = Watchdog(work_seconds=60), Watchdog(work_seconds=60)
    later.step()
    with first.working(), later.working():
        assert seconds_until_stuck(first) == 60 + SECONDS_TO_MAKE
        assert seconds_until_stuck(later) == 60
        assert "test_stuck.py" in later.trouble()


def test_slow_updates_are_not_stuck_and_raise_the_limit():
    watchdog = Watchdog(work_seconds=60)
    interrupted = watchdog.stepping(lambda: False)
    with watchdog.working():
        for seconds in (200, 500):
            assert seconds_until_stuck(watchdog, 1 + seconds) is None
            interrupted()
        assert seconds_until_stuck(watchdog) == 2000


def test_waiting_for_work_for_a_shard_or_for_an_env_is_not_being_stuck():
    watchdog = Watchdog(work_seconds=60)
    watchdog.step()
    assert seconds_until_stuck(watchdog) is None
    with watchdog.working():
        assert watchdog.waiting(seconds_until_stuck)(watchdog) is None
        with watchdog.timing():
            assert seconds_until_stuck(watchdog) is None
        assert seconds_until_stuck(watchdog)


def test_an_env_has_its_own_limit_and_its_slowness_raises_no_other():
    watchdog = Watchdog(100, 60)
    watchdog.step()
    with watchdog.working():
        with watchdog.timing(grace=50):
            assert seconds_until_stuck(watchdog) == 150
            assert "the env has not answered within 100 s" in watchdog.trouble()
        assert seconds_until_stuck(watchdog) == 60


def test_a_refill_on_the_loaders_thread_is_progress():
    watchdog = Watchdog(work_seconds=60)
    watchdog.step()
    with watchdog.working():
        for _ in range(10):
            assert seconds_until_stuck(watchdog, 50) is None
            (loader := threading.Thread(target=watchdog.waiting(list))).start()
            loader.join()


@pytest.fixture
def train_on_ray(monkeypatch):
    """`script` is a generator that is sent each summary. Limits are short, to save time."""
    from distrl.runtime.ray.runner import Supervisor

    monkeypatch.setattr("distrl.runtime.ray.supervise.worker_group.LEAST_PATIENCE", 10)
    monkeypatch.setattr(f"{Supervisor.__module__}.SECONDS_FOR_LAST_ANSWER", 3)
    monkeypatch.setattr(signals, "_unanswered", [])
    Path("eyes.py").write_text(ENCODER)
    settings = QUICK | {"runtime": "ray", "run_dir": "run", "network.encoder": "eyes.py:Eyes"}
    settings |= {"env.id": f"{TINY}:Faulty", "env.kwargs.seconds": 0.01, "stop.steps": None}
    settings |= {"env.step_timeout_seconds": 10, "checkpoint.every_seconds": 1, "actors.count": 1}

    def train(script):
        def send(summary):
            script.send(summary)

        next(script)
        return distrl.train("dqn", settings, progress=False, callback=send).summary

    return train


def learning(restarts):
    """Waits for a new checkpoint after this many restarts, and gives each role's process."""
    while (summary := (yield))["restarts"] < restarts or summary["status"] != "running":
        pass
    steps = summary["env_steps"] + 100
    while ((summary := (yield))["checkpoint_steps"] or 0) <= steps:
        pass
    return {one["role"]: one["pid"] for one in summary["processes"]}


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_stuck_roles_are_named_and_replaced_and_sigterm_saves_without_a_stuck_shard(
    train_on_ray, capsys
):
    def script():
        for restarts, role in enumerate(["actor", "learner"]):
            pids = yield from learning(restarts)
            Path(f"hang-{pids[role]}").touch()
        pids = yield from learning(2)
        os.kill(pids["replay"], signal.SIGSTOP)
        signal.raise_signal(signal.SIGTERM)
        while True:
            yield

    summary, warnings = train_on_ray(script()), capsys.readouterr().err.splitlines()
    assert [line.split(" for ")[0] for line in warnings] == [
        "warning: in actor 0, one call has made no progress",
        "warning: in the learner, one call has made no progress",
        "warning: replay shard 0 does not answer, so its newest steps are not saved.",
    ]
    assert Path("run/train.log").read_text().count("time.sleep(600)") == 2
    assert (summary["status"], summary["restarts"]) == ("interrupted", 2)
    assert summary["checkpoint_steps"] == summary["env_steps"]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_sigterm_with_a_stuck_learner_keeps_the_policy_and_says_what_is_lost(
    train_on_ray, capsys, monkeypatch
):
    def script():
        pids = yield from learning(0)
        Path(f"hang-{pids['learner']}").touch()
        while (yield)["env_steps"] != (yield)["env_steps"]:
            pass
        Path("run/last.safetensors").unlink(missing_ok=True)
        monkeypatch.setattr("distrl.runtime.ray.supervise.supervisor.SECONDS_TO_ANSWER", 5)
        signal.raise_signal(signal.SIGTERM)
        while True:
            yield

    monkeypatch.setattr("distrl.runtime.ray.supervise.worker_group.LEAST_PATIENCE", 600)
    summary = train_on_ray(script())
    assert summary["status"] == "interrupted"
    assert "the learner has not ended its call" in (errors := capsys.readouterr().err)
    assert "No last checkpoint is made" in errors
    assert Path("run/last.safetensors").exists()
