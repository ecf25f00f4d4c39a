"""What the actors, the evaluator and the learner do on Ray: loop over their jobs."""

import contextlib
import functools
import os
import queue
import signal
import threading
import time
from collections.abc import Iterator

import ray
import torch

from distrl.arrays import State
from distrl.roles.actor import Actor, ActorSpec
from distrl.roles.evaluator import Evaluator, EvaluatorSpec
from distrl.roles.learner.learner import Learner
from distrl.roles.learner.loader import Prefetched
from distrl.roles.learner.placement import LearnerSpec
from distrl.roles.messages import (
    EvaluationReport,
    Interrupted,
    RolloutJob,
    RolloutReport,
    Stop,
)
from distrl.runtime import signals
from distrl.runtime.ray.workers.links import (
    Handle,
    ObjectStore,
    Shards,
    StopFlag,
    WorkerId,
    beating,
)
from distrl.runtime.ray.workers.progress import Progress
from distrl.watchdog import watching


def act(
    key: WorkerId,
    coordinator: Handle,
    spec: ActorSpec,
    patience: float,
    evaluation: EvaluatorSpec | None,
) -> None:
    """With `evaluation`, it also evaluates, on the same env."""
    _host_envs()
    (_, index, restart), store, shards = key, ObjectStore(), Shards(coordinator)
    timeout = spec.recipe.source.settings.step_timeout_seconds
    with watching(timeout, functools.partial(coordinator.beat.remote, key)) as stopwatch:
        progress = Progress(patience, stopwatch)
        with beating(coordinator, key, None):
            _follow_learner_to(spec.device, coordinator)
            actor = Actor(spec, index, store, progress.waiting(shards.insert), stopwatch, restart)
        with contextlib.closing(actor), beating(coordinator, key, progress.trouble):
            evaluator = evaluation and Evaluator(evaluation, store, stopwatch, actor.envs, restart)
            stopping = StopFlag(coordinator)
            hurried = progress.stepping(StopFlag(coordinator, hurried=True))
            report: RolloutReport | EvaluationReport | None = None
            while (job := ray.get(coordinator.next_job.remote(key, report))) is not Stop.STOP:
                with progress.working():
                    if isinstance(job, RolloutJob):
                        is_whole = actor.plays_whole_episodes or spec.agent.data_spec.rounds
                        ended = stopping if is_whole else _after(job.seconds)
                        report = actor.play(job, progress.stepping(ended))
                        progress.step()
                    else:
                        report = evaluator.evaluate(job, hurried) if job and evaluator else None
            with progress.working():
                report = actor.finish()
            ray.get(coordinator.report.remote(key, report))


def evaluate(key: WorkerId, coordinator: Handle, spec: EvaluatorSpec, patience: float) -> None:
    _host_envs()
    timeout = spec.recipe.source.settings.step_timeout_seconds
    with watching(timeout, functools.partial(coordinator.beat.remote, key)) as stopwatch:
        with beating(coordinator, key, None):
            _follow_learner_to(spec.device, coordinator)
            evaluator = Evaluator(spec, ObjectStore(), stopwatch, restart=key[2])
        progress = Progress(patience, stopwatch)
        with contextlib.closing(evaluator), beating(coordinator, key, progress.trouble):
            hurried, report = progress.stepping(StopFlag(coordinator, hurried=True)), None
            while (job := ray.get(coordinator.next_job.remote(key, report))) is not Stop.STOP:
                with progress.working():
                    report = evaluator.evaluate(job, hurried) if job else None


def learn(
    key: WorkerId,
    coordinator: Handle,
    spec: LearnerSpec,
    patience: float,
    start: list[State | None],
) -> None:
    """`start` holds the first state, which is let go once it is loaded."""
    progress = Progress(patience)
    draw, announce = progress.waiting(Shards(coordinator).draw), coordinator.published.remote
    learner = Learner(spec, ObjectStore(), draw, announce, key[2], start.pop(), has_threads=True)
    with beating(coordinator, key, progress.trouble):
        with progress.working():
            report = learner.start()
        reported, first = coordinator.start.remote(report), report.updates
        prefetcher = Prefetcher(learner, coordinator, key, progress)
        stopping = progress.stepping(StopFlag(coordinator))
        for prefetched in prefetcher:
            with progress.working():
                report = learner.learn(prefetched, stopping)
            if report.updates > first:
                progress.step()
            ray.get(reported)
            reported = coordinator.report.remote(key, report)
        ray.get(reported)
        with progress.working():
            report = learner.finish()
        ray.get(coordinator.finish_learning.remote(report))


class Prefetcher:
    """Fetches the next train job while the learner works on this one."""

    def __init__(
        self, learner: Learner, coordinator: Handle, key: WorkerId, progress: Progress
    ) -> None:
        self._learner, self._progress = learner, progress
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
                    with self._progress.working():
                        self._ready.put(learner.loader.fetch(job))
                    # Fetching further ahead would only make the priorities staler.
                    self._ready.join()
        except Exception as error:
            self._ready.put(error)
        else:
            self._ready.put(None)


def _follow_learner_to(device: str, coordinator: Handle) -> None:
    """The learner looks at the GPU's free memory first, and leaves room for the others."""
    while device != "cpu" and not ray.get(coordinator.learner_has_started.remote()):
        pass


def _after(seconds: float) -> Interrupted:
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() >= deadline


def _host_envs() -> None:
    """This process goes on ignoring the signals to stop, but an env's children must get them."""
    torch.set_num_threads(1)
    for number in signals.heeded():
        signal.signal(number, lambda *_: None)
        os.register_at_fork(after_in_child=functools.partial(signal.signal, number, signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.SIGNALS)
