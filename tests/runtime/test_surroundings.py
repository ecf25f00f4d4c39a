"""Signals, closed streams and the environment of the process that trains."""

import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import distrl
from tests import tiny
from tests.support import COMMAND, QUICK, ROOT, TINY, LiveCommand, words

ENDLESS = {"env.id": f"{TINY}:Counter", "stop.steps": None, "run_dir": "run"}


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr("distrl.runtime.driver.recorder.SECONDS_BETWEEN_STATUSES", 0)


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_and_returns_the_run_and_the_next_call_ends_the_script(train, number):
    def send(summary):
        if summary["env_steps"] and summary["status"] == "running":
            signal.raise_signal(number)

    before = signal.signal(number, signal.SIG_DFL)
    try:
        summary = train(ENDLESS, callback=send).summary
        with pytest.raises(SystemExit) as ending:
            distrl.resume("run") if number == signal.SIGHUP else train(ENDLESS)
    finally:
        signal.signal(number, before)
    assert (summary["stop_reason"], ending.value.code) == (number.name, 128 + number)
    assert summary["checkpoint_steps"] == summary["env_steps"] > 0


@pytest.mark.usefixtures("eager")
def test_under_nohup_sighup_is_ignored(train):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        run = train({"stop.steps": 8}, tiny.Counter, callback=lambda _: signal.raise_signal(1))
    finally:
        signal.signal(signal.SIGHUP, before)
    assert run.summary["status"] == "finished"


@pytest.mark.slow
def test_a_terminal_that_closes_saves_the_run():
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [*COMMAND, "train", "dqn", *words(QUICK | ENDLESS)],
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )
    try:
        os.close(theirs)
        command = LiveCommand(Path("run"), process)
        command.wait_for(lambda summary: summary["env_steps"])
        os.close(ours)
        process.send_signal(signal.SIGHUP)
        assert process.wait(100) == 129
    finally:
        process.kill()
    summary = command.summary()
    assert (summary["status"], summary["checkpoint_steps"]) == ("interrupted", summary["env_steps"])


@pytest.mark.slow
def test_it_trains_with_its_streams_closed_and_leaves_the_environment_as_it_was():
    settings = QUICK | {"run_dir": "run", "stop.steps": 100, "env.resize": [12, 12]}
    Path("script.py").write_text(f"""
import json, os, distrl
from tests import tiny

class Loud(tiny.Catch):
    def step(self, action):
        os.write(1, b"noise"), os.write(2, b"noise")
        return super().step(action)

before = dict(os.environ)
distrl.train("dqn", {settings}, env=Loud)
with open("changed.json", "w") as file:
    json.dump(list(os.environ.items() ^ before.items()), file)
""")
    command = ["sh", "-c", '"$0" script.py <&- >&- 2>&-', sys.executable]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True, timeout=200)
    assert distrl.load_run("run").summary["status"] == "finished"
    written = [file.read_bytes() for file in Path("run").rglob("*") if file.is_file()]
    assert not any(b"noise" in one for one in written)
    assert json.loads(Path("changed.json").read_text()) == []
