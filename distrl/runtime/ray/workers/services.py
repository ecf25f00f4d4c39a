"""The classes of Ray's processes. None imports torch, so the coordinator and shards never do."""

import asyncio
import contextlib
import pickle
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import ray

from distrl.arrays import State
from distrl.replay.flow.control import RolloutReport, TrainJob
from distrl.replay.samples import ShardStatus
from distrl.replay.shard import Shard, ShardSpec
from distrl.roles.coordinator.coordinator import Coordinator, CoordinatorSpec
from distrl.roles.messages import (
    Assignment,
    Best,
    Evaluation,
    EvaluationReport,
    FinalEvaluation,
    RolloutJob,
    RunStatus,
    Stop,
    TrainReport,
)
from distrl.roles.weights import Weights
from distrl.runtime.ray.launch.worker_setup import WorkerSetup
from distrl.runtime.ray.workers.links import Handle, Heartbeat, WorkerId, beating
from distrl.watchdog import Watchdog

LONGEST_WAIT = 2.0
"""Seconds. A caller that got no job by then gets None, and asks again."""
ASKS_PER_SECOND = 100
"""So many actors may ask again in a second. With more of them, each waits longer."""

Job = RolloutJob | TrainJob | Evaluation | FinalEvaluation
Report = RolloutReport | TrainReport | EvaluationReport
Found = TypeVar("Found")


class RoleProcess:
    def enter(self, setup: WorkerSetup) -> tuple[int, str]:
        """The first call to every process. Returns its pid and node."""
        return setup.apply(ray.util.get_node_ip_address(), ray.get)


@dataclass(frozen=True)
class PickledLoop:
    """One of `loops` and its spec. Opening it imports torch and the user's code.

    If Ray opened it, what that raises would be lost in an error of Ray's own.
    """

    contents: bytes

    @staticmethod
    def of(loop: Callable[..., None], spec: Any) -> "PickledLoop":
        return PickledLoop(ray.cloudpickle.dumps((loop, spec)))


class WorkerProcess(RoleProcess):
    def run(
        self,
        pickled: PickledLoop,
        key: WorkerId,
        coordinator: Handle,
        limits: tuple[float | None, float],
        *arguments: Any,
    ) -> None:
        """`limits` are those of its `Watchdog`."""
        with beating(coordinator, key, watchdog := Watchdog(*limits)) as ready:
            with watchdog.working():
                loop, spec = pickle.loads(pickled.contents)
            loop(key, coordinator, watchdog, ready, spec, *arguments)


@dataclass(frozen=True)
class StatusRequest:
    """What the driver sends along when it asks for a status."""

    actors: int
    save: bool = False
    hold_actors: bool = False
    final: bool = False
    answered_steps: int = 0
    env_attributes: dict[str, Assignment] = field(default_factory=dict)


