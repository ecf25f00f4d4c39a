"""What the actors, the evaluator and the learner do on Ray: loop over their jobs."""

import contextlib
import functools
import os
import queue
import signal
import threading
import time
from typing import Any

import ray
import torch

from distrl.arrays import Array
from distrl.envs.watchdog import watching
from distrl.replay.chunk import Chunk
from distrl.replay.samples import PriorityUpdate, Sample, ShardStatus, shard_for
from distrl.roles.actor import Actor, ActorSpec
from distrl.roles.evaluator import Evaluator, EvaluatorSpec
from distrl.roles.feed import Material
from distrl.roles.learner import Learner, LearnerSpec
from distrl.roles.messages import Evaluation, EvaluationReport, Interrupted, Stop, Turn, TurnReport
from distrl.runtime.signals import SIGNALS

LONGEST_TURN = 1.0
"""Seconds after which an actor sends what it has, so that a slow env's steps are soon learned."""
SECONDS_BETWEEN_PULSES = 0.5

Handle = Any


class ObjectStore:
    """An array is serialised once, and all processes on a node read the same copy."""

    def put(self, array: Array) -> Any:
        return ray.put(array)

    def get(self, handles: list[Any]) -> list[Array]:
        return ray.get(handles)


class Pulse:
    """Whether the run is stopping. It asks seldom, and never waits for the answer."""

    def __init__(self, coordinator: Handle, hurried: bool = False) -> None:
        self._ask = functools.partial(coordinator.is_stopping.remote, hurried)
        self._answer, self._asked, self._stopping = self._ask(), time.monotonic(), False

    def __call__(self) -> bool:
        due = time.monotonic() - self._asked >= SECONDS_BETWEEN_PULSES
        if due and not self._stopping and ray.wait([self._answer], timeout=0)[0]:
            self._stopping = ray.get(self._answer)
            self._answer, self._asked = self._ask(), time.monotonic()
        return self._stopping


def act(
    spec: ActorSpec,
    index: int,
    evaluation: EvaluatorSpec | None,
    coordinator: Handle,
    shards: list[Handle],
) -> None:
    """With `evaluation`, it also evaluates, on the same env."""

    def insert(chunk: Chunk, priorities: Array) -> ShardStatus:
        shard = shards[shard_for(chunk.id, len(shards))]
        status: ShardStatus = ray.get(shard.insert.remote(chunk, priorities))
        return status

    _host_envs()
    timeout, store = spec.recipe.source.settings.step_timeout_seconds, ObjectStore()
    with (
        watching(timeout, coordinator.fail.remote) as stopwatch,
        contextlib.closing(Actor(spec, index, store, insert, stopwatch)) as actor,
    ):
        evaluator = evaluation and Evaluator(evaluation, store, stopwatch, actor.envs)
        stopping, hurried = Pulse(coordinator), Pulse(coordinator, hurried=True)
        report: TurnReport | EvaluationReport | None = None
        while (job := ray.get(coordinator.next_turn.remote(index, report))) is not Stop.STOP:
            if isinstance(job, Turn):
                whole = actor.plays_whole_episodes
                report = actor.play(job, stopping if whole else _after(LONGEST_TURN))
            else:
                report = evaluator.evaluate(job, hurried) if job and evaluator else None
        ray.get(coordinator.report.remote(actor.finish()))


def evaluate(spec: EvaluatorSpec, coordinator: Handle) -> None:
    _host_envs()
    timeout = spec.recipe.source.settings.step_timeout_seconds
    with (
        watching(timeout, coordinator.fail.remote) as stopwatch,
        contextlib.closing(Evaluator(spec, ObjectStore(), stopwatch)) as evaluator,
    ):
        hurried, report = Pulse(coordinator, hurried=True), None
        while (job := ray.get(coordinator.next_evaluation.remote(report))) is not Stop.STOP:
            report = evaluator.evaluate(job, hurried) if isinstance(job, Evaluation) else None


def learn(spec: LearnerSpec, coordinator: Handle, shards: list[Handle]) -> None:
    def draw(counts: list[int], updates: list[list[PriorityUpdate]]) -> list[Sample]:
        asked = zip(shards, counts, updates, strict=True)
        return ray.get([shard.sample.remote(*request) for shard, *request in asked])

    torch.set_num_threads(spec.threads)
    learner = Learner(spec, ObjectStore(), draw)
    reported = coordinator.start.remote(learner.start())
    prefetcher, stopping = Prefetcher(learner, coordinator), Pulse(coordinator)
    while (material := prefetcher.take()) is not None:
        report = learner.learn(material, stopping)
        ray.get(reported)
        reported = coordinator.report.remote(report)
    ray.get(reported)
    ray.get(coordinator.finish_learning.remote(learner.finish()))


class Prefetcher:
    """Fetches the next lesson while the learner works on this one."""

    def __init__(self, learner: Learner, coordinator: Handle) -> None:
        self._ready: queue.Queue[Material | Exception | None] = queue.Queue(maxsize=1)
        threading.Thread(target=self._fetch, args=(learner, coordinator), daemon=True).start()

    def take(self) -> Material | None:
        """None when there are no more."""
        material = self._ready.get()
        self._ready.task_done()
        if isinstance(material, Exception):
            raise material
        return material

    def _fetch(self, learner: Learner, coordinator: Handle) -> None:
        try:
            while (lesson := ray.get(coordinator.next_lesson.remote())) is not Stop.STOP:
                if lesson is not None:
                    self._ready.put(learner.feed.fetch(lesson))
                    # Fetching further ahead would only make the priorities staler.
                    self._ready.join()
        except Exception as error:
            self._ready.put(error)
        else:
            self._ready.put(None)


def _after(seconds: float) -> Interrupted:
    deadline = time.monotonic() + seconds
    return lambda: time.monotonic() >= deadline


def _host_envs() -> None:
    """This process goes on ignoring SIGINT and SIGTERM, but an env's children must get them."""
    torch.set_num_threads(1)
    for number in SIGNALS:
        signal.signal(number, lambda *_: None)
        os.register_at_fork(after_in_child=functools.partial(signal.signal, number, signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
