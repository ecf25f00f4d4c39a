"""Supervising one group of roles: replacing those that fail, and ending them.

The learner and the coordinator cannot be replaced alone, since versions and counters would go
backwards. When one fails the group ends, and the next starts from the last checkpoint.
"""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

import ray
from ray.exceptions import RayError

from distrl.errors import DistrlError, UserCodeError
from distrl.roles.messages import RunStatus
from distrl.runtime import scaling
from distrl.runtime.driver.recorder import Recorder
from distrl.runtime.driver.saver import Saver
from distrl.runtime.plan import Plan, scaled
from distrl.runtime.ray.launch.deployments import Deployment
from distrl.runtime.ray.supervise.budget import RestartBudget
from distrl.runtime.ray.supervise.restores import Restores, call_shard
from distrl.runtime.ray.supervise.worker import Worker, first_cause
from distrl.runtime.ray.supervise.worker_group import WorkerGroup
from distrl.runtime.ray.workers.links import SECONDS_TO_ANSWER, Heartbeat, ObjectStore, WorkerId
from distrl.runtime.ray.workers.services import StatusRequest
from distrl.storage.checkpoints.manager import Checkpoint
from distrl.watchdog import SECONDS_TO_MAKE

SECONDS_TO_CLOSE = 5.0
"""For actors to send their steps and close their envs, when the run is cut short."""
SECONDS_FOR_LAST_ANSWER = 20.0
"""Of a shard's silence, after which a run that is cut short saves without it."""
SILENCE_BEYOND_STEP = 20.0
"""A step that holds the GIL silences its process, so that has the step's limit and this more."""
PLAYERS = ("actor", "evaluator")


class Rollback(Exception):
    """The learner or the coordinator is lost."""

    def __init__(self, name: str, cause: str) -> None:
        self.name, self.cause = name, cause


