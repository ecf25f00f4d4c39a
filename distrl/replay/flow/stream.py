"""Flow control for replayed data: actors and the learner keep to the replay ratio."""

from collections import deque

from distrl.arrays import State
from distrl.replay.chunk import Chunk
from distrl.replay.flow.control import FlowControl, FlowSpec, RolloutReport, TrainJob
from distrl.replay.flow.limiter import RateLimiter
from distrl.replay.samples import ShardStatus

VERSIONS_PER_ROLLOUT = 4
"""The most weights that are published while each actor plays one rollout. Every node fetches each
version, so without a limit the learner's traffic would grow with the actors."""


class StreamControl(FlowControl):
    """Actors play rollouts of a set length, held back by the replay ratio and the queue."""

    def __init__(self, spec: FlowSpec) -> None:
        super().__init__(spec)
        ratio = spec.replay.samples_per_insert if spec.shards else None
        self.limiter = RateLimiter(
            ratio, spec.batch_size * spec.batches_per_call, spec.rollout_steps
        )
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
    def is_settled(self) -> bool:
        is_paced = self.spec.replay.samples_per_insert is not None or not self.shards
        owes_updates = is_paced and (self._open_train_jobs or self._batches())
        return not (self.open_rollouts or self._queue or owes_updates)

    def resize(self, wanted: int, present: int) -> None:
        self.limiter.actors = max(1, present)

    def limit_calls(self, batches: int) -> None:
        self.limiter.samples_per_call = batches * self.spec.batch_size

    def open_rollout(self, actor: int, steps_left: float) -> int | None:
        under_way = self._steps_under_way
        steps = int(min(self.spec.rollout_steps, steps_left - under_way))
        is_full = len(self._queue) >= 2 * self.limiter.actors
        if steps <= 0 or is_full or not self.limiter.may_step(under_way + steps):
            return None
        self.cancel_rollout(actor)
        self.open_rollouts[actor] = steps
        self._steps_under_way += steps
        return steps

    def close_rollout(self, report: RolloutReport, version: int) -> dict[str, float]:
        self.cancel_rollout(report.actor)
        self.limiter.stepped(report.steps)
        self._rollouts_since_publishing += 1
        self._queue += [report.chunk] if report.chunk else []
        self._note(report.shards)
        return {"actors/policy_lag": version - report.version}

    def cancel_rollout(self, actor: int) -> None:
        self._steps_under_way -= self.open_rollouts.pop(actor, 0)

    def open_train_job(self, progress: int) -> TrainJob | None:
        batches, chunks, self._queue = self._batches(), self._queue, []
        if not batches and not chunks:
            return None
        self.limiter.sampled(batches * self.spec.batch_size)
        self._open_train_jobs.append(chunks)
        publish = self._rollouts_since_publishing >= self.limiter.actors // VERSIONS_PER_ROLLOUT
        if publish:
            self._rollouts_since_publishing = 0
        masses = [shard.mass for shard in self.replay]
        if share := self.spec.logs_share:
            masses.append(sum(masses) * share / (1 - share))
        return TrainJob(progress, batches, masses, chunks, publish)

    def close_train_job(self, version: int, shards: list[ShardStatus]) -> dict[str, float]:
        self._open_train_jobs.popleft()
        self._note(shards)
        return {}

    def replace_shard(self, status: ShardStatus) -> None:
        """The balance starts afresh, after another warm-up if too little is left."""
        self.limiter.started = False
        self.shards[status.shard] = status
        self._note([])

    def state_dict(self) -> State:
        """`inserted` tells the saver how much of each shard belongs with this moment's counters."""
        waiting = [chunk for chunks in (*self._open_train_jobs, self._queue) for chunk in chunks]
        inserted = [shard.inserted for shard in self.replay]
        return {"queue": [chunk.to_arrays() for chunk in waiting], "inserted": inserted}

    def load_state_dict(self, state: State) -> None:
        self._queue = list(map(Chunk.from_arrays, state["queue"]))

    def _batches(self) -> int:
        return self.limiter.samples_allowed(self.limiter.samples_per_call) // self.spec.batch_size

    def _note(self, reported: list[ShardStatus]) -> None:
        for status in reported:
            known = self.shards[status.shard]
            if (status.restart, status.inserted) >= (known.restart, known.inserted):
                self.shards[status.shard] = status
        warmup = max(1, self.spec.replay.warmup - self.spec.logs_steps)
        can_sample = any(shard.mass for shard in self.replay)
        if not self.is_warm and can_sample and sum(one.inserted for one in self.replay) >= warmup:
            self.limiter.start()
