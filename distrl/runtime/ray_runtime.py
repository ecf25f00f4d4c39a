"""Every role in a process of its own. The driver starts them, watches them and records."""

import contextlib
import dataclasses
import os
import socket
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distrl.errors import DistrlError, InputError, RunError
from distrl.plan import Plan
from distrl.runs.recorder import Process, Recorder
from distrl.runtime import ray_start

ray = ray_start.import_ray()

from distrl.runtime import ray_services, ray_workers  # noqa: E402

SECONDS_TO_START = 120.0
"""For the next process to come up."""
SECONDS_TO_ANSWER = 30.0
SECONDS_TO_STOP = 8.0
"""For roles to close their envs, when the run is interrupted or has failed."""
NICENESS = {"learner": 0, "coordinator": 5, "replay": 5, "actor": 10, "evaluator": 15}
"""When cores are short the learner goes first, since the others wait for it."""


def run(plan: Plan, recorder: Recorder) -> None:
    _check_sendable(plan)
    recorder.processes = [Process("driver", 0, os.getpid(), socket.gethostname())]
    # Weights are held by each role and in flight, and samples while two lessons overlap.
    store_bytes = 2**28 + 12 * plan.footprint.nbytes + 4 * (plan.call_bytes + plan.dictionary_bytes)
    kind, _, index = plan.learner.device.partition(":")
    gpu = int(index or 0) if kind == "cuda" else None
    # Ray shows the learner its GPU alone, as the first.
    plan = dataclasses.replace(plan, learner=dataclasses.replace(plan.learner, device=kind))
    with ray_start.private_ray(plan.processes, gpu, store_bytes) as logs:
        team = Team(plan, recorder, logs)
        try:
            team.supervise()
        except KeyboardInterrupt:
            team.record_last()
            raise
        except BaseException:
            team.wind_down()
            team.record_last()
            raise
        team.record(final=True)


@dataclass
class Member:
    role: str
    index: int
    handle: Any
    whereabouts: Any
    """The call that gives its pid and node, until it has."""
    pid: int | None = None

    @property
    def name(self) -> str:
        numbered = {"actor": f"actor {self.index}", "replay": f"replay shard {self.index}"}
        return numbered.get(self.role, f"the {self.role}")