class Supervisor:
    def __init__(
        self,
        plan: Plan,
        recorder: Recorder,
        budget: RestartBudget,
        deployment: Deployment,
        start: Checkpoint,
    ) -> None:
        self.plan, self._recorder, self._budget, self._deployment = (
            plan,
            recorder,
            budget,
            deployment,
        )
        self._group = group = WorkerGroup(
            plan, recorder, deployment, start.learner, start.coordinator
        )
        self._saver = Saver(plan, recorder, start, functools.partial(call_shard, group), True)
        self._restores, self._store = Restores(group, self._saver), ObjectStore()
        self._latest, self._polled, self._is_ending = RunStatus(), time.monotonic(), False
        self._fill_places()
        group.list_processes()

    def run(self) -> Rollback | None:
        """Returns when the run is over and saved, or has had a rollback. Raises if it fails."""
        try:
            self._supervise()
            self._save_last()
        except Rollback as rollback:
            self._let_players_close()
            return rollback
        except KeyboardInterrupt:
            raise
        except BaseException:
            with contextlib.suppress(Rollback, DistrlError):
                self._wind_down("failure")
                self._save_last()
            raise
        finally:
            for worker in self._group:
                ray.kill(worker.handle)
            self._saver.close()
        return None

    def _supervise(self) -> None:
        while not self._recorder.stop_request:
            if self._recorder.callbacks.has_stopped:
                self._group.coordinator.handle.stop.remote("callback", hurried=False)
            self._watch()
            is_idle = not self._working()
            if is_idle or self._recorder.due:
                self._poll()
            if is_idle and not self._working():
                return
        self._wind_down(self._recorder.stop_request)

    def _wind_down(self, reason: str) -> None:
        """Tells the roles to stop, and waits a little for players and longer for the others."""
        self._is_ending, started = True, time.monotonic()
        group, log = self._group, self._recorder.log
        group.coordinator.handle.stop.remote(reason)
        shards = [shard for shard in group.of_role("replay") if shard.is_ready]
        for shard in shards:
            shard.call = shard.call or shard.handle.call.remote("status")
        while True:
            waited = time.monotonic() - started
            shards = [shard for shard in shards if shard.call is not None]
            for shard in shards:
                if waited + shard.silence > SECONDS_FOR_LAST_ANSWER:  # The learner waits for it.
                    log.alert(f"{shard.name} does not answer, so its newest steps are not saved.")
                    shard.call = None
                    group.remove(shard)
            working = [worker for worker in self._working() if not worker.entering]
            learns = group.learner in working and self._latest.latest is not None
            if learns and waited > SECONDS_TO_ANSWER:
                self._recorder.warn_unsaved(
                    f"the learner has not ended its call in {waited:.0f} s."
                )
                return
            if not (learns or shards) and (not working or waited > SECONDS_TO_CLOSE):
                return
            # A signal may have hit an env's child too. That is no reason not to save.
            with contextlib.suppress(DistrlError):
                self._watch()

    def _let_players_close(self) -> None:
        self._group.coordinator.handle.stop.remote("rollback")
        if calls := [one.call for one in self._working() if one.role in PLAYERS and one.is_ready]:
            ray.wait(calls, num_returns=len(calls), timeout=SECONDS_TO_CLOSE)

    def _save_last(self) -> None:
        if self._group.coordinator.entering is None:
            request = StatusRequest(self.plan.coordinator.actors, final=True)
            status, _ = self._ask_coordinator("status", request)
            with self._using_weights():
                try:
                    self._recorder.record(status, self._store, final=True)
                finally:
                    self._saver.finish(status.saved, self._store)

    def _working(self) -> list[Worker]:
        """The workers whose loops have not ended."""
        return [one for one in self._group if one.call is not None and one.role != "replay"]

    def _watch(self) -> None:
        """Waits a moment for a process to start, end, answer or fail."""
        calls = {call: one for one in self._group if (call := one.entering or one.call) is not None}
        for call in ray.wait(list(calls), timeout=0.05 if self._restores.under_way else 0.2)[0]:
            if self._recorder.stop_request and not self._is_ending:
                return
            worker = calls[call]
            try:
                result = ray.get(call)
            except RayError as error:
                self._failed(worker, error)
                continue
            if worker.entering is None:
                worker.call, worker.silence = None, 0.0
            else:
                self._group.started(worker, *result)
        if not self._is_ending:
            self._restores.tend()

    def _poll(self) -> None:
        """The driver's work of each second."""
        group, saver = self._group, self._saver
        scaling.serve(self._recorder.path, self._scale)
        group.check_starts(self._latest.env_steps > 0)
        if group.coordinator.entering is not None:
            return
        retired = [one for one in group.of_role("actor") if not one.call]
        request = StatusRequest(
            self.plan.coordinator.actors,
            saver.takes_checkpoint(),
            saver.is_behind(self._latest.shards),
            answered_steps=self._recorder.callbacks.answered_steps,
            env_attributes=self._recorder.callbacks.env_attributes,
        )
        self._latest, heard = self._ask_coordinator("status", request)
        with self._using_weights():
            self._recorder.record(self._latest, self._store)
            saver.follow(self._latest, self._store)
        self._check_heartbeats(heard)
        for worker in () if self._latest.stop_reason else retired:
            group.remove(worker)
        self._fill_places()
        group.list_processes()

    def _scale(self, actors: int) -> None:
        self.plan = scaled(self.plan, actors)
        self._recorder.rescaled(self.plan)

    def _fill_places(self) -> None:
        group, latest = self._group, self._latest
        group.fit_actors(0 if latest.stop_reason else self.plan.coordinator.actors)
        if self.plan.has_evaluator_process and not group.get("evaluator", 0):
            group.start("evaluator", 0)

    def _ask_coordinator(self, method: str, *arguments: Any) -> Any:
        try:
            call = getattr(self._group.coordinator.handle, method).remote(*arguments)
            return ray.get(call, timeout=SECONDS_TO_ANSWER)
        except RayError as error:
            raise self._lost(self._group.coordinator, error) from None

    @contextlib.contextmanager
    def _using_weights(self) -> Iterator[None]:
        """They are the learner's objects, and die with it."""
        try:
            yield
        except RayError as error:
            raise self._lost(self._group.learner, error) from None

    def _lost(self, worker: Worker, error: RayError) -> Exception:
        self._log_failure(worker, error)
        return worker.failure(error) or Rollback(worker.name, worker.death(first_cause(error)))

    def _failed(self, worker: Worker, error: RayError) -> None:
        group, cause, worker.call, worker.entering = self._group, first_cause(error), None, None
        if isinstance(cause, RayError) and cause is not error:
            # It has only met another's death. The coordinator's or the learner's goes first.
            self._ask_coordinator("count_shards")
            if group.learner.call and ray.wait([group.learner.call], timeout=2)[0]:
                with self._using_weights():
                    ray.get(group.learner.call)
        if worker in (group.learner, group.coordinator):
            raise self._lost(worker, error)
        self._log_failure(worker, error)
        failure = worker.failure(error)
        # Making an env may fail while the one that was killed still holds its port or device.
        if failure and not (isinstance(failure, UserCodeError) and worker.restart != group.restart):
            raise failure
        self._replace(worker, str(failure) if failure else worker.death(cause))

    def _check_heartbeats(self, heard: dict[WorkerId, Heartbeat]) -> None:
        elapsed, self._polled = min(2.0, time.monotonic() - self._polled), time.monotonic()
        for worker in self._group:
            if beat := heard.get(worker.key):
                worker.is_ready, worker.silence = worker.is_ready or beat.is_ready, 0.0
            elif worker.role == "replay" and worker.call is None:
                worker.call = worker.handle.call.remote("status")
            elif worker.call is not None and not worker.entering:
                worker.silence += elapsed
            if beat and beat.trouble:
                self._replace(worker, f"in {worker.name}, {beat.trouble}")
            elif worker.silence > self._longest_silence(worker):
                self._replace(worker, worker.death(ray.exceptions.GetTimeoutError()))

    def _longest_silence(self, worker: Worker) -> float:
        """Until it is ready, an import or the making of an env may hold the GIL."""
        if worker.role not in PLAYERS:
            return SECONDS_TO_ANSWER + (0 if worker.is_ready else SECONDS_TO_MAKE)
        step = self.plan.config.env.step_timeout_seconds or float("inf")
        return step + SILENCE_BEYOND_STEP + (0 if worker.is_ready else SECONDS_TO_MAKE)

    def _replace(self, worker: Worker, cause: str) -> None:
        if worker is self._group.learner:
            raise Rollback(worker.name, cause)
        self._group.remove(worker)
        if self._is_ending:
            return
        if worker.role == "replay" and not self._restores.first_is_done:
            raise Rollback(worker.name, cause)
        self._budget.spend(worker.name, cause)
        self._recorder.count_restart(cause, "It is being replaced.")
        self._group.start(worker.role, worker.index)

    def _log_failure(self, worker: Worker, error: RayError) -> None:
        output = worker.last_output(self._deployment.logs)
        self._recorder.log.error("a call to %s failed:\n%s\n%s", worker.name, error, output)
