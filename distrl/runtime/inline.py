"""Every role in turn, in one process. The same seed gives the same run, to the bit."""

import functools
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, cast

from distrl import seeds
from distrl.arrays import Array
from distrl.envs.confinement import confined
from distrl.envs.stepping.batch import EnvBatch
from distrl.errors import DistrlError
from distrl.handlers import Handlers
from distrl.networks.devices import torch_state
from distrl.replay.chunk import Chunk
from distrl.replay.flow.control import TrainJob
from distrl.replay.samples import Sample, SampleRequest, ShardStatus, shard_for
from distrl.replay.shard import Shard
from distrl.roles.actor import Actor
from distrl.roles.coordinator.coordinator import Coordinator
from distrl.roles.evaluators import evaluator_for
from distrl.roles.learner.learner import Learner
from distrl.roles.messages import Evaluation, FinalEvaluation, RolloutJob, Stop
from distrl.roles.weights import LocalStore
from distrl.runtime import scaling
from distrl.runtime.contract import Runner, TakeStart
from distrl.runtime.driver.recorder import Process, Recorder
from distrl.runtime.driver.saver import Saver
from distrl.runtime.plan import Plan, scaled
from distrl.storage.checkpoints.manager import Checkpoint
from distrl.watchdog import Watchdog


@contextmanager
def prepared(plan: Plan) -> Iterator[tuple[Plan, Runner]]:
    yield plan, _run


def _run(plan: Plan, recorder: Recorder, take_start: TakeStart) -> None:
    recorder.processes = [Process("driver", 0, os.getpid(), socket.gethostname())]
    recorder.actors = plan.coordinator.actors
    with (
        confined(),
        seeds.global_streams(),
        torch_state(1, plan.config.seed, plan.gpu),
        ExitStack() as cleanup,
    ):
        Inline(plan, recorder, cleanup, take_start()).run()


class Inline:
    def __init__(
        self, plan: Plan, recorder: Recorder, cleanup: ExitStack, start: Checkpoint
    ) -> None:
        self._recorder, self._store, restart = recorder, LocalStore(), recorder.next_restart()
        self._exclusive, self._is_learner_sound = plan.config.env.exclusive, True
        self._refuse_scaling = functools.partial(scaled, plan)
        self._handlers, self._shares_envs = Handlers(), plan.actor.lends_envs
        self._waiting: Evaluation | FinalEvaluation | Stop | None = None
        """An evaluation that is due, until the actor has played its episodes out."""
        self.coordinator = Coordinator(
            plan.coordinator, start.coordinator, recorder.stored_best(self._store)
        )
        self.shards = [
            Shard(plan.shard(index, recorder.path, restart))
            for index in range(plan.coordinator.shards)
        ]
        self._saver = Saver(plan, recorder, start, self._call_shard, in_background=False)
        for status in self._saver.restore().result():
            self.coordinator.shard_restored(status)
        self.learner = Learner(
            plan.learner,
            self._store,
            self._draw,
            self.coordinator.published,
            restart,
            start.learner,
        )
        self.actors: list[Actor] = []
        for index in range(plan.coordinator.actors):
            self.actors.append(
                plan.actor.open(index, self._store, self._insert, Watchdog(), restart)
            )
            cleanup.callback(self.actors[-1].close)
            self.coordinator.join(index)
        self.evaluator = None
        if plan.evaluator is not None:
            lent = cast(EnvBatch, self.actors[0].rows) if self._shares_envs else None
            self.evaluator = evaluator_for(plan.evaluator, self._store, Watchdog(), lent, restart)
            cleanup.callback(self.evaluator.close)

    def run(self) -> None:
        coordinator = self.coordinator
        coordinator.start(self.learner.start())
        self._answer()
        try:
            while not coordinator.stop_reason:
                self._round()
                self._stopping()
            for actor in self.actors:
                coordinator.finish_rollout(actor.finish())
            coordinator.finish_learning(self.learner.finish())
            coordinator.cancel_evaluation()
            while not isinstance(last := coordinator.next_evaluation(), Stop | None):
                self._evaluate(last)
        except Exception:
            if self._is_learner_sound:
                coordinator.finish_learning(self.learner.finish())
            with suppress(DistrlError):
                self._save_last()
            raise
        self._save_last()

    def _save_last(self) -> None:
        status = self.coordinator.status(final=True)
        try:
            self._recorder.record(status, self._store, final=True)
        finally:
            self._saver.finish(status.saved, self._store)

    def _round(self) -> None:
        coordinator = self.coordinator
        for index, actor in enumerate(self.actors):
            job = coordinator.next_rollout(index, frees_envs=self._waiting is not None)
            if isinstance(job, RolloutJob):
                coordinator.finish_rollout(actor.play(job, self._between_steps))
            else:
                self._evaluate(job)
        self._handlers.restore()
        train_job = coordinator.next_train_job()
        if isinstance(train_job, TrainJob):
            self._is_learner_sound = False
            report = self.learner.learn(self.learner.loader.fetch(train_job), self._stopping)
            self._is_learner_sound = True
            coordinator.finish_train_job(report)
        if not coordinator.stop_reason:
            self._waiting = self._waiting or coordinator.next_evaluation()
            if not (self._shares_envs and self.actors[0].in_episodes):
                due, self._waiting = self._waiting, None
                self._evaluate(due)

    def _evaluate(self, job: Evaluation | FinalEvaluation | Stop | None) -> None:
        if isinstance(job, Evaluation | FinalEvaluation) and self.evaluator is not None:
            report = self.evaluator.evaluate(
                job, lambda: self._between_steps() and self.coordinator.hurried
            )
            self.coordinator.finish_evaluation(report)
            if self.coordinator.evaluated:  # At once, so that a seed repeats a curriculum.
                self._record()

    def _between_steps(self) -> bool:
        self._handlers.reclaim()
        return self._stopping(may_record=not self._exclusive)

    def _stopping(self, may_record: bool = True) -> bool:
        """Does the driver's work, if it is due."""
        if may_record and self._recorder.due:
            self._record()
        if self._recorder.stop_request:
            self.coordinator.stop(self._recorder.stop_request)
        elif self._recorder.callbacks.has_stopped:
            self.coordinator.stop("callback", hurried=False)
        return self.coordinator.stop_reason is not None

    def _record(self) -> None:
        self._recorder.record(status := self.coordinator.status(), self._store)
        self._answer()
        self._saver.follow(status, self._store)
        scaling.serve(self._recorder.path, self._refuse_scaling)
        if self._saver.takes_checkpoint():
            self.coordinator.ask_to_save()

    def _answer(self) -> None:
        callbacks = self._recorder.callbacks
        self.coordinator.answer(callbacks.answered_steps, callbacks.env_attributes)

    def _call_shard(self, index: int, method: str, *arguments: Any) -> Any:
        return getattr(self.shards[index], method)(*arguments)

    def _insert(self, chunk: Chunk, priorities: Array | None) -> ShardStatus:
        index = shard_for(chunk.id, self.coordinator.flow.spec.replay_shards)
        return self.shards[index].insert(chunk, priorities)

    def _draw(self, requests: dict[int, SampleRequest]) -> list[Sample]:
        return [self.shards[index].sample(*request) for index, request in requests.items()]
