"""The classes of Ray's processes. None imports torch, so the coordinator and shards never do."""

import asyncio
import contextlib
import gc
import os
import socket
from collections.abc import Callable
from typing import Any, TypeVar

import psutil

from distrl.arrays import Array
from distrl.errors import DistrlError, RunError
from distrl.replay.chunk import Chunk
from distrl.replay.samples import PriorityUpdate, Sample, ShardStatus
from distrl.replay.shard import Shard, ShardSpec
from distrl.roles.coordinator import Coordinator, CoordinatorSpec
from distrl.roles.messages import (
    Evaluation,
    EvaluationReport,
    Lesson,
    LessonReport,
    Snapshot,
    Stop,
    Turn,
    TurnReport,
)

LONGEST_WAIT = 2.0
"""Seconds. A caller that got no job by then gets None, and asks again."""

Job = TypeVar("Job")


class RoleProcess:
    def enter(self, environment: dict[str, str | None], niceness: int) -> tuple[int, str]:
        """The first call to every process. Returns its pid and node."""
        # Collecting garbage at the usual rate takes a sixth of the time of importing torch.
        gc.set_threshold(50_000)
        for name, value in environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        # On Linux each thread has its own niceness.
        for thread in [0, *(thread.id for thread in psutil.Process().threads() if psutil.LINUX)]:
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, thread, niceness)
        return os.getpid(), socket.gethostname()


class WorkerProcess(RoleProcess):
    def run(self, loop: Callable[..., None], *arguments: Any) -> None:
        """`loop` is one of `ray_workers`. Receiving it is what imports torch."""
        loop(*arguments)


class CoordinatorProcess(RoleProcess):
    """Lets callers wait for their next job."""

    def __init__(self, spec: CoordinatorSpec) -> None:
        self._coordinator = Coordinator(spec)
        self._changed = asyncio.Event()
        self._failure: DistrlError | None = None

    async def next_turn(
        self, actor: int, report: TurnReport | EvaluationReport | None
    ) -> Turn | Evaluation | Stop | None:
        await self.report(report)
        return await self._wait_for(lambda: self._coordinator.next_turn(actor))

    async def next_lesson(self) -> Lesson | Stop | None:
        lesson = await self._wait_for(self._coordinator.next_lesson)
        self._announce()
        return lesson

    async def next_evaluation(self, report: EvaluationReport | None) -> Evaluation | Stop | None:
        await self.report(report)
        return await self._wait_for(self._coordinator.next_evaluation)

    async def start(self, report: LessonReport) -> None:
        self._coordinator.start(report)
        self._announce()

    async def finish_learning(self, report: LessonReport) -> None:
        self._coordinator.finish_learning(report)
        self._announce()

    async def report(self, report: TurnReport | LessonReport | EvaluationReport | None) -> None:
        match report:
            case TurnReport():
                self._coordinator.finish_turn(report)
            case LessonReport():
                self._coordinator.finish_lesson(report)
            case EvaluationReport():
                self._coordinator.finish_evaluation(report)
            case None:
                return
        self._announce()

    async def fail(self, message: str) -> None:
        """For a process that cannot raise, because its main thread is stuck."""
        self._failure = self._failure or RunError(message)

    async def stop(self, reason: str) -> None:
        self._coordinator.stop(reason)
        self._announce()

    async def is_stopping(self, hurried: bool) -> bool:
        """With `hurried`: so that even an evaluation should be dropped."""
        return self._coordinator.hurried if hurried else bool(self._coordinator.stop_reason)

    async def snapshot(self) -> tuple[Snapshot, DistrlError | None]:
        snapshot = self._coordinator.snapshot()
        self._announce()
        return snapshot, self._failure

    async def _wait_for(self, next_job: Callable[[], Job | None]) -> Job | None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LONGEST_WAIT):
                while (job := next_job()) is None:
                    await self._changed.wait()
                return job
        return None

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


class ShardProcess(RoleProcess):
    def start(self, spec: ShardSpec) -> None:
        self._shard = Shard(spec)

    def insert(self, chunk: Chunk, priorities: Array) -> ShardStatus:
        return self._shard.insert(chunk, priorities)

    def sample(self, count: int, updates: list[PriorityUpdate]) -> Sample:
        return self._shard.sample(count, updates)
