"""When an actor may play and when the learner may learn: by the replay ratio, or by rounds."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Protocol

from distrl.config.settings import ReplaySettings
from distrl.replay.chunk import Chunk
from distrl.replay.diet import Rounds
from distrl.replay.limiter import RateLimiter
from distrl.replay.samples import ShardStatus
from distrl.roles.messages import Lesson, LessonReport, TurnReport


class Pace(Protocol):
    shards: list[ShardStatus]
    open_turns: dict[int, int]
    """Keyed by actor."""

    @property
    def is_warm(self) -> bool: ...

    @property
    def owes_lesson(self) -> bool:
        """Whether steps were taken that the learner must still learn from."""

    def open_turn(self, actor: int, steps_left: float) -> int | None:
        """The steps of a new turn, if the actor may take one."""

    def close_turn(self, report: TurnReport) -> None: ...

    def open_lesson(self, env_steps: int) -> Lesson | None: ...

    def close_lesson(self, report: LessonReport) -> None: ...


@dataclass(frozen=True)
class StreamPlan:
    settings: ReplaySettings
    shards: int
    """None at all for an agent that learns from the queue alone."""
    turn_steps: int
    batch_size: int
    batches_per_call: int


class StreamPace:
    """Actors play turns of a set length, held back by the replay ratio and by the queue's bound."""

    def __init__(self, plan: StreamPlan, actors: int) -> None:
        self._plan, self._call_samples = plan, plan.batch_size * plan.batches_per_call
        ratio = plan.settings.samples_per_insert if plan.shards else None
        self.limiter = RateLimiter(ratio, self._call_samples, plan.turn_steps, actors)
        self.shards = [ShardStatus(index, 0, 0, 0.0, 0, 0) for index in range(plan.shards)]
        self.open_turns: dict[int, int] = {}
        """The steps that each was given."""
        self._open_lessons = 0
        self._queue: list[Chunk] = []
        self._longest_queue = 2 * actors

    @property
    def is_warm(self) -> bool:
        return self.limiter.started or not self.shards

    @property
    def owes_lesson(self) -> bool:
        if self.shards and self._plan.settings.samples_per_insert is None:
            return bool(self._queue)
        return bool(self._queue or self._open_lessons or self._batches())

    def open_turn(self, actor: int, steps_left: float) -> int | None:
        under_way = sum(self.open_turns.values())
        steps = int(min(self._plan.turn_steps, steps_left - under_way))
        is_full = len(self._queue) >= self._longest_queue
        if steps <= 0 or is_full or not self.limiter.may_step(under_way + steps):
            return None
        self.open_turns[actor] = steps
        return steps

    def close_turn(self, report: TurnReport) -> None:
        self.open_turns.pop(report.actor, None)
        self.limiter.stepped(report.steps)
        self._note([report.shard] if report.shard else [])
        self._queue += [report.chunk] if report.chunk else []
        inserted = sum(shard.inserted for shard in self.shards)
        if not self.is_warm and inserted >= max(1, self._plan.settings.warmup):
            self.limiter.start()

    def open_lesson(self, env_steps: int) -> Lesson | None:
        batches, chunks, self._queue = self._batches(), self._queue, []
        if not batches and not chunks:
            return None
        self.limiter.sampled(batches * self._plan.batch_size)
        self._open_lessons += 1
        return Lesson(env_steps, batches, [shard.mass for shard in self.shards], chunks)

    def close_lesson(self, report: LessonReport) -> None:
        self._open_lessons -= 1
        self._note(report.shards)

    def _batches(self) -> int:
        return self.limiter.samples_allowed(self._call_samples) // self._plan.batch_size

    def _note(self, reported: list[ShardStatus]) -> None:
        for status in reported:
            if status.inserted >= self.shards[status.shard].inserted:
                self.shards[status.shard] = status


class RoundPace:
    """The queue of episodes. A round is as many turns as there are actors, taken by any of them.

    A round waits for all its turns, since dropping the late would favour short episodes. The queue
    is bounded, as no turn opens for a round more than `max_lag` ahead of the learner.
    """

    is_warm = True

    def __init__(self, rounds: Rounds, actors: int) -> None:
        self._rounds, self._turns_each = rounds, actors
        self._opened = self._taught = self._learned = 0
        self._delivered: defaultdict[int, list[Chunk | None]] = defaultdict(list)
        self.shards: list[ShardStatus] = []
        self.open_turns: dict[int, int] = {}
        """The round that each belongs to."""

    @property
    def owes_lesson(self) -> bool:
        return self._learned * self._turns_each < self._opened

    def open_turn(self, actor: int, steps_left: float) -> int | None:
        number, place = divmod(self._opened, self._turns_each)
        # A round that has begun is finished, also past the budget.
        if number > self._learned + self._rounds.max_lag or (steps_left <= 0 and place == 0):
            return None
        self._opened += 1
        self.open_turns[actor] = number
        return math.ceil(self._rounds.steps / self._turns_each)

    def close_turn(self, report: TurnReport) -> None:
        if report.actor in self.open_turns:
            self._delivered[self.open_turns.pop(report.actor)].append(report.chunk)

    def open_lesson(self, env_steps: int) -> Lesson | None:
        if len(self._delivered[self._taught]) < self._turns_each:
            return None
        chunks = [chunk for chunk in self._delivered.pop(self._taught) if chunk]
        self._taught += 1
        return Lesson(env_steps, chunks=chunks)

    def close_lesson(self, report: LessonReport) -> None:
        self._learned += 1