class Team:
    def __init__(self, plan: Plan, recorder: Recorder, logs: Path) -> None:
        self._recorder, self._logs = recorder, logs
        self._store = ray_workers.ObjectStore()
        self._members: list[Member] = []
        self._calls: dict[Any, Member] = {}
        """The calls that have to end for the run to be over."""
        self._last_start = time.monotonic()

        gpus = plan.config.learner.gpu_fraction if plan.learner.device != "cpu" else 0
        learner = self._spawn("learner", 0, ray_services.WorkerProcess, num_gpus=gpus)
        self._coordinator = coordinator = self._spawn(
            "coordinator",
            0,
            ray_services.CoordinatorProcess,
            plan.coordinator,
            max_concurrency=2**16,
        ).handle
        shards = []
        for index in range(plan.coordinator.shards):
            shard = self._spawn("replay", index, ray_services.ShardProcess)
            self._calls[shard.handle.start.remote(plan.shard(index, recorder.path))] = shard
            shards.append(shard.handle)
        call = learner.handle.run.remote(ray_workers.learn, plan.learner, coordinator, shards)
        self._calls[call] = learner
        evaluation = plan.evaluator if plan.coordinator.actor_evaluates else None
        for index in range(plan.coordinator.actors):
            actor = self._spawn("actor", index, ray_services.WorkerProcess)
            call = actor.handle.run.remote(
                ray_workers.act, plan.actor, index, evaluation, coordinator, shards
            )
            self._calls[call] = actor
        self._evaluator_to_start = plan.evaluator if plan.has_evaluator_process else None

    def supervise(self) -> None:
        """Returns when the run is over. Raises if a role fails."""
        while self._calls and not self._recorder.stop_request:
            ended, _ = ray.wait(list(self._calls), timeout=0.2)
            if self._recorder.stop_request:
                break  # The signal may have hit an env's child too. That is no failure.
            self._note_starts()
            for call in ended:
                self._result(call, self._calls.pop(call))
            if not self._calls:
                self._start_evaluator()
            if self._recorder.due:
                self.record()
        if self._calls:
            self.wind_down()

    def wind_down(self) -> None:
        """Tells the roles to stop, and gives them a little time for it."""
        self._coordinator.stop.remote(self._recorder.stop_request or "failure")
        if self._calls:
            ray.wait(list(self._calls), num_returns=len(self._calls), timeout=SECONDS_TO_STOP)

    def record(self, final: bool = False) -> None:
        member = next(member for member in self._members if member.role == "coordinator")
        if member.pid is None and not final:
            return
        snapshot, failure = self._result(self._coordinator.snapshot.remote(), member)
        try:
            self._recorder.record(snapshot, self._store, final)
        except ray.exceptions.RayError as error:
            raise self._explain(error, self._members[0]) from None
        if final:
            return
        if failure is not None:
            raise failure
        if snapshot.env_steps:
            self._start_evaluator()

    def record_last(self) -> None:
        """Saves what can still be had."""
        with contextlib.suppress(DistrlError):
            self.record(final=True)

    def _start_evaluator(self) -> None:
        """It starts last, since it would only take CPU time from the start of the others."""
        if (spec := self._evaluator_to_start) is not None:
            self._evaluator_to_start, self._last_start = None, time.monotonic()
            evaluator = self._spawn("evaluator", 0, ray_services.WorkerProcess)
            self._calls[
                evaluator.handle.run.remote(ray_workers.evaluate, spec, self._coordinator)
            ] = evaluator

    def _spawn(self, role: str, index: int, kind: type, *arguments: Any, **options: Any) -> Member:
        handle = ray.remote(kind).options(num_cpus=1, **options).remote(*arguments)
        self._members.append(
            Member(
                role,
                index,
                handle,
                handle.enter.remote(ray_start.usual_environment(), NICENESS[role]),
            )
        )
        return self._members[-1]

    def _note_starts(self) -> None:
        starting = {member.whereabouts: member for member in self._members if member.pid is None}
        if not starting:
            return
        for call in ray.wait(list(starting), num_returns=len(starting), timeout=0)[0]:
            member = starting[call]
            pid, node = self._result(call, member)
            member.pid, self._last_start = pid, time.monotonic()
            self._recorder.processes.append(Process(member.role, member.index, pid, node))
            self._recorder.log.info("%s is process %d on %s", member.name, pid, node)
        if time.monotonic() - self._last_start > SECONDS_TO_START:
            raise RunError(
                f"{next(iter(starting.values())).name} has not started in two minutes. "
                "Is the machine overloaded? Lower actors.count, or set runtime=inline."
            )

    def _result(self, call: Any, member: Member) -> Any:
        try:
            return ray.get(call, timeout=SECONDS_TO_ANSWER)
        except ray.exceptions.RayError as error:
            raise self._explain(error, member) from None

    def _explain(self, error: BaseException, member: Member) -> DistrlError:
        """The first cause, in words, and not its echo in the roles that depend on it."""
        self._recorder.log.error("a call to %s failed:\n%s", member.name, error)
        while isinstance(error, ray.exceptions.RayTaskError):
            error = error.cause
        if isinstance(error, DistrlError):
            return error
        if isinstance(error, ray.exceptions.GetTimeoutError):
            return RunError(f"{member.name} has not answered for {SECONDS_TO_ANSWER:.0f} s.")
        if not isinstance(error, ray.exceptions.RayError):
            return RunError(f"{member.name} failed: {type(error).__name__}: {error}")
        if isinstance(error, ray.exceptions.ObjectLostError):
            member = self._members[0]  # Objects are weights, and die with the learner.
        culprit = getattr(error, "actor_id", None)
        member = next(
            (one for one in self._members if one.handle._actor_id.hex() == culprit), member
        )
        if isinstance(error, ray.exceptions.OutOfMemoryError):
            return RunError(
                f"{member.name} ran out of memory. Lower replay.capacity or actors.count."
            )
        for log in self._logs.glob(f"worker-*-{member.pid}.err"):
            self._recorder.log.error(
                "its last output:\n%s", log.read_text(errors="replace")[-8000:]
            )
        return RunError(
            f"{member.name} (process {member.pid}) died: it was killed, crashed, or ran out of "
            "memory. Its last output is in train.log."
        )


def _check_sendable(plan: Plan) -> None:
    try:
        ray.cloudpickle.dumps(plan.actor)
    except Exception as error:
        raise InputError(
            f"the env's class or factory cannot be sent to the actors: {error}. Create that object "
            "inside it, move it to a file (env.id=file.py:Class), or set runtime=inline."
        ) from None
