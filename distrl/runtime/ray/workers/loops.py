"""What the actors, the evaluator and the learner do on Ray: loop over their jobs."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import cast

import ray
import torch

from distrl.arrays import State
from distrl.envs.stepping.batch import EnvBatch
from distrl.handlers import pass_on
from distrl.replay.flow.control import RolloutReport
from distrl.roles.actor import ActorSpec
from distrl.roles.evaluator import Evaluator, EvaluatorSpec
from distrl.roles.evaluators import evaluator_for
from distrl.roles.learner.learner import Learner
from distrl.roles.learner.loader import Prefetched
from distrl.roles.learner.placement import LearnerSpec
from distrl.roles.messages import EvaluationReport, Interrupted, RolloutJob, Stop
from distrl.runtime import signals
from distrl.runtime.ray.workers.links import (
    Handle,
    ObjectStore,
    Shards,
    StopFlag,
    WorkerId,
)
from distrl.watchdog import Watchdog

Ready = Callable[[], None]


def act(
    key: WorkerId,
    coordinator: Handle,
    watchdog: Watchdog,
    ready: Ready,
    spec: ActorSpec,
    evaluation: EvaluatorSpec | None,
) -> None:
    """With `evaluation`, it also evaluates, on the same env."""
    _host_envs(spec.device, coordinator)
    (_, index, restart), store, shards = key, ObjectStore(), Shards(coordinator)
    with watchdog.working():
        actor = spec.open(index, store, watchdog.waiting(shards.insert), watchdog, restart)
    with contextlib.closing(actor):
        ready()
        lent = cast(EnvBatch, actor.rows)
        evaluator = evaluation and Evaluator(evaluation, store, watchdog, lent, restart)
        stopping = StopFlag(coordinator)
        hurried = watchdog.stepping(StopFlag(coordinator, hurried=True))
        report: RolloutReport | EvaluationReport | None = None
        while (job := ray.get(coordinator.next_job.remote(key, report))) is not Stop.STOP:
            with watchdog.working():
                if isinstance(job, RolloutJob):
                    ended = stopping if job.seconds is None else _after(job.seconds)
                    report = actor.play(job, watchdog.stepping(ended))
                    watchdog.step()
                else:
                    report = evaluator.evaluate(job, hurried) if job and evaluator else None
        with watchdog.working():
            report = actor.finish()
        ray.get(coordinator.report.remote(key, report))


def evaluate(
    key: WorkerId, coordinator: Handle, watchdog: Watchdog, ready: Ready, spec: EvaluatorSpec
) -> None:
    _host_envs(spec.device, coordinator)
    with watchdog.working():
        evaluator = evaluator_for(spec, ObjectStore(), watchdog, None, key[2])
    with contextlib.closing(evaluator):
        ready()
        hurried, report = watchdog.stepping(StopFlag(coordinator, hurried=True)), None
        while (job := ray.get(coordinator.next_job.remote(key, report))) is not Stop.STOP:
            with watchdog.working():
                report = evaluator.evaluate(job, hurried) if job else None


def learn(
    key: WorkerId,
    coordinator: Handle,
    watchdog: Watchdog,
    ready: Ready,
    spec: LearnerSpec,
    start: list[State | None],
) -> None:
    """`start` holds the first state, which is let go once it is loaded."""
    draw, announce = watchdog.waiting(Shards(coordinator).draw), coordinator.published.remote
    with watchdog.working():
        learner = Learner(
            spec, ObjectStore(), draw, announce, key[2], start.pop(), has_threads=True
        )
        report = learner.start()
    ready()
    reported, first = coordinator.start.remote(report), report.updates
    stopping = watchdog.stepping(StopFlag(coordinator))
    for prefetched in Prefetcher(learner, coordinator, key, watchdog):
        with watchdog.working():
            report = learner.learn(prefetched, stopping)
        if report.updates > first:
            watchdog.step()
        ray.get(reported)
        reported = coordinator.report.remote(key, report)
    ray.get(reported)
    with watchdog.working():
        report = learner.finish()
    ray.get(coordinator.finish_learning.remote(report))


class Prefetcher:
    """Fetches the next train job while the learner works on this one."""

    def __init__(
        self, learner: Learner, coordinator: Handle, key: WorkerId, watchdog: Watchdog
    ) -> None:
        self._learner, self._watchdog = learner, watchdog
        self._ready: queue.Queue[Prefetched | Exception | None] = queue.Queue(maxsize=1)
        threading.Thread(target=self._fetch, args=(learner, coordinator, key), daemon=True).start()

    def __iter__(self) -> Iterator[Prefetched]:
        while (prefetched := self._ready.get()) is not None:
            if isinstance(prefetched, Exception):
                raise prefetched
            if self._learner.will_capture:
                yield prefetched
                self._ready.task_done()
            else:
                self._ready.task_done()
                yield prefetched

    def _fetch(self, learner: Learner, coordinator: Handle, key: WorkerId) -> None:
        try:
            while (job := ray.get(coordinator.next_job.remote(key, None))) is not Stop.STOP:
                if job is not None:
                    with self._watchdog.working():
                        self._ready.put(learner.loader.fetch(job))
                    # Fetching further ahead would only make the priorities staler.
                    self._ready.join()
        except Exception as error:
            self._ready.put(error)
        else:
            self._ready.put(None)


def _after(seconds: float) -> Interrupted:
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() >= deadline


def _host_envs(device: str, coordinator: Handle) -> None:
    torch.set_num_threads(1)
    pass_on(signals.heeded())
    # The learner looks at the GPU's free memory first, and leaves room for the others.
    while device != "cpu" and not ray.get(coordinator.learner_has_started.remote()):
        pass
