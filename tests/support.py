"""Helpers that several test modules use."""

import fcntl
import io
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import psutil
import pytest

import distrl
from distrl import cli
from distrl.envs.stepping.records import Outcome
from distrl.experiments.display import Silent
from distrl.replay.writer import ChunkLayout, ChunkWriter
from distrl.runtime.driver.recorder import Recorder
from distrl.runtime.driver.starts import latest_checkpoint
from distrl.runtime.inline import Inline
from distrl.runtime.plan import make_plan
from distrl.storage.transitions.export import export_replay
from tests import tiny

ROOT = Path(__file__).parent.parent
TINY = ROOT / "tests" / "tiny.py"
COMMAND = [sys.executable, "-m", "distrl"]

LIMITED = {"env.wrappers": ["RecordEpisodeStatistics"], "eval.at_most": {"episode/l": 500}}
QUICK = {
    "runtime": "inline",
    "network.hidden": [32],
    "actors.envs_total": 4,
    "actors.sync_every_steps": 64,
    "replay.warmup": 64,
    "replay.capacity": 5000,
    "replay.samples_per_insert": 8,
    "learner.device": "cpu",
    "learner.batch_size": 32,
    "learner.lr": 3e-3,
    "eval.every_steps": None,
    "stop.steps": 1500,
    "stop.score": None,
}


def words(settings):
    return [
        f"{key}={json.dumps(value, ensure_ascii=False).strip(chr(34))}"
        for key, value in settings.items()
    ]


def distrl_command(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=200, **options
    )


def distrl_in_process(*arguments):
    """As `distrl_command`, without the seconds that a new process takes to import torch."""
    argv, output, errors = ["distrl", *map(str, arguments)], io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", argv),
        redirect_stdout(output),
        redirect_stderr(errors),
        pytest.raises(SystemExit) as ending,
    ):
        cli.main()
    return subprocess.CompletedProcess(
        argv, ending.value.code, output.getvalue(), errors.getvalue()
    )


def run_inline(folder, settings=None, env=None, preset="dqn", before=lambda system: None):
    """Trains in one process, from the folder's checkpoint if it has one. Returns all the roles."""
    plan = make_plan(preset, QUICK | (settings or {}), env)
    folder.mkdir(exist_ok=True)
    recorder = Recorder(
        plan, folder, start := latest_checkpoint(plan, folder, print), Silent(), None
    )
    with ExitStack() as cleanup:
        system = Inline(plan, recorder, cleanup, start)
        before(system)
        system.run()
    recorder.close()
    return system


def logs_of(env, kind, steps=400):
    """Writes logs of random play, and gives the settings for a run on them."""
    own = QUICK | {"stop.steps": steps, "replay.warmup": steps, "agent.epsilon": 1}
    run = distrl.train("dqn" if kind == "discrete" else "sac", own, env=env, progress=False)
    export_replay(run.path, Path("logs.parquet"), print)
    return {"data.path": "logs.parquet", "data.held_out": 0, "stop.steps": None}


def curve(run, name):
    return [row["value"] for row in run.metrics().to_pylist() if row["name"] == name]


def chunk_of(values, actor=0, sequence=0):
    """One episode, whose step i shows `values[i]` and pays it."""
    writer = ChunkWriter(ChunkLayout(n_step=1), envs=1, actor=actor)
    for index, value in enumerate([*values, -1]):
        stepped, last = np.array([index < len(values)]), np.array([index == len(values) - 1])
        outcome = Outcome(stepped, stepped * float(value), last, last & False, last & False, [])
        writer.append({"x": np.array([[value]], np.float32)}, np.zeros(1, int), {}, outcome)
    chunk = writer.flush()
    return type(chunk)(**vars(chunk) | {"id": chunk.id._replace(sequence=sequence)})


EXCLUSIVE = {"env.exclusive": True, "actors.sync_every_steps": 7, "stop.steps": 600}
EXCLUSIVE |= {"eval.every_steps": 200, "eval.episodes": 2}


def desktop(folder):
    """An env class that raises if it exists twice, or if its actor may wait within an episode."""

    class Desktop(tiny.Counter):
        def __init__(self):
            super().__init__(((30,),))
            self.lock = (folder / "screen").open("w")
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

        def step(self, action):
            # An actor can wait only between rollouts, so an episode must lie within one call.
            frame = sys._getframe()
            while frame and frame.f_code.co_name != "play":
                frame = frame.f_back
            self.rollout = frame if self.state[2] == 0 else self.rollout
            assert frame is self.rollout
            return super().step(action)

        def close(self):
            self.lock.close()

    return Desktop


def wait_until(condition, seconds=200):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.25)
    return result


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def leaving_no_child():
    """Libraries that other tests used may have helpers of their own running."""
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


class Ending(NamedTuple):
    """What a command left, for the tests that share it."""

    status: int
    output: str
    errors: str
    survivors: list[psutil.Process]
    summary: dict
    folder: Path


class LiveCommand:
    """`distrl train` in a process group of its own."""

    def __init__(self, folder, process):
        self.folder, self.process, self.family = folder, process, set()

    def summary(self):
        if self.process.poll() is None:
            self.family |= set(psutil.Process(self.process.pid).children(recursive=True))
        file = self.folder / "summary.json"
        return json.loads(file.read_text()) if file.exists() else {}

    def wait_for(self, condition):
        def met():
            assert self.process.poll() is None, self.process.communicate()
            summary = self.summary()
            return summary and condition(summary) and summary

        return wait_until(met)

    def pid(self, role):
        first = (
            one for one in self.summary()["processes"] if (one["role"], one["index"]) == (role, 0)
        )
        return next((one["pid"] for one in first), None)

    def finish(self):
        """The exit status, and what it printed."""
        wait_until(lambda: self.summary() is not None and self.process.poll() is not None)
        out, err = self.process.communicate(timeout=30)
        return self.process.returncode, out, err

    def ending(self):
        return Ending(*self.finish(), self.survivors(), self.summary(), self.folder)

    def survivors(self):
        return [process for process in self.family if is_alive(process)]


def live_command(folder, settings, preset="dqn", prefix=(), **options):
    arguments = words(QUICK | {"runtime": "ray", "run_dir": str(folder)} | settings)
    return launched([*prefix, *COMMAND, "train", preset, *arguments], folder, **options)


@contextmanager
def launched(arguments, folder, **options):
    process = subprocess.Popen(
        arguments,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    )
    try:
        yield LiveCommand(folder, process)
    finally:
        # The whole group, since under strace the driver is not the first process.
        if process.poll() is None:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
