"""The driver's own work: writing the run directory as the run goes."""

import json
import logging
import platform
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from distrl import files
from distrl.config import yamltext
from distrl.errors import InputError
from distrl.plan import Plan
from distrl.policy import BEST, LAST, save_policy
from distrl.roles.messages import Snapshot
from distrl.roles.weights import Follower, Store, Weights
from distrl.runs import directory
from distrl.runs.directory import Summary
from distrl.runs.display import Display
from distrl.runs.metrics import MetricsWriter
from distrl.runs.summary import Summarizer
from distrl.runs.wording import Curve

SECONDS_BETWEEN_SNAPSHOTS = 1.0
SECONDS_BETWEEN_LAST_POLICIES = 10.0

Callback = Callable[[Summary], Any]


class Process(NamedTuple):
    role: str
    index: int  # type: ignore[assignment]
    pid: int
    node: str


class Recorder:
    """A runtime calls `record` whenever `due`, and once more with `final` before it goes."""

    def __init__(self, plan: Plan, path: Path, display: Display, callback: Callback | None) -> None:
        self.path, self._plan, self._display, self._callback = path, plan, display, callback
        self.processes: list[Process] = []
        self.stop_request: str | None = None
        """Why the run should stop now: a signal's name, or "callback"."""
        self.log = _open_log(path / directory.LOG)
        files.write_text(path / directory.CONFIG, yamltext.dump(plan.config.saved()))
        self._metrics = MetricsWriter(path)
        self._summarizer = Summarizer(plan.config)
        self._curve: Curve = []
        self._model = plan.agent.model()
        self._follower: Follower | None = None
        self._recorded = time.monotonic()
        self._last_is_due = self._recorded + SECONDS_BETWEEN_LAST_POLICIES
        self._publish(self._summarizer.summary("starting"))

    @property
    def due(self) -> bool:
        return time.monotonic() - self._recorded >= SECONDS_BETWEEN_SNAPSHOTS

    def request_stop(self, reason: str) -> None:
        self.stop_request = self.stop_request or reason

    def record(self, snapshot: Snapshot, store: Store, final: bool = False) -> None:
        self._recorded = time.monotonic()
        if snapshot.updates and not self._summarizer.latest.updates:
            self.log.info("learning has begun")
        self._metrics.add(snapshot.metrics + self._summarizer.add(snapshot))
        summary = self._summarizer.summary("running" if snapshot.latest else "starting")
        for metric in snapshot.metrics:
            if metric.name == summary["score_metric"]:
                self._curve.append((metric.env_steps, metric.value))
        if snapshot.best:
            self._save(BEST, snapshot.best, store)
            self.log.info(
                "best score %.6g, at update %d", snapshot.best_score, snapshot.best.version
            )
        last_is_due = self._recorded >= self._last_is_due
        if snapshot.latest and (final or last_is_due):
            self._save(LAST, snapshot.latest, store)
            # Training scores mix many weights with exploration, so they cannot pick a policy.
            if self._plan.evaluator is None:
                self._save(BEST, snapshot.latest, store)
            # A policy with large dictionaries is saved more seldom.
            took = time.monotonic() - self._recorded
            self._last_is_due = self._recorded + max(SECONDS_BETWEEN_LAST_POLICIES, 50 * took)
        if not final:
            self._publish(summary)
            self._call_back(summary)

    def require_score(self) -> None:
        """A run that played to its budget, and never saw its metric, has no best policy."""
        metric, latest = self._plan.config.eval.metric, self._summarizer.latest
        if metric != "score" and latest.score is None and not self.stop_request:
            raise InputError(
                f"eval.metric is {metric}, which no episode's last info has held, so only the last "
                "policy was kept. Give it at each episode's end, or set eval.metric=score."
            )

    def close(self, error: BaseException | None = None) -> None:
        """Writes the last summary."""
        summary = self._summarizer.summary("finished")
        if error is not None:
            summary |= {"status": "failed", "error": str(error) or type(error).__name__}
            self.log.error("failed", exc_info=error)
        elif self.stop_request and self.stop_request.startswith("SIG"):
            summary |= {"status": "interrupted", "stop_reason": self.stop_request}
        self.log.info(
            "%s after %d steps (%s)", *map(summary.get, ("status", "env_steps", "stop_reason"))
        )
        try:
            self._publish(summary)
        finally:
            self._metrics.close()
            for handler in self.log.handlers:
                handler.close()
        if error is None:
            self._call_back(summary)

    def _save(self, name: str, weights: Weights, store: Store) -> None:
        self._follower = self._follower or Follower(self._model.receive, store)
        self._follower.follow(weights)
        save_policy(self.path / name, self._plan.agent, self._model, self._plan.config.env)

    def _publish(self, summary: Summary) -> None:
        summary["processes"] = [process._asdict() for process in self.processes]
        try:
            files.write_text(self.path / directory.SUMMARY, json.dumps(summary, indent=2) + "\n")
        finally:
            self._display.show(summary, self._curve)

    def _call_back(self, summary: Summary) -> None:
        answer = self._callback(summary) if self._callback else None
        if answer is not None and not answer:
            self.request_stop("callback")


def _open_log(file: Path) -> logging.Logger:
    # A logger of its own, so that runs in one process stay out of each other's logs.
    log = logging.Logger("distrl")
    handler = logging.FileHandler(file, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    log.addHandler(handler)
    packages = ("distrl", "torch", "ray", "gymnasium", "numpy")
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in packages)
    log.info("%s; Python %s on %s", versions, platform.python_version(), platform.platform())
    return log
