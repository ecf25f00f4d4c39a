"""A run in the background, for benchmarks that watch it or interfere with it."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil


class Live:
    """`distrl train --resume` in the background."""

    def __init__(self, folder: Path, *arguments: str) -> None:
        command = [sys.executable, "-m", "distrl", "train", *arguments, f"run_dir={folder}"]
        self.folder, self.family = folder, set()
        self.process = psutil.Popen(
            [*command, "--resume"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )

    def summary(self) -> dict:
        if self.process.poll() is not None:
            sys.exit(f"the run has ended:\n{(self.folder / 'train.log').read_text()[-3000:]}")
        self.family |= set(self.process.children(recursive=True))
        with contextlib.suppress(FileNotFoundError):
            summary = json.loads((self.folder / "summary.json").read_text())
            if any(one["pid"] == self.process.pid for one in summary["processes"]):
                return summary
        return {"status": "starting", "env_steps": 0, "processes": []}

    def watch(self, seconds: float) -> dict:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.summary()
            time.sleep(min(0.5, max(0, deadline - time.monotonic())))
        return self.summary()

    def wait_for(self, condition) -> dict:
        while not condition(summary := self.watch(0.5)):
            pass
        return summary

    def end(self, kill: bool = False) -> tuple[float, float]:
        """Seconds from the signal until the driver has gone, and until all the others have."""
        self.summary()
        started = time.monotonic()
        self.process.kill() if kill else self.process.terminate()
        self.process.wait()
        driver = time.monotonic() - started
        while any(map(is_alive, self.family)):
            time.sleep(0.05)
        return driver, time.monotonic() - started


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
