"""The coordinator: decides who may work next, and counts what was done.

It holds the run's one rate limiter and the handles of the newest weights. It stands beside the
learner, so that the learner's work does not grow with the actors. No data passes through it, and
no method waits: `None` in place of a job means "not yet".
"""

import time
from dataclasses import dataclass

from distrl.arrays import State
from distrl.config.settings import EvalSettings, ReplaySettings, StopSettings
from distrl.envs.records import Position
from distrl.replay.limiter import RateLimiter
from distrl.replay.samples import ShardStatus
from distrl.roles.messages import (
    Evaluation,
    EvaluationReport,
    Lesson,
    LessonReport,
    Metric,
    Snapshot,
    Stop,
    Turn,
    TurnReport,
)
from distrl.roles.scores import Means, Scores
from distrl.roles.weights import Weights

CURVE_POINTS = 200
"""Means are logged this often in a run's budget of steps, and at every snapshot."""


@dataclass(frozen=True)
class CoordinatorSpec:
    actors: int
    envs_each: int
    turn_steps: int
    shards: int
    batch_size: int
    batches_per_call: int
    replay: ReplaySettings
    eval: EvalSettings
    stop: StopSettings
    actor_evaluates: bool = False


class Coordinator:
    def __init__(self, spec: CoordinatorSpec) -> None:
        self._spec = spec
        self.limiter = RateLimiter(
            spec.replay.samples_per_insert,
            spec.batch_size * spec.batches_per_call,
            spec.turn_steps,
            spec.actors,
        )
        self._scores, self._means = Scores(spec.eval), Means()
        self._metrics: list[Metric] = []
        self._shards = [ShardStatus(index, 0, 0, 0.0, 0, 0) for index in range(spec.shards)]
        self._weights: Weights | None = None
        self._env_steps = self._episodes = self._logged_steps = 0
        self._policy_lag: float | None = None
        self._busy = dict.fromkeys(("actors", "replay", "learner", "evaluator"), 0.0)
        self._open_turns: dict[int, int] = {}
        self._open_lessons = 0
        self._evaluated: Evaluation | None = None
        self._began: float | None = None
        self._warmed_up: tuple[int, float] | None = None
        self._ended_at: float | None = None
        self.stop_reason: str | None = None
        self.hurried = False
        """Whether the run ends at once, and not after a last evaluation."""

    def next_turn(self, actor: int) -> Turn | Evaluation | Stop | None:
        spec = self._spec
        if spec.actor_evaluates:
            evaluation = self.next_evaluation()
            if evaluation or self.stop_reason:
                return evaluation
        if self.stop_reason:
            return Stop.STOP
        under_way, steps = sum(self._open_turns.values()), spec.turn_steps
        if spec.stop.steps is not None:
            steps = min(steps, spec.stop.steps - self._env_steps - under_way)
        if self._weights is None or steps <= 0 or not self.limiter.may_step(under_way + steps):
            return None
        self._open_turns[actor] = steps
        first_env, total_envs = actor * spec.envs_each, spec.actors * spec.envs_each
        position = Position(self._env_steps, self._episodes, first_env, total_envs)
        return Turn(steps, self._weights, position)

    def finish_turn(self, report: TurnReport) -> None:
        assert self._weights is not None or not report.steps
        self._open_turns.pop(report.actor, None)
        self._env_steps += report.steps
        self._episodes += len(report.episodes)
        self._busy["actors"] += report.seconds / self._spec.actors
        self.limiter.stepped(report.steps)
        self._note_shards([report.shard] if report.shard else [])
        inserted = sum(shard.inserted for shard in self._shards)
        if not self.limiter.started and inserted >= max(1, self._spec.replay.warmup):
            self.limiter.start()
            self._warmed_up = (self._env_steps, self._seconds())
        if self._weights is not None:
            self._means.add({"policy_lag": self._weights.version - report.version}, report.steps)
            if report.episodes:
                metrics = self._scores.trained(report.episodes)
                self._means.add(metrics, len(report.episodes))
        budget = self._spec.stop.steps
        if budget and self._env_steps - self._logged_steps >= budget / CURVE_POINTS:
            self._log_means()
        self._check_budgets()

    def next_lesson(self) -> Lesson | Stop | None:
        if self.stop_reason:
            return Stop.STOP
        if not (batches := self._batches_allowed()):
            return None
        self.limiter.sampled(batches * self._spec.batch_size)
        self._open_lessons += 1
        return Lesson(batches, [shard.mass for shard in self._shards], self._env_steps)

    def start(self, report: LessonReport) -> None:
        """Takes the learner's first weights. The run's clock starts here."""
        self._weights, self._began = report.weights, time.monotonic()

    def finish_lesson(self, report: LessonReport) -> None:
        self._open_lessons -= 1
        self._weights = report.weights
        self._busy["learner"] += report.seconds
        self._busy["replay"] += report.fetch_seconds
        self._note_shards(report.shards)
        self._means.add({f"learner/{name}": value for name, value in report.metrics.items()})
        self._check_budgets()

    def next_evaluation(self) -> Evaluation | Stop | None:
        """The newest weights, whenever a period has passed, and once more at the end."""
        period, last = self._spec.eval.every_steps, self._evaluated
        if period is None or self.hurried:
            return Stop.STOP if self.stop_reason else None
        if self._weights is None or (self.stop_reason and self._open_lessons):
            return None
        if self.stop_reason:
            if last and last.weights.version == self._weights.version:
                return Stop.STOP
        elif self._env_steps // period <= (last.env_steps if last else 0) // period:
            return None
        self._evaluated = Evaluation(self._weights, self._env_steps)
        return self._evaluated

    def finish_evaluation(self, report: EvaluationReport) -> None:
        self._busy["evaluator"] += report.seconds
        if report.episodes:
            metrics = self._scores.evaluated(report.episodes, report.job.weights)
            self._log(metrics, report.job.env_steps)
            self._check_budgets()

    def stop(self, reason: str, hurried: bool = True) -> None:
        if self.stop_reason is None:
            self._ended_at = self._seconds()
        if self.stop_reason is None or (hurried and not self.hurried):
            self.stop_reason, self.hurried = reason, hurried

    def snapshot(self) -> Snapshot:
        self._check_budgets()
        self._log_means()
        metrics, self._metrics = self._metrics, []
        return Snapshot(
            env_steps=self._env_steps,
            updates=self._weights.version if self._weights else 0,
            episodes=self._episodes,
            seconds=self._seconds(),
            warmed_up=self._warmed_up,
            training_seconds=self._seconds() if self._ended_at is None else self._ended_at,
            score=self._scores.score,
            best_score=self._scores.best_score,
            policy_lag=self._policy_lag,
            shards=list(self._shards),
            busy=dict(self._busy),
            metrics=metrics,
            latest=self._weights,
            best=self._scores.take_new_best(),
            stop_reason=self.stop_reason,
        )

    def state_dict(self) -> State:
        return {
            "env_steps": self._env_steps,
            "episodes": self._episodes,
            "scores": self._scores.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        self._env_steps = self._logged_steps = state["env_steps"]
        self._episodes = state["episodes"]
        self._scores.load_state_dict(state["scores"])

    def _seconds(self) -> float:
        return 0.0 if self._began is None else time.monotonic() - self._began

    def _batches_allowed(self) -> int:
        size = self._spec.batch_size
        return self.limiter.samples_allowed(self._spec.batches_per_call * size) // size

    def _note_shards(self, reported: list[ShardStatus]) -> None:
        for status in reported:
            if status.inserted >= self._shards[status.shard].inserted:
                self._shards[status.shard] = status

    def _check_budgets(self) -> None:
        stop, score = self._spec.stop, self._scores.score
        if stop.score is not None and score is not None and score >= stop.score:
            self.stop("stop.score")
        elif stop.episodes is not None and self._episodes >= stop.episodes:
            self.stop("stop.episodes", hurried=False)
        elif stop.seconds is not None and self._seconds() >= stop.seconds:
            self.stop("stop.seconds", hurried=False)
        elif stop.steps is not None and self._env_steps >= stop.steps and not self._open_turns:
            # The learner first makes the updates that it owes, so their number never varies.
            owes = self._open_lessons or self._batches_allowed()
            if not owes or self._spec.replay.samples_per_insert is None:
                self.stop("stop.steps", hurried=False)

    def _log_means(self) -> None:
        means = self._means.take()
        if "policy_lag" in means:
            self._policy_lag = means["actors/policy_lag"] = means.pop("policy_lag")
        self._log(means, self._env_steps)
        self._logged_steps = self._env_steps

    def _log(self, values: dict[str, float], env_steps: int) -> None:
        seconds = self._seconds()
        self._metrics += [Metric(env_steps, seconds, *pair) for pair in values.items()]
