"""The driver's own work: writing the run directory as the run goes."""

import contextlib
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from distrl.arrays import State
from distrl.errors import InputError, RunError, first_line
from distrl.redaction import scrubbed
from distrl.roles.coordinator.coordinator import Coordinator
from distrl.roles.messages import Assignment, Best, RunStatus
from distrl.roles.weights import Store
from distrl.runtime.driver.callbacks import Callbacks
from distrl.runtime.driver.policy_writer import PolicyWriter, stored_best
from distrl.runtime.driver.summarizer import Summarizer
from distrl.runtime.driver.trackers import Tracker
from distrl.runtime.plan import Plan
from distrl.storage import directory, filenames, files
from distrl.storage.checkpoints.manager import Checkpoint
from distrl.storage.directory import Curve, Summary
from distrl.storage.log import Log
from distrl.storage.metrics import MetricsWriter, read_curve
from distrl.storage.settings import save_settings

SECONDS_BETWEEN_STATUSES = 1.0


class Display(Protocol):
    def show(self, summary: Summary, curve: Curve) -> None:
        """Called with each new summary. The last has a status that is not live."""


class Process(NamedTuple):
    role: str
    index: int  # type: ignore[assignment]
    pid: int
    node: str


class Recorder:
    """A runtime calls `record` whenever `due`, and once more with `final` before it goes."""

    def __init__(
        self,
        plan: Plan,
        path: Path,
        start: Checkpoint,
        display: Display,
        callbacks: Callbacks | None,
    ) -> None:
        self.path, self._plan, self._display = path, plan, display
        self.callbacks = callbacks or Callbacks()
        self.callbacks.on_slow_call = self._name_callback
        self.processes: list[Process] = []
        self.actors = 0
        """Those that are at work."""
        self.stop_request: str | None = None
        """Why the run should stop now: a signal's name, or "callback"."""
        self.restarts: int = max(
            start.run.get("restarts", 0), directory.known(path).get("restarts", 0)
        )
        self._next_restart: int = start.run.get("next_restart", 0)
        save_settings(plan.config, path)
        self.log = Log(path / filenames.LOG)
        for name, value in start.run.get("env_attributes", {}).items():
            if plan.env.attributes is None or name in plan.env.attributes:
                self.callbacks.env_attributes[name] = Assignment(value, 0)
            else:
                self.log.alert(f"on_eval had set {name!r}, which the env no longer has.")
        self._recorded, self._has_scored = time.monotonic(), False
        self._go_to(start)
        self._trackers = [
            Tracker(one, plan.config, path, self.log.alert) for one in plan.config.trackers
        ]

    @property
    def due(self) -> bool:
        return time.monotonic() - self._recorded >= SECONDS_BETWEEN_STATUSES

    def request_stop(self, reason: str) -> None:
        self.stop_request = self.stop_request or reason
        self.callbacks.is_hurried = True

    def next_restart(self) -> int:
        """A restart number that no role has had, for its seeds and its chunks' ids."""
        self._next_restart += 1
        return self._next_restart - 1

    def stored_best(self, store: Store | None = None) -> Best | None:
        return stored_best(self._plan, self.path, store)

    def count_restart(self, cause: str, consequence: str) -> None:
        self.restarts += 1
        self._alert(cause, consequence)

    def warn_unsaved(self, cause: str) -> None:
        """The run ends without the learner's state."""
        steps = self.checkpoint_steps or 0
        self._alert(cause, f"No last checkpoint is made, so a resume starts at {steps:,} steps.")

    def rescaled(self, plan: Plan) -> None:
        """A resumed run will have the new number of actors too."""
        self._plan = plan
        self.log.info("scaling to %d actors", plan.coordinator.actors)
        with self._tolerating():
            save_settings(plan.config, self.path)

    def rewind(self, start: Checkpoint) -> None:
        """Forgets what came after a checkpoint, since every role starts again from it."""
        self._metrics.close()
        self._go_to(start)

    def record(self, status: RunStatus, store: Store, final: bool = False) -> None:
        self._recorded = time.monotonic()
        self._log_news(status)
        metrics = status.metrics + self._summarizer.add(status)
        summary = self._summarizer.summary("running" if status.latest else "starting")
        name = summary["score_metric"]
        self._curve += [(one.env_steps, one.value) for one in metrics if one.name == name]
        for tracker in self._trackers:
            tracker.log(metrics)
        with self._tolerating(not final):
            self._metrics.add(metrics)
        with self._tolerating(not final):
            self._policies.write(status, store, final)
        if not final:
            with self._tolerating():
                self._publish(summary)
        self.callbacks.evaluated(status, store, self._plan, self.path)
        if not final:
            self.callbacks.summarized(summary)
        if self.callbacks.raised is not None:
            self.request_stop("callback")
        elif status.evaluated:
            self._recorded = -math.inf  # Training may be waiting for the answer.

    def require_score(self) -> None:
        """A run that played to its budget, and never saw its metric, has no best policy."""
        metric, latest = self._plan.config.eval.metric, self._summarizer.latest
        is_cut_short = self.stop_request or self.callbacks.has_stopped
        if metric == "score" or self._has_scored or latest.best or is_cut_short:
            return
        if len(read_curve(self.path, f"train/{metric}")):
            self.log.alert(
                f"no evaluated episode gave {metric}, so only the last policy was kept. Train for "
                "longer, or set eval.missing."
            )
        else:
            raise InputError(
                f"eval.metric is {metric}, which no episode's last info has held, so only the last "
                "policy was kept. Give it at each episode's end, or set eval.metric=score."
            )

    def close(self, error: BaseException | None = None) -> None:
        """Writes the last summary."""
        summary = self._summarizer.summary("finished")
        if error is not None:
            summary |= {"status": "failed", "error": scrubbed(str(error)) or type(error).__name__}
            self.log.error("failed", exc_info=error)
        elif self.stop_request and self.stop_request.startswith("SIG"):
            summary |= {"status": "interrupted", "stop_reason": self.stop_request}
        self.log.info(
            "%s after %d steps (%s)", *map(summary.get, ("status", "env_steps", "stop_reason"))
        )
        try:
            with self._tolerating(error is not None):
                self._publish(summary)
        except files.FolderLost:
            if error is None:
                raise
        finally:
            self._metrics.close()
            for tracker in self._trackers:
                tracker.close(summary["status"])
            self.log.close()
        if error is None:
            self.callbacks.summarized(summary)

    def state_dict(self) -> State:
        codec = self._plan.env.recipe.codec.to_json()
        state = {"restarts": self.restarts, "next_restart": self._next_restart, "codec": codec}
        if (data := self._plan.data) is not None:
            state |= {"logs": data.loaded.logs.checksum, "is_offline": self._plan.config.is_offline}
        attributes = {name: one.value for name, one in self.callbacks.env_attributes.items()}
        return state | {"env_attributes": attributes, "info": sorted(self._plan.agent.data.info)}

    def _name_callback(self, name: str) -> None:
        """On another thread, while the driver's own waits for that function of the user's."""
        if self._published["status"] in directory.LIVE:
            with contextlib.suppress(RunError, OSError):
                self._publish(self._published | {"bottleneck": name})

    def _alert(self, cause: str, consequence: str) -> None:
        """The stack that a cause may end with goes only into the log."""
        headline = cause.partition("\n")[0].removesuffix(" It is here:")
        self.log.alert(f"{headline} {consequence}", cause if "\n" in cause else "")

    def _go_to(self, start: Checkpoint) -> None:
        then = Coordinator(self._plan.coordinator, start.coordinator, self.stored_best()).status()
        if start.coordinator is not None:
            self.log.info("going on from the checkpoint at %d steps", then.progress)
        self.checkpoint_steps: int | None = None if start.coordinator is None else then.progress
        self._metrics = MetricsWriter(self.path, then.progress, then.seconds, self.log.alert)
        self._summarizer = Summarizer(self._plan.config, then, _traits(self._plan))
        self._policies = PolicyWriter(self._plan, self.path)
        summary = self._summarizer.summary("starting")
        self._curve = read_curve(self.path, summary["score_metric"])
        self._publish(summary)

    def _log_news(self, status: RunStatus) -> None:
        for notice in status.notices:
            (self.log.alert if notice.is_warning else self.log.info)(notice.text)
        if status.updates and not self._summarizer.latest.updates:
            self.log.info("learning has begun")
        self._has_scored |= status.score is not None and status.score.mean is not None
        if status.best and status.is_best_new and status.best.score.mean is not None:
            score, how = status.best.score.mean, "sampled" if status.best.samples else "greedy"
            self.log.info("best score %.6g, %s, at %d steps", score, how, status.env_steps)
        if status.env_faults:
            self.restarts += status.env_faults.total()
            self.log.info("envs made anew: %d", status.env_faults.total())
            for fault in status.env_faults:
                # Its text may differ each time, so the same place counts as a repeat.
                place = next((one for one in fault.splitlines()[::-1] if ' File "' in one), "")
                where, cause = place.strip().removeprefix("File "), first_line(RunError(fault))
                what = (
                    f"raised at {where}, and was made anew" if place else f"was made anew: {cause}"
                )
                self.log.alert(f"an env {what}.", fault)

    @contextlib.contextmanager
    def _tolerating(self, tolerates: bool = True) -> Iterator[None]:
        """A disk that is full for a while must not cost the run."""
        try:
            yield
        except (RunError, OSError) as error:
            if not tolerates or isinstance(error, files.FolderLost):
                raise
            self.log.alert(str(error))

    def _publish(self, summary: Summary) -> None:
        self._published, summary["restarts"] = summary, self.restarts
        summary["checkpoint_steps"] = self.checkpoint_steps
        summary["actors"] = self.actors
        summary["actors_wanted"] = self._plan.coordinator.actors
        summary["processes"] = [process._asdict() for process in self.processes]
        try:
            files.write_text(self.path / filenames.SUMMARY, json.dumps(summary, indent=2) + "\n")
        finally:
            with contextlib.suppress(OSError):  # Its terminal may have closed.
                self._display.show(summary, self._curve)


def _traits(plan: Plan) -> Summary:
    """What every summary says of the run."""
    traits: Summary = {"stepping": "processes" if plan.env.recipe.in_processes else "serial"}
    if plan.actor.opponents:
        traits["opponent"] = plan.config.saved()["eval"]["opponent"]
    if (data := plan.data) is not None:
        logs: Summary = {"steps": data.split.training.steps, "share": plan.config.data.share or 1.0}
        logs["samples"] = data.loaded.logs.samples()
        traits["logs"] = logs | {"has_env": data.has_env, "checksum": data.loaded.logs.checksum}
    return traits
