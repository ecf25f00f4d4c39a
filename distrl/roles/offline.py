"""The evaluator of a run on logs alone."""

import dataclasses
import time

from distrl.roles.estimation.corrections import Mean
from distrl.roles.estimation.estimator import NONE_HELD_OUT, Estimator
from distrl.roles.evaluator import Evaluator, EvaluatorSpec
from distrl.roles.messages import Best, Evaluation, EvaluationReport, FinalEvaluation, Interrupted
from distrl.roles.tally import Score
from distrl.roles.weights import Store, Weights, WeightsReceiver


class LogsEvaluator:
    """It ends by estimating the best policy's value. With no env to play in, estimates also choose
    that policy: the newest, unless the best so far leads it by more than a standard error."""

    def __init__(self, spec: EvaluatorSpec, store: Store, in_env: Evaluator | None) -> None:
        self._in_env, self._model = in_env, spec.agent.model(only_acts=True)
        self._receiver = WeightsReceiver(self._model.receive, store, only_acts=True)
        codec, gamma = spec.recipe.codec, spec.agent.spec.settings.gamma
        self._estimator = spec.held_out and Estimator(spec.held_out, codec, gamma)
        self._samples = spec.settings.actions == "sampled"
        self._means: dict[int, Mean | None] = {}
        """On the episodes that choose, by the serial of the weights."""

    def evaluate(
        self, job: Evaluation | FinalEvaluation, interrupted: Interrupted
    ) -> EvaluationReport:
        started = time.perf_counter()
        if self._in_env is not None:
            report = self._in_env.evaluate(job, interrupted)
        elif isinstance(job, Evaluation):
            best, score = self._better(job.best, job.weights), self._score(job.weights)
            new = None if best is job.best or score.mean is None else best
            confirmed = score if score.reaches(job.mark, 1) else None
            report = EvaluationReport(job, 0.0, [], True, [], self._samples, new, confirmed)
            report = dataclasses.replace(report, estimated=score)
        else:
            best = self._better(job.best, job.others[0])
            report = EvaluationReport(job, 0.0, [], True, [], self._samples, best)
        if isinstance(job, FinalEvaluation) and report.best is not None:
            report = dataclasses.replace(report, best=self._tested(report.best))
        return dataclasses.replace(report, seconds=time.perf_counter() - started)

    def close(self) -> None:
        if self._in_env is not None:
            self._in_env.close()

    def _better(self, best: Best | None, weights: Weights) -> Best:
        mine, theirs = self._mean(weights), self._mean(best.weights) if best else None
        self._means = {weights.serial: mine} | ({best.weights.serial: theirs} if best else {})
        if best and theirs and (mine is None or (lead := theirs.less(mine)).value > lead.stderr):
            return best
        return Best(weights, self._samples, self._score(weights))

    def _score(self, weights: Weights) -> Score:
        return Score(mean.value, mean.stderr) if (mean := self._mean(weights)) else Score(None)

    def _mean(self, weights: Weights) -> Mean | None:
        if self._estimator is not None and weights.serial not in self._means:
            self._receiver.follow(weights)
            self._means[weights.serial] = self._estimator.to_choose(self._model, self._samples)
        return self._means.get(weights.serial)

    def _tested(self, best: Best) -> Best:
        self._receiver.follow(best.weights)
        found = NONE_HELD_OUT
        if self._estimator is not None:
            found = self._estimator.tested(self._model, best.samples)
        score = best.score if self._in_env else Score(found.value, found.stderr, found.episodes)
        return dataclasses.replace(best, score=score, is_provisional=False, estimate=found)
