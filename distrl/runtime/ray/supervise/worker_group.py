"""A run's processes: starting and removing them, and keeping the list that the user sees."""

import math
import os
from collections.abc import Iterator
from typing import Any

import ray

from distrl.arrays import State
from distrl.errors import RunError
from distrl.runtime.driver.recorder import Process, Recorder
from distrl.runtime.plan import Plan
from distrl.runtime.ray.launch.deployments import Deployment
from distrl.runtime.ray.supervise.worker import Worker
from distrl.runtime.ray.workers import loops, services
from distrl.runtime.ray.workers.links import ObjectStore
from distrl.runtime.ray.workers.services import PickledLoop

SECONDS_TO_MENTION_WAITING = 15.0
LEAST_PATIENCE = 60.0
"""Seconds. A step or update has as long as an env's step, and at least this."""


class WorkerGroup:
    def __init__(
        self,
        plan: Plan,
        recorder: Recorder,
        deployment: Deployment,
        learner: State | None,
        counts: State | None,
    ) -> None:
        """`learner` and `counts` are the first states of the learner and the coordinator."""
        self._plan, self._recorder, self._deployment = plan, recorder, deployment
        self.restart = recorder.next_restart()
        self._workers: dict[tuple[str, int], Worker] = {}
        self._started: set[tuple[str, int]] = set()
        self._mentioned_waiting = 0
        self.learner = self._spawn("learner", 0, self.restart, services.WorkerProcess)
        self.coordinator = self._spawn(
            "coordinator",
            0,
            self.restart,
            services.CoordinatorProcess,
            plan.coordinator,
            counts,
            recorder.callbacks.env_attributes,
            recorder.stored_best(ObjectStore()),
        )
        for index in range(plan.coordinator.shards):
            self.start("replay", index)
        self._set_to_work(self.learner, loops.learn, plan.learner, [learner])

    def __iter__(self) -> Iterator[Worker]:
        return iter(list(self._workers.values()))

    def get(self, role: str, index: int) -> Worker | None:
        return self._workers.get((role, index))

    def of_role(self, role: str) -> list[Worker]:
        return [worker for worker in self if worker.role == role]

    def start(self, role: str, index: int) -> None:
        """A shard, an actor or the evaluator. Any but the first in its place is a restart."""
        plan, is_restart = self._plan, (role, index) in self._started
        restart = self._recorder.next_restart() if is_restart else self.restart
        self._started.add((role, index))
        if role == "replay":
            shard = self._spawn(role, index, restart, services.ShardProcess)
            shard.call = shard.handle.start.remote(plan.shard(index, self._recorder.path, restart))
            return
        worker = self._spawn(role, index, restart, services.WorkerProcess)
        if role == "evaluator":
            self._set_to_work(worker, loops.evaluate, plan.evaluator)
        else:
            evaluation = plan.evaluator if plan.coordinator.actor_evaluates else None
            self._set_to_work(worker, loops.act, plan.actor, evaluation)

    def started(self, worker: Worker, pid: int, node: str) -> None:
        worker.entering, worker.pid, worker.node = None, pid, node
        self._recorder.log.info("%s is process %d on %s", worker.name, pid, node)
        self.list_processes()

    def remove(self, worker: Worker) -> None:
        ray.kill(worker.handle)
        self.coordinator.handle.dismiss.remote(worker.key)
        del self._workers[worker.role, worker.index]
        self.list_processes()

    def fit_actors(self, wanted: int) -> None:
        """Starts those that are missing, and gives up waiting for those that are not wanted."""
        actors = self.of_role("actor")
        for worker in actors:
            if worker.entering and worker.index >= wanted:
                self.remove(worker)
        if not (self._deployment.learner_goes_first and self.learner.entering):
            room = self._deployment.starts_at_once - sum(not worker.is_ready for worker in actors)
            vacant = [index for index in range(wanted) if not self.get("actor", index)]
            for index in vacant[: max(0, room)]:
                self.start("actor", index)

    def check_starts(self, has_stepped: bool) -> None:
        """Actors may wait for room for as long as it takes, once any of them has had some."""
        actors = self.of_role("actor")
        may_wait = has_stepped or not all(worker.entering for worker in actors)
        for worker in self:
            is_late = worker.entering and worker.waited > self._deployment.seconds_to_start
            if is_late and not (worker.role == "actor" and may_wait):
                raise RunError(
                    f"{worker.name} has not started in {self._deployment.seconds_to_start:g} s. "
                    + self._deployment.why_waiting(
                        self._options(worker.role), self._has_room_for([worker])
                    )
                )
        late = [one for one in actors if one.entering and one.waited > SECONDS_TO_MENTION_WAITING]
        if len(late) > self._mentioned_waiting:
            some = f"{len(late)} of {len(actors)} actors"
            if self._has_room_for(late):
                self._recorder.log.info("%s have not started yet", some)
            else:
                self._recorder.log.alert(f"{some} wait for room. Each joins when there is some.")
        self._mentioned_waiting = len(late)

    def _has_room_for(self, workers: list[Worker]) -> bool:
        """Beside those that have started."""
        roles = [one.role for one in self if one in workers or not one.entering]
        options = {role: self._options(role) for role in set(roles)}
        return self._deployment.has_room([options[role] for role in roles])

    def list_processes(self) -> None:
        recorder = self._recorder
        recorder.processes = [
            Process("driver", 0, os.getpid(), self._deployment.node),
            *(Process(one.role, one.index, one.pid, one.node) for one in self if one.pid),
        ]
        recorder.actors = sum(worker.is_ready for worker in self.of_role("actor"))

    def _set_to_work(self, worker: Worker, loop: Any, spec: Any, *arguments: Any) -> None:
        step = self._plan.config.env.step_timeout_seconds
        limits = step, max(LEAST_PATIENCE, step or math.inf)
        worker.call = worker.handle.run.remote(
            PickledLoop.of(loop, spec), worker.key, self.coordinator.handle, limits, *arguments
        )

    def _spawn(self, role: str, index: int, restart: int, kind: type, *arguments: Any) -> Worker:
        handle: Any = ray.remote(kind).options(**self._options(role)).remote(*arguments)
        entering = handle.enter.remote(self._deployment.setup)
        self._workers[role, index] = Worker(
            role, index, restart, handle, entering, self._plan.hardware.is_cluster
        )
        return self._workers[role, index]

    def _options(self, role: str) -> dict[str, Any]:
        options = self._deployment.options(role, self._plan)
        if role == "coordinator":
            options["max_concurrency"] = 2**16
        return options
