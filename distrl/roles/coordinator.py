"""The coordinator: decides who may work next, and counts what was done.

It holds the run's one rate limiter, or its queue, and the handles of the newest weights. It stands
beside the learner, so that the learner's work does not grow with the actors. No method waits:
`None` in place of a job means "not yet".
"""

import math
import time
from dataclasses import dataclass

from distrl.arrays import State
from distrl.config.settings import EvalSettings, StopSettings
from distrl.envs.records import Position
from distrl.replay.diet import Rounds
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
from distrl.roles.pace import Pace, RoundPace, StreamPace, StreamPlan
from distrl.roles.scores import Means, Scores
from distrl.roles.weights import Weights

CURVE_POINTS = 200
"""Means are logged this often in a run's budget of steps, and at every snapshot."""


@dataclass(frozen=True)
class CoordinatorSpec:
    actors: int
    envs_each: int
    pace: StreamPlan | Rounds
    eval: EvalSettings
    stop: StopSettings
    actor_evaluates: bool = False

    @property
    def shards(self) -> int:
        return self.pace.shards if isinstance(self.pace, StreamPlan) else 0


class Coordinator:
    def __init__(self, spec: CoordinatorSpec) -> None:
        self._spec = spec
        self.pace: Pace = (
            RoundPace(spec.pace, spec.actors)
            if isinstance(spec.pace, Rounds)
            else StreamPace(spec.pace, spec.actors)
        )
        self._scores, self._means = Scores(spec.eval), Means()
        self._metrics: list[Metric] = []
        self._weights: Weights | None = None
        self._env_steps = self._episodes = self._logged_steps = 0
        self._policy_lag: float | None = None
        self._busy = dict.fromkeys(("actors", "replay", "learner", "evaluator"), 0.0)
        self._updates, self._is_learning = 0, True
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
        steps_left = (spec.stop.steps or math.inf) - self._env_steps
        if self._weights is None or not (steps := self.pace.open_turn(actor, steps_left)):
            return None
        first_env, total_envs = actor * spec.envs_each, spec.actors * spec.envs_each
        position = Position(self._env_steps, self._episodes, first_env, total_envs)
        return Turn(steps, self._weights, position)

    def finish_turn(self, report: TurnReport) -> None:
        self.pace.close_turn(report)
        self._env_steps += report.steps
        self._episodes += len(report.episodes)
        self._busy["actors"] += report.seconds / self._spec.actors
        self._note_warmth()
        if self._weights is not None:
            self._means.add({"policy_lag": self._updates - report.version}, report.steps)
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
        return self.pace.open_lesson(self._env_steps)

    def start(self, report: LessonReport) -> None:
        """Takes the learner's first weights. The run's clock starts here."""
        self._updates, self._weights = report.updates, report.weights
        self._began = time.monotonic()
        self._note_warmth()

    def finish_lesson(self, report: LessonReport) -> None:
        self._updates, self._weights = report.updates, report.weights
        self._busy["learner"] += report.seconds
        self._busy["replay"] += report.fetch_seconds
        self.pace.close_lesson(report)
        self._means.add({f"learner/{name}": value for name, value in report.metrics.items()})
        self._check_budgets()

    def finish_learning(self, report: LessonReport) -> None:
        """Takes the learner's last weights."""
        self._updates, self._weights, self._is_learning = report.updates, report.weights, False

    def next_evaluation(self) -> Evaluation | Stop | None:
        """The newest weights, whenever a period has passed, and once more at the end."""
        period, last = self._spec.eval.every_steps, self._evaluated
        if period is None or self.hurried:
            return Stop.STOP if self.stop_reason else None
        if self._weights is None or (self.stop_reason and self._is_learning):
            return None
        if self.stop_reason:
            if last and last.weights.serial == self._weights.serial:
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
            updates=self._updates,
            episodes=self._episodes,
            seconds=self._seconds(),
            warmed_up=self._warmed_up,
            training_seconds=self._seconds() if self._ended_at is None else self._ended_at,
            score=self._scores.score,
            best_score=self._scores.best_score,
            policy_lag=self._policy_lag,
            shards=list(self.pace.shards),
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

    def _note_warmth(self) -> None:
        if self._warmed_up is None and self.pace.is_warm:
            self._warmed_up = (self._env_steps, self._seconds())

    def _check_budgets(self) -> None:
        stop = self._spec.stop
        if stop.score is not None and self._scores.reaches(stop.score):
            self.stop("stop.score")
        elif stop.episodes is not None and self._episodes >= stop.episodes:
            self.stop("stop.episodes", hurried=False)
        elif stop.seconds is not None and self._seconds() >= stop.seconds:
            self.stop("stop.seconds", hurried=False)
        elif stop.steps is not None and self._env_steps >= stop.steps and self._is_settled():
            self.stop("stop.steps", hurried=False)

    def _is_settled(self) -> bool:
        """The learner makes all the updates that it owes, so their number never varies."""
        return not (self.pace.open_turns or self.pace.owes_lesson)

    def _log_means(self) -> None:
        means = self._means.take()
        if "policy_lag" in means:
            self._policy_lag = means["actors/policy_lag"] = means.pop("policy_lag")
        self._log(means, self._env_steps)
        self._logged_steps = self._env_steps

    def _log(self, values: dict[str, float], env_steps: int) -> None:
        seconds = self._seconds()
        self._metrics += [Metric(env_steps, seconds, *pair) for pair in values.items()]
