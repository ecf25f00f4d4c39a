"""The coordinator: decides who may work next, and counts what was done.

It holds the run's one rate limiter, its queue, and the handles of the newest weights. It stands
beside the learner, so that the learner's work does not grow with the actors. No method waits:
`None` in place of a job means "not yet".
"""

import bisect
import copy
import dataclasses
import itertools
import math
import statistics
from dataclasses import dataclass
from typing import Literal

from distrl.arrays import State
from distrl.config.settings import EnvSettings, EvalSettings, StopSettings
from distrl.config.values import Position
from distrl.replay.flow.control import FlowControl, RolloutReport, TrainJob
from distrl.replay.samples import ShardStatus
from distrl.roles import diagnosis
from distrl.roles.coordinator.counters import Counters
from distrl.roles.coordinator.scheduler import Scheduler
from distrl.roles.coordinator.scores import Scores
from distrl.roles.messages import (
    ROLLOUT_SECONDS,
    Assignment,
    Best,
    DeviceUse,
    Evaluated,
    Evaluation,
    EvaluationReport,
    FinalEvaluation,
    Notice,
    RolloutJob,
    RunStatus,
    Saved,
    Stop,
    TrainReport,
)
from distrl.roles.shares import EnvShares
from distrl.roles.weights import Weights

SHORT_ROLLOUTS_PER_SECOND, LONGEST_ROLLOUT = 100, 4.0
"""Each rollout costs the coordinator and a shard a call, so many slow actors report more seldom."""
DECIDED = ("stop.score", "callback")
"""After these reasons to stop, the curve gets no more points."""
CURVE_POINTS = 200
"""Means are logged this often in a run's budget of steps, and at every status."""


@dataclass(frozen=True)
class CoordinatorSpec:
    actors: int
    shares: EnvShares
    flow: FlowControl
    eval: EvalSettings
    stop: StopSettings
    actor_evaluates: bool = False
    snapshot_every_steps: int | None = None
    has_on_eval: bool = False
    env: EnvSettings = EnvSettings()  # noqa: RUF009
    evaluates_first: bool = False
    """Whether the weights that it starts from may become its best policy."""

    @property
    def envs_each(self) -> int:
        """The most that an actor has."""
        return self.shares.most

    @property
    def shards(self) -> int:
        return self.flow.spec.shards


