"""Flow control for on-policy agents: actors play rounds, and the learner takes each once."""

import math
import statistics
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from distrl.replay.flow.control import FlowControl, FlowSpec, RolloutReport, TrainJob
from distrl.replay.samples import ShardStatus

SLOW_FACTOR, SLOW_SECONDS = 2.0, 0.05
"""A rollout is slow if it takes so many times as long as the other actors' do, and so much more."""


@dataclass
class _Round:
    rollouts: int
    awaited: set[int] = field(default_factory=set)
    """The actors whose open rollouts it counts on."""
    delivered: list[RolloutReport] = field(default_factory=list)

    @property
    def lacks(self) -> int:
        return self.rollouts - len(self.awaited) - len(self.delivered)


class _Start(NamedTuple):
    seconds: float
    learned: int
    """The rounds that had gone into its weights."""


class RoundControl(FlowControl):
    """A round is as many rollouts as there are actors, taken by any of them.

    No rollout opens for a round more than `max_lag` ahead of the learner. A round of episodes waits
    for all its rollouts, since dropping the late would favour short episodes. A round of rollouts
    does not count on a slow actor: another plays in its place, and what the slow one brings is used
    only if that is still within the lag. A round that is not yet learned from is not saved: the
    next weights could not use it.
    """

    max_lag: int

    def __init__(
        self, spec: FlowSpec, max_lag: int, steps: int, steps_each: float = 0, whole: bool = False
    ) -> None:
        """A round has at least `steps`, and each of its rollouts at least `steps_each`."""
        super().__init__(spec)
        self.max_lag, self.plays_to_the_end = max_lag, whole
        self._steps, self._steps_each, self._rollouts_each = steps, steps_each, 1
        self._rounds: dict[int, _Round] = {}
        self._begun = self._taught = self._learned = 0
        self._starts: dict[int, _Start] = {}
        self._seconds: dict[int, float] = {}
        """Of each actor's latest rollout."""
        self._versions: deque[float] = deque()
        """For each open train job, the mean of the weights that played its steps."""
        self._dropped_steps = 0
        self.version = 0
        """Of the learner's weights."""

    @property
    def open_rollouts(self) -> dict[int, int]:
        """The round that counts on each."""
        return {actor: number for number, one in self._rounds.items() for actor in one.awaited}

    @property
    def is_settled(self) -> bool:
        return self._learned == self._begun

    def rollout_steps(self, actors: int) -> int:
        """All have as many, so an actor with fewer envs is not idle."""
        return math.ceil(max(self._steps_each, self._steps / actors))

    def start(self, version: int) -> None:
        self.version = version

    def resize(self, wanted: int, present: int) -> None:
        self._rollouts_each = wanted

    def open_rollout(self, actor: int, steps_left: float) -> int | None:
        now, limit = time.monotonic(), self._slow_seconds(actor)
        if self._seconds.get(actor, 0) > limit:
            if steps_left <= 0 or not self._lacking(steps_left, is_needed=False):
                return None
        else:
            self._give_up(now)
            if (joined := self._lacking(steps_left)) is None:
                return None
            joined.awaited.add(actor)
        self._starts[actor] = _Start(now, self._learned)
        return self.rollout_steps(
            self._rounds[self.open_rollouts.get(actor, self._begun - 1)].rollouts
        )

    def close_rollout(self, report: RolloutReport, version: int) -> dict[str, float]:
        """A round's lag is known only once it has been learned from."""
        if (start := self._starts.pop(report.actor, None)) is None:
            return {}
        self._seconds[report.actor] = report.seconds
        if (number := self.open_rollouts.get(report.actor)) is not None:
            self._rounds[number].awaited.remove(report.actor)
        else:
            number = self._taught
        if number in self._rounds and number <= start.learned + self.max_lag:
            self._rounds[number].delivered.append(report)
        else:
            self._dropped_steps += report.steps
        return {}

    def cancel_rollout(self, actor: int) -> None:
        self._starts.pop(actor, None)
        self._seconds.pop(actor, None)
        for one in self._rounds.values():
            one.awaited.discard(actor)

    def open_train_job(self, progress: int) -> TrainJob | None:
        oldest = self._rounds.get(self._taught)
        if oldest is None or oldest.awaited or oldest.lacks > 0:
            return None
        del self._rounds[self._taught]
        self._taught += 1
        if not (chunks := [one.chunk for one in oldest.delivered if one.chunk]):
            self._learned += 1  # Every env raised, or the run is stopping.
            return None
        self._versions.append(statistics.fmean(one.version for one in oldest.delivered))
        return TrainJob(progress, chunks=chunks)

    def close_train_job(self, version: int, shards: list[ShardStatus]) -> dict[str, float]:
        metrics = {"actors/policy_lag": self.version - self._versions.popleft()}
        if not self.plays_to_the_end:
            metrics["actors/dropped_steps"], self._dropped_steps = self._dropped_steps, 0
        self._learned, self.version = self._learned + 1, version
        return metrics

    def _lacking(self, steps_left: float, is_needed: bool = True) -> _Round | None:
        """The first round with room for a rollout. One that has begun goes on past the budget."""
        for one in self._rounds.values():
            if one.lacks > 0 or not is_needed:
                return one
        promised = sum(
            len(one.awaited) * self.rollout_steps(one.rollouts) for one in self._rounds.values()
        )
        if self._begun > self._learned + self.max_lag or steps_left <= promised:
            return None
        self._rounds[self._begun] = begun = _Round(self._rollouts_each)
        self._begun += 1
        return begun

    def _slow_seconds(self, actor: int) -> float:
        """Beyond this, a rollout of this actor is slow. The quickest actor never is."""
        others = [seconds for other, seconds in self._seconds.items() if other != actor]
        if self.plays_to_the_end or not (self.spec.is_parallel and others):
            return math.inf
        return SLOW_FACTOR * statistics.median_low(others) + SLOW_SECONDS

    def _give_up(self, now: float) -> None:
        """On the rollouts that are overdue."""
        limit = self._slow_seconds(actor=-1)
        for one in self._rounds.values():
            one.awaited = {a for a in one.awaited if now - self._starts[a].seconds <= 2 * limit}
