"""Running a sweep's jobs, each as a `distrl train` of its own."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from distrl.errors import InputError
from distrl.experiments import formatting
from distrl.experiments.sweeps.grid import Job
from distrl.experiments.sweeps.shares import Shares
from distrl.runtime import signals
from distrl.storage import directory, filenames

SECONDS_BETWEEN_LINES = 30


class Pool:
    def __init__(self, jobs: list[Job], shares: Shares, say: Callable[[str], None]) -> None:
        self._waiting, self._shares, self._say = list(jobs), shares, say
        self._running: dict[int, tuple[Job, subprocess.Popen[bytes]]] = {}
        """By slot."""
        self._total, self._ended = len(jobs), 0
        self.failed: list[Job] = []
        self.stop_signal: str | None = None

    def run(self) -> None:
        """Returns when every job has ended, or a signal has come and those running have saved."""
        spoke = time.monotonic()
        try:
            with signals.stop_requests(self._stop):
                while self._running or (self._waiting and not self.stop_signal):
                    self._collect()
                    self._fill()
                    time.sleep(0.1)
                    if time.monotonic() - spoke > SECONDS_BETWEEN_LINES:
                        spoke = time.monotonic()
                        self._show_progress()
        finally:
            for _, process in self._running.values():
                process.terminate()

    def _stop(self, name: str) -> None:
        """SIGTERM, since a run that had a Ctrl-C of its own would take a second one as "hurry"."""
        self.stop_signal = name
        for _, process in list(self._running.values()):
            process.terminate()

    def _fill(self) -> None:
        for slot in range(self._shares.slots):
            if slot not in self._running and self._waiting and not self.stop_signal:
                job = self._waiting.pop(0)
                self._running[slot] = job, self._start(job, slot)
                if self.stop_signal:
                    self._running[slot][1].terminate()

    def _start(self, job: Job, slot: int) -> subprocess.Popen[bytes]:
        try:
            job.variant.folder.mkdir(parents=True, exist_ok=True)
            output = _output(job).open("ab")
        except OSError as error:
            raise InputError(f"cannot write to {job.variant.folder}: {error.strerror}.") from None
        with output:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "distrl", *job.arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | self._shares.environment(slot),
            )

    def _collect(self) -> None:
        for slot, (job, process) in list(self._running.items()):
            if (status := process.poll()) is None:
                continue
            del self._running[slot]
            self._ended += 1
            if status == 0:
                summary, outcome = directory.read_summary(job.run_dir), "finished"
                if summary["best_score"] is not None:
                    outcome += f", at {formatting.best_figure(summary)}"
            elif self.stop_signal:
                outcome = "was stopped"
            else:
                self.failed.append(job)
                outcome = f"failed: {_cause(job, status)}\n  All its output is in {_output(job)}"
            self._say(f"[{self._ended}/{self._total}] {job.name} {outcome}")

    def _show_progress(self) -> None:
        for job, _ in self._running.values():
            if (job.run_dir / filenames.SUMMARY).exists():
                self._say(
                    f"  {job.name}: {formatting.one_line(directory.read_summary(job.run_dir))}"
                )


def _output(job: Job) -> Path:
    return job.run_dir.with_suffix(".txt")


def _cause(job: Job, status: int) -> str:
    lines = _output(job).read_text(errors="replace").splitlines()
    errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    return errors[-1] if errors and status in (1, 2) else f"its exit status was {status}."
