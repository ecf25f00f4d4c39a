"""Flow control for on-policy agents: actors play rounds, and the learner takes each once."""

import math
import statistics
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from distrl.arrays import State
from distrl.replay.data_spec import Episodes, Rollouts
from distrl.replay.samples import ShardStatus
from distrl.roles.messages import RolloutReport, TrainJob, TrainReport

SLOW_FACTOR, SLOW_SECONDS = 2.0, 0.05
"""A rollout is slow if it takes so many times as long as the other actors' do, and so much more."""


@dataclass(frozen=True)
class RoundPlan:
    data: Episodes | Rollouts
    envs_each: float = 1
    """On average. Every rollout has as many steps, so an actor with fewer envs is not idle."""
    batch_size: int = 1
    is_parallel: bool = False
    """Whether actors work at the same time, so that one can be late."""

    def steps(self, rollouts: int) -> int:
        """Of each, in a round of so many."""
        if isinstance(self.data, Episodes):
            return math.ceil(self.data.steps / rollouts)
        return math.ceil(max(self.data.length * self.envs_each, self.batch_size / rollouts))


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


class RoundControl:
    """A round is as many rollouts as there are actors, taken by any of them.

    No rollout opens for a round more than `max_lag` ahead of the learner. A round of episodes waits
    for all its rollouts, since dropping the late would favour short episodes. A round of rollouts
    does not count on a slow actor: another plays in its place, and what the slow one brings is used
    only if that is still within the lag. A round that is not yet learned from is not saved: the
    next weights could not use it.
    """

    is_warm = True

    def __init__(self, plan: RoundPlan) -> None:
        self._plan, self._rollouts_each = plan, 1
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
        self.shards: list[ShardStatus] = []

    @property
    def open_rollouts(self) -> dict[int, int]:
        """The round that counts on each."""
        return {actor: number for number, one in self._rounds.items() for actor in one.awaited}

    @property
    def owes_train_job(self) -> bool:
        return self._learned < self._begun

    def resize(self, wanted: int, present: int) -> None:
        self._rollouts_each = wanted

    def limit_calls(self, batches: int) -> None:
        pass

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
        return self._plan.steps(
            self._rounds[self.open_rollouts.get(actor, self._begun - 1)].rollouts
        )

    def close_rollout(self, report: RolloutReport) -> None:
        if (start := self._starts.pop(report.actor, None)) is None:
            return
        self._seconds[report.actor] = report.seconds
        if (number := self.open_rollouts.get(report.actor)) is not None:
            self._rounds[number].awaited.remove(report.actor)
        else:
            number = self._taught
        if number in self._rounds and number <= start.learned + self._plan.data.max_lag:
            self._rounds[number].delivered.append(report)
        else:
            self._dropped_steps += report.steps

    def cancel_rollout(self, actor: int) -> None:
        self._starts.pop(actor, None)
        self._seconds.pop(actor, None)
        for one in self._rounds.values():
            one.awaited.discard(actor)

    def open_train_job(self, env_steps: int) -> TrainJob | None:
        oldest = self._rounds.get(self._taught)
        if oldest is None or oldest.awaited or oldest.lacks > 0:
            return None
        del self._rounds[self._taught]
        self._taught += 1
        if not (chunks := [one.chunk for one in oldest.delivered if one.chunk]):
            self._learned += 1  # Every env raised, or the run is stopping.
            return None
        self._versions.append(statistics.fmean(one.version for one in oldest.delivered))
        return TrainJob(env_steps, chunks=chunks)

    def close_train_job(self, report: TrainReport) -> dict[str, float]:
        metrics = {"actors/policy_lag": self.version - self._versions.popleft()}
        if isinstance(self._plan.data, Rollouts):
            metrics["actors/dropped_steps"], self._dropped_steps = self._dropped_steps, 0
        self._learned, self.version = self._learned + 1, report.updates
        return metrics

    def replace_shard(self, status: ShardStatus) -> None:
        raise AssertionError("rounds have no shards")

    def state_dict(self) -> State:
        return {}

    def load_state_dict(self, state: State) -> None:
        pass

    def _lacking(self, steps_left: float, is_needed: bool = True) -> _Round | None:
        """The first round with room for a rollout. One that has begun goes on past the budget."""
        for one in self._rounds.values():
            if one.lacks > 0 or not is_needed:
                return one
        promised = sum(
            len(one.awaited) * self._plan.steps(one.rollouts) for one in self._rounds.values()
        )
        if self._begun > self._learned + self._plan.data.max_lag or steps_left <= promised:
            return None
        self._rounds[self._begun] = begun = _Round(self._rollouts_each)
        self._begun += 1
        return begun

    def _slow_seconds(self, actor: int) -> float:
        """Beyond this, a rollout of this actor is slow. The quickest actor never is."""
        others = [seconds for other, seconds in self._seconds.items() if other != actor]
        if isinstance(self._plan.data, Episodes) or not (self._plan.is_parallel and others):
            return math.inf
        return SLOW_FACTOR * statistics.median_low(others) + SLOW_SECONDS

    def _give_up(self, now: float) -> None:
        """On the rollouts that are overdue."""
        limit = self._slow_seconds(actor=-1)
        for one in self._rounds.values():
            one.awaited = {a for a in one.awaited if now - self._starts[a].seconds <= 2 * limit}