class Coordinator:
    def __init__(
        self, spec: CoordinatorSpec, state: State | None = None, best: Best | None = None
    ) -> None:
        """`best` is the policy in the run's file, which may be newer than the `state`."""
        self._spec = spec
        self.flow = copy.deepcopy(spec.flow)
        self._counters, env = Counters(counts_updates=not spec.actors), spec.env
        self._scores = Scores(spec.eval, env.summed_info, env.cutoff_steps, self._notify, best)
        self._final: Literal["due", "open", "done"] = "due"
        self._scheduler = Scheduler(
            spec.eval.every_steps, spec.snapshot_every_steps, not spec.has_on_eval
        )
        self._weights: Weights | None = None
        self._device: DeviceUse | None = None
        self._notices: list[Notice] = []
        self._present: list[int] = []
        """The actors that are at work, in order. The ε ladder runs over their envs."""
        self._first_envs = [0]
        """The number of each one's first env, and then that of all their envs."""
        self._is_learning, self._wants_state = True, False
        self._saved: Saved | None = None
        self._ended_at: float | None = None
        self.stop_reason: str | None = None
        self.hurried = False
        """Whether the run ends at once, and not after its last evaluations."""
        self.holds_actors = False
        """Set while the disk is too far behind the replay."""
        self.evaluated: list[Evaluated] = []
        self._answered_steps, self._env_attributes = 0, dict[str, Assignment]()
        self.scale(spec.actors)
        if state is not None:
            self.load_state_dict(state)

    @property
    def has_weights(self) -> bool:
        return self._weights is not None

    def scale(self, actors: int) -> None:
        """Those numbered from `actors` up are told to stop when they next ask for a rollout."""
        self._wanted = actors
        self.flow.resize(actors, len(self._present))

    def answer(self, env_steps: int, env_attributes: dict[str, Assignment]) -> None:
        """How far `on_eval` has been called, and all that it has set."""
        self._answered_steps = max(self._answered_steps, env_steps)
        self._env_attributes = dict(env_attributes)

    def join(self, actor: int) -> None:
        place = bisect.bisect_left(self._present, actor)
        if self._present[place : place + 1] != [actor]:
            self._present.insert(place, actor)
            self._count_envs()

    def leave(self, actor: int) -> None:
        """Its open rollout, if it died in one, goes to another."""
        self._present = [other for other in self._present if other != actor]
        self.flow.cancel_rollout(actor)
        self._count_envs()
        if self._spec.actor_evaluates:
            self.cancel_evaluation()

    def next_rollout(
        self, actor: int, frees_envs: bool = False
    ) -> RolloutJob | Evaluation | FinalEvaluation | Stop | None:
        """One that `frees_envs` for an evaluation cannot wait for `on_eval`."""
        spec, counters = self._spec, self._counters
        if spec.actor_evaluates:
            evaluation = self.next_evaluation()
            if evaluation or self.stop_reason:
                return evaluation
        if self.stop_reason:
            return Stop.STOP
        if actor >= self._wanted:
            self.leave(actor)
            return Stop.STOP
        self.join(actor)
        most = math.inf if frees_envs else self._scheduler.most_steps(self._answered_steps)
        steps_left = min(spec.stop.steps or math.inf, most) - counters.env_steps
        if self._weights is None or self.holds_actors:
            return None
        if not (steps := self.flow.open_rollout(actor, steps_left)):
            return None
        first_env = self._first_envs[bisect.bisect_left(self._present, actor)]
        position = Position(
            counters.env_steps,
            counters.episodes,
            first_env,
            self._first_envs[-1],
            spec.shares.of(actor),
        )
        seconds = max(ROLLOUT_SECONDS, len(self._present) / SHORT_ROLLOUTS_PER_SECOND)
        may_lag = self.flow.max_lag is None
        to_the_end = self.flow.plays_to_the_end or spec.actor_evaluates or frees_envs
        limit = min(LONGEST_ROLLOUT, seconds) if may_lag and not to_the_end else None
        return RolloutJob(
            steps, self._weights, position, limit, self._env_attributes, to_the_end, may_lag
        )

    def finish_rollout(self, report: RolloutReport) -> None:
        counters, before = self._counters, self._counters.progress
        version = max(counters.updates, self._weights.version if self._weights else 0)
        counters.means.add(self.flow.close_rollout(report, version), report.steps)
        counters.env_steps += report.steps
        counters.episodes += len(report.episodes)
        counters.busy["actors"] += report.seconds / max(1, len(self._present))
        counters.waited += report.waited / max(1, len(self._present))
        counters.env_faults.update(report.env_faults)
        counters.ranges.add(report.ranges)
        self._note_warmth()
        known = self._scores.trained(report.episodes) if report.episodes else {}
        for name, values in known.items():
            counters.means.add({name: statistics.fmean(values)}, len(values))
        self._moved_on(before)

    def shard_restored(self, status: ShardStatus) -> None:
        self.flow.replace_shard(status)

    def start(self, report: TrainReport) -> None:
        """Takes the learner's first weights. The run's clock starts here."""
        self._hear(report)
        self.flow.start(report.updates)
        if self._spec.evaluates_first and not self._counters.progress:
            self._scheduler.first = report.weights
        self._counters.start()
        self._note_warmth()

    def published(self, weights: Weights) -> None:
        """Weights come with the learner's reports and between them, and so in any order."""
        if self._weights is None or weights.serial >= self._weights.serial:
            self._weights = weights

    def ask_to_save(self) -> None:
        """A later status will carry the learner's state, and the coordinator's of that moment."""
        self._wants_state = True

    def next_train_job(self) -> TrainJob | Stop | None:
        if self.stop_reason:
            return Stop.STOP
        job = self.flow.open_train_job(self._counters.progress)
        if self._wants_state:
            self._wants_state = False
            return dataclasses.replace(job or TrainJob(self._counters.progress), save=True)
        return job

    def finish_train_job(self, report: TrainReport) -> None:
        counters, before = self._counters, self._counters.progress
        counters.updates = report.updates
        self._hear(report)
        if report.has_learned:
            counters.busy["learner"] += report.seconds
            counters.busy["replay"] += report.fetch_seconds
            counters.means.add(self.flow.close_train_job(report.updates, report.shards))
            counters.means.add({f"learner/{name}": value for name, value in report.metrics.items()})
        if report.state is not None:
            counters.log_means()
            self._saved = Saved(self.state_dict(), report.state)
        self._moved_on(before)

    def finish_learning(self, report: TrainReport) -> None:
        """Takes the learner's last weights and state."""
        self._is_learning = False
        self.finish_train_job(report)

    def next_evaluation(self) -> Evaluation | FinalEvaluation | Stop | None:
        is_last, now = self.stop_reason is not None, self._counters.progress
        if self._scheduler.evaluation_steps is None or self.hurried:
            return Stop.STOP if is_last else None
        is_ending = is_last or now >= (self._spec.stop.steps or math.inf)
        if self._weights is None or (is_ending and self._is_learning):
            return None
        if self.stop_reason not in DECIDED and self._final == "due":
            due = self._scheduler.evaluation(self._weights, now, is_last)
            if due is not None:
                job = self._scores.evaluation(*due, self._spec.stop.score)
                is_last &= job.weights.serial == self._weights.serial
                return dataclasses.replace(job, is_last=is_last)
        if not is_last or self._final != "due":
            return Stop.STOP if is_last else None
        self._final = "open"
        envs, mark = self._spec.shares.envs, self._spec.stop.score
        return self._scores.final_evaluation(self._weights, now, envs, mark)

    def finish_evaluation(self, report: EvaluationReport) -> None:
        self._counters.busy["evaluator"] += report.seconds
        self._counters.env_faults.update(report.env_faults)
        if not report.is_complete:
            self.cancel_evaluation()
            return
        self._scheduler.close_evaluation(is_complete=True)
        metrics = self._scores.evaluated(report)
        if isinstance(job := report.job, FinalEvaluation):
            self._final = "done"
            return
        self._counters.log(metrics, job.env_steps)
        if self._spec.has_on_eval and job.env_steps % (self._spec.eval.every_steps or 1) == 0:
            self.evaluated.append(Evaluated(job, metrics, report.samples))
        self._check_budgets()

    def cancel_evaluation(self) -> None:
        self._scheduler.close_evaluation(is_complete=False)
        self._final = "due" if self._final == "open" else self._final

    def stop(self, reason: str, hurried: bool = True) -> None:
        if self.stop_reason is None:
            self._ended_at = self._counters.seconds
        if self.stop_reason is None or (hurried and not self.hurried):
            self.stop_reason, self.hurried = reason, hurried

    def status(self, final: bool = False) -> RunStatus:
        """The learner's last state is kept for the `final` one, after the last evaluation."""
        counters, saved = self._counters, None
        self._check_budgets()
        counters.log_means()
        seconds = counters.seconds  # Before the last state's, or a resume would drop these metrics.
        if self._is_learning:
            saved, self._saved = self._saved, None
        elif final and self._saved is not None:
            saved = self._saved._replace(coordinator=self.state_dict())
        if final and not self.hurried:
            self._scores.diagnose(is_over=True)
        if final or counters.env_steps >= diagnosis.STEPS_TO_SEE_INFO:
            self._scores.note_silent_keys(counters.ranges.info)
        metrics, env_faults = counters.take_news()
        notices, self._notices = self._notices, []
        evaluated, self.evaluated = self.evaluated, []
        is_best_new, self._scores.is_best_new = self._scores.is_best_new, False
        return RunStatus(
            progress=counters.progress,
            env_steps=counters.env_steps,
            updates=counters.updates,
            episodes=counters.episodes,
            seconds=seconds,
            warmed_up=counters.warmed_up,
            training_seconds=seconds if self._ended_at is None else self._ended_at,
            score=self._scores.score,
            best=self._scores.best,
            samples=self._scores.samples,
            cutoff_steps=self._scores.cutoff_steps,
            random_score=statistics.fmean(random) if (random := self._scores.random) else None,
            rating=self._scores.rating,
            results=self._scores.results,
            policy_lag=counters.policy_lag,
            shards=self.flow.replay,
            busy=dict(counters.busy),
            waited=counters.waited,
            metrics=metrics,
            latest=self._weights,
            is_best_new=is_best_new,
            evaluated=evaluated,
            numbered=self._scheduler.take_numbered(),
            saved=saved,
            env_faults=env_faults,
            stop_reason=self.stop_reason,
            device=self._device,
            ranges=dict(counters.ranges.observation),
            notices=notices,
        )

    def state_dict(self) -> State:
        return self._counters.state_dict() | {
            "scores": self._scores.state_dict(),
            "schedule": self._scheduler.state_dict(),
            "pace": self.flow.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        self._counters.load_state_dict(state)
        self._scores.load_state_dict(state["scores"])
        self._scheduler.load_state_dict(state["schedule"], self._counters.progress)
        self._answered_steps = self._scheduler.state_dict()["evaluated_steps"]
        self.flow.load_state_dict(state["pace"])

    def reached(self) -> str | None:
        """The `stop` setting that the run has reached, if any."""
        stop, counters = self._spec.stop, self._counters
        if stop.score is not None and self._scores.reaches(stop.score):
            return "stop.score"
        used = {
            "episodes": counters.episodes,
            "seconds": counters.seconds,
            "updates": counters.updates,
            "steps": counters.progress,
        }
        spent = (name for name, count in used.items() if count >= (getattr(stop, name) or math.inf))
        return next((f"stop.{name}" for name in spent), None)

    def _count_envs(self) -> None:
        self._first_envs = [0, *itertools.accumulate(map(self._spec.shares.of, self._present))]
        self.scale(self._wanted)

    def _notify(self, notice: Notice) -> None:
        self._notices.append(notice)

    def _hear(self, report: TrainReport) -> None:
        self.published(report.weights)
        self._device = report.device
        self._notices += report.notices
        if report.batches_per_call:
            self.flow.limit_calls(report.batches_per_call)

    def _moved_on(self, before: int) -> None:
        """From this reading of the clock."""
        counters, budget = self._counters, self._spec.stop.steps or math.inf
        if self._weights is not None:
            self._scheduler.stepped(before, counters.progress, self._weights, budget)
        if counters.progress - counters.logged_at >= budget / CURVE_POINTS:
            counters.log_means()
        self._check_budgets()

    def _check_budgets(self) -> None:
        reason = self.reached()
        # The learner makes all the updates that it owes, so their number never varies.
        if reason == "stop.steps" and not self.flow.is_settled:
            return
        if reason is not None:
            self.stop(reason, hurried=False)

    def _note_warmth(self) -> None:
        if self._counters.warmed_up is None and self.flow.is_warm:
            self._counters.warmed_up = (self._counters.env_steps, self._counters.seconds)