class CoordinatorProcess(RoleProcess):
    """Lets callers wait for their next job, and tells them where the shards are."""

    def __init__(
        self,
        spec: CoordinatorSpec,
        state: State | None,
        env_attributes: dict[str, Assignment] | None = None,
        best: Best | None = None,
    ) -> None:
        self._coordinator = Coordinator(spec, state, best)
        self._coordinator.answer(0, env_attributes or {})
        self._changed, self._shards_changed = asyncio.Event(), asyncio.Event()
        self._line: OrderedDict[WorkerId, asyncio.Future[Job | Stop]] = OrderedDict()
        """The actors that wait for a job. Only the first is tried, since all get one answer."""
        self._actors = spec.actors
        self._shards: list[Handle] = [None] * spec.shards
        self._heard: dict[WorkerId, Heartbeat] = {}
        self._dismissed: set[WorkerId] = set()
        """A killed process may have calls under way, which must not count."""

    async def next_job(self, key: WorkerId, report: Report | None) -> Job | Stop | None:
        await self.report(key, report)
        if key[0] == "actor":
            return self._job_for(key) or await self._wait_in_line(key)
        job = await self._wait_for(lambda: self._job_for(key), self._changed)
        if key[0] == "learner":
            self._announce()
        return job

    async def start(self, report: TrainReport) -> None:
        self._coordinator.start(report)
        self._announce()

    async def published(self, weights: Weights) -> None:
        self._coordinator.published(weights)

    async def finish_learning(self, report: TrainReport) -> None:
        self._coordinator.finish_learning(report)
        self._announce()

    async def report(self, key: WorkerId, report: Report | None) -> None:
        if report is None or key in self._dismissed:
            return
        match report:
            case RolloutReport():
                self._coordinator.finish_rollout(report)
            case TrainReport():
                self._coordinator.finish_train_job(report)
            case EvaluationReport():
                self._coordinator.finish_evaluation(report)
        self._announce()

    async def beat(self, key: WorkerId, beat: Heartbeat) -> None:
        known = self._heard.get(key, beat)
        self._heard[key] = Heartbeat(known.is_ready or beat.is_ready, known.trouble or beat.trouble)

    async def dismiss(self, key: WorkerId) -> None:
        self._dismissed.add(key)
        match key:
            case "actor", index, _:
                self._coordinator.leave(index)
                self._serve(key)
            case "evaluator", _, _:
                self._coordinator.cancel_evaluation()
            case "replay", index, _:
                self._shards[index] = None
        self._announce()

    async def offer_shard(self, handle: Handle, status: ShardStatus) -> None:
        if ("replay", status.shard, status.restart) not in self._dismissed:
            self._shards[status.shard] = handle
            self._coordinator.shard_restored(status)
            self._shards_changed.set()
            self._announce()

    async def learner_has_started(self) -> bool | None:
        """True also if the run stops first."""
        run = self._coordinator
        return await self._wait_for(
            lambda: bool(run.has_weights or run.stop_reason) or None, self._changed
        )

    async def count_shards(self) -> tuple[int, int]:
        """All of them, and those that actors fill."""
        return len(self._shards), self._coordinator.flow.spec.replay_shards

    async def find_shard(self, index: int) -> Handle | Stop | None:
        return await self._wait_for(
            lambda: self._shards[index] or (Stop.STOP if self._coordinator.stop_reason else None),
            self._shards_changed,
        )

    async def stop(self, reason: str, hurried: bool = True) -> None:
        self._coordinator.stop(reason, hurried)
        self._announce()

    async def is_stopping(self, hurried: bool) -> bool:
        """With `hurried`: so that even an evaluation should be dropped."""
        return self._coordinator.hurried if hurried else bool(self._coordinator.stop_reason)

    async def status(self, request: StatusRequest) -> tuple[RunStatus, dict[WorkerId, Heartbeat]]:
        """Also gives the workers that were heard from since the last one."""
        self._coordinator.scale(request.actors)
        if request.actors < self._actors:
            for key in [key for key in self._line if key[1] >= request.actors]:
                self._serve(key)
        self._actors = request.actors
        if request.save:
            self._coordinator.ask_to_save()
        self._coordinator.answer(request.answered_steps, request.env_attributes)
        self._coordinator.holds_actors = request.hold_actors
        status, heard, self._heard = self._coordinator.status(request.final), self._heard, {}
        self._announce()
        return status, heard

    def _job_for(self, key: WorkerId) -> Job | Stop | None:
        role, index, _ = key
        if key in self._dismissed:
            return Stop.STOP
        if role == "actor":
            return self._coordinator.next_rollout(index)
        coordinator = self._coordinator
        return coordinator.next_train_job() if role == "learner" else coordinator.next_evaluation()

    async def _wait_in_line(self, key: WorkerId) -> Job | Stop | None:
        turn: asyncio.Future[Job | Stop] = asyncio.get_running_loop().create_future()
        self._line[key] = turn
        await asyncio.wait([turn], timeout=max(LONGEST_WAIT, len(self._line) / ASKS_PER_SECOND))
        self._line.pop(key, None)
        return turn.result() if turn.done() else None

    def _serve(self, key: WorkerId) -> bool:
        if key not in self._line or (job := self._job_for(key)) is None:
            return False
        self._line.pop(key).set_result(job)
        return True

    async def _wait_for(
        self, find: Callable[[], Found | None], changed: asyncio.Event
    ) -> Found | None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LONGEST_WAIT):
                while (found := find()) is None:
                    changed.clear()
                    await changed.wait()
                return found
        return None

    def _announce(self) -> None:
        while self._line and self._serve(next(iter(self._line))):
            pass
        self._changed.set()
        if self._coordinator.stop_reason:
            self._shards_changed.set()


class ShardProcess(RoleProcess):
    def start(self, spec: ShardSpec) -> None:
        self._shard = Shard(spec)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._shard, method)(*arguments)
