"""When an actor may play and when the learner may learn: here, by the replay ratio."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Protocol

from distrl.arrays import State
from distrl.config.settings import ReplaySettings
from distrl.replay.chunk import Chunk
from distrl.replay.flow.limiter import RateLimiter
from distrl.replay.samples import ShardStatus
from distrl.roles.messages import RolloutReport, TrainJob, TrainReport

VERSIONS_PER_ROLLOUT = 4
"""The most weights that are published while each actor plays one rollout. Every node fetches each
version, so without a limit the learner's traffic would grow with the actors."""


class FlowControl(Protocol):
    shards: list[ShardStatus]

    @property
    def open_rollouts(self) -> dict[int, int]:
        """Keyed by actor."""

    @property
    def is_warm(self) -> bool: ...

    @property
    def owes_train_job(self) -> bool:
        """Whether steps were taken that the learner must still learn from."""

    def resize(self, wanted: int, present: int) -> None:
        """How many actors the run asks for, and how many are at work."""

    def limit_calls(self, batches: int) -> None:
        """The most batches in a train job from now on."""

    def open_rollout(self, actor: int, steps_left: float) -> int | None:
        """The steps of a new rollout, if the actor may take one."""

    def close_rollout(self, report: RolloutReport) -> None: ...

    def cancel_rollout(self, actor: int) -> None: ...

    def open_train_job(self, env_steps: int) -> TrainJob | None: ...

    def close_train_job(self, report: TrainReport) -> dict[str, float]:
        """Gives metrics of the steps that it learned from."""

    def replace_shard(self, status: ShardStatus) -> None: ...

    def state_dict(self) -> State: ...

    def load_state_dict(self, state: State) -> None: ...


@dataclass(frozen=True)
class StreamPlan:
    settings: ReplaySettings
    shards: int
    """None at all for an agent that learns from the queue alone."""
    rollout_steps: int
    batch_size: int
    """In steps, also where a batch holds sequences."""
    batches_per_call: int

    def updates_for(self, rollouts: int) -> float:
        ratio = self.settings.samples_per_insert or math.inf
        return rollouts * self.rollout_steps * ratio / self.batch_size


class StreamControl:
    """Actors play rollouts of a set length, held back by the replay ratio and the queue."""

    def __init__(self, plan: StreamPlan) -> None:
        self._plan = plan
        ratio = plan.settings.samples_per_insert if plan.shards else None
        self.limiter = RateLimiter(
            ratio, plan.batch_size * plan.batches_per_call, plan.rollout_steps
        )
        self.shards = [ShardStatus(index, 0, 0, 0.0, 0, 0) for index in range(plan.shards)]
        self.open_rollouts: dict[int, int] = {}
        """The steps that each was given."""
        self._steps_under_way = 0
        self._queue: list[Chunk] = []
        self._open_train_jobs: deque[list[Chunk]] = deque()
        """What each took from the queue."""
        self._rollouts_since_publishing = 0

    @property
    def is_warm(self) -> bool:
        return self.limiter.started or not self.shards

    @property
    def owes_train_job(self) -> bool:
        if self.shards and self._plan.settings.samples_per_insert is None:
            return bool(self._queue)
        return bool(self._queue or self._open_train_jobs or self._batches())

    def resize(self, wanted: int, present: int) -> None:
        self.limiter.actors = max(1, present)

    def limit_calls(self, batches: int) -> None:
        self.limiter.samples_per_call = batches * self._plan.batch_size

    def open_rollout(self, actor: int, steps_left: float) -> int | None:
        under_way = self._steps_under_way
        steps = int(min(self._plan.rollout_steps, steps_left - under_way))
        is_full = len(self._queue) >= 2 * self.limiter.actors
        if steps <= 0 or is_full or not self.limiter.may_step(under_way + steps):
            return None
        self.cancel_rollout(actor)
        self.open_rollouts[actor] = steps
        self._steps_under_way += steps
        return steps

    def close_rollout(self, report: RolloutReport) -> None:
        self.cancel_rollout(report.actor)
        self.limiter.stepped(report.steps)
        self._rollouts_since_publishing += 1
        self._queue += [report.chunk] if report.chunk else []
        self._note(report.shards)

    def cancel_rollout(self, actor: int) -> None:
        self._steps_under_way -= self.open_rollouts.pop(actor, 0)

    def open_train_job(self, env_steps: int) -> TrainJob | None:
        batches, chunks, self._queue = self._batches(), self._queue, []
        if not batches and not chunks:
            return None
        self.limiter.sampled(batches * self._plan.batch_size)
        self._open_train_jobs.append(chunks)
        if (
            publish := self._rollouts_since_publishing
            >= self.limiter.actors // VERSIONS_PER_ROLLOUT
        ):
            self._rollouts_since_publishing = 0
        masses = [shard.mass for shard in self.shards]
        return TrainJob(env_steps, batches, masses, chunks, publish)

    def close_train_job(self, report: TrainReport) -> dict[str, float]:
        self._open_train_jobs.popleft()
        self._note(report.shards)
        return {}

    def replace_shard(self, status: ShardStatus) -> None:
        """The balance starts afresh, after another warm-up if too little is left."""
        self.limiter.started = False
        self.shards[status.shard] = status
        self._note([])

    def state_dict(self) -> State:
        """`inserted` tells the saver how much of each shard belongs with this moment's counters."""
        waiting = [chunk for chunks in (*self._open_train_jobs, self._queue) for chunk in chunks]
        inserted = [shard.inserted for shard in self.shards]
        return {"queue": [chunk.to_arrays() for chunk in waiting], "inserted": inserted}

    def load_state_dict(self, state: State) -> None:
        self._queue = list(map(Chunk.from_arrays, state["queue"]))

    def _batches(self) -> int:
        return self.limiter.samples_allowed(self.limiter.samples_per_call) // self._plan.batch_size

    def _note(self, reported: list[ShardStatus]) -> None:
        for status in reported:
            known = self.shards[status.shard]
            if (status.restart, status.inserted) >= (known.restart, known.inserted):
                self.shards[status.shard] = status
        warmup = max(1, self._plan.settings.warmup)
        can_sample = any(shard.mass for shard in self.shards)
        if not self.is_warm and can_sample and sum(one.inserted for one in self.shards) >= warmup:
            self.limiter.start()
