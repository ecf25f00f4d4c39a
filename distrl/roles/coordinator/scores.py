"""Turning episodes and the learner's numbers into metrics, and keeping the best weights."""

import copy
import dataclasses
import itertools
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

from distrl.arrays import Array, State, prefixed
from distrl.config.settings import EvalSettings
from distrl.envs.infos import metric_name
from distrl.envs.stepping.records import Episode
from distrl.errors import InputError, did_you_mean
from distrl.roles import diagnosis
from distrl.roles.messages import Best, Evaluation, EvaluationReport, FinalEvaluation, Notice
from distrl.roles.tally import MOST_INFO_KEYS, Score, Tally, standard_error
from distrl.roles.weights import Weights

LATEST_EPISODES = MOST_RANDOM_EPISODES = 100
RANDOM_EPISODES = 10
FINAL_SHARE, STEPS_PER_RESET = 1 / 20, 2
"""The last evaluation takes about this share of the time that the run's steps took."""


class Means:
    """The mean of each name's values since they were last taken."""

    def __init__(self) -> None:
        self._totals: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])

    def add(self, values: dict[str, float], weight: float = 1.0) -> None:
        for name, value in values.items():
            self._totals[name][0] += weight * value
            self._totals[name][1] += weight

    def take(self, but: set[str]) -> dict[str, float]:
        taken = {name: self._totals.pop(name) for name in list(self._totals) if name not in but}
        return {name: total / weight for name, (total, weight) in taken.items() if weight}


class Scores:
    """The run's score comes from evaluations or, if those are off, from training episodes."""

    def __init__(
        self,
        settings: EvalSettings,
        summed: Sequence[str],
        cutoff_steps: int,
        notify: Callable[[Notice], object],
        best: Best | None = None,
    ) -> None:
        self._settings, self._notify, self._noted = settings, notify, set[str]()
        self._tally, self._least_cutoff = Tally(settings, summed), cutoff_steps
        self._evaluations: list[float] = []
        self.random: list[float] = []
        """What random play scored, in each episode that had the metric."""
        self._random_episodes = self._longest_training = 0
        self._longest_evaluation = 0.0
        """The longest mean length."""
        self._latest: deque[Episode] = deque(maxlen=max(LATEST_EPISODES, settings.episodes))
        self.score: Score | None = None
        self._confirmed: Score | None = None
        self._confirmed_weights: list[Weights] = []
        self._ratings: dict[str, float] = {}
        self.rating: float | None = None
        self.results: dict[str, float] = {}
        self._steps: dict[int, int] = {}
        """At which the weights of each serial were evaluated."""
        self.best, self.is_best_new, self.samples = best, False, bool(best and best.samples)

    @property
    def cutoff_steps(self) -> int:
        return max(self._least_cutoff, 2 * self._longest_training)

    def trained(self, episodes: list[Episode]) -> dict[str, Sequence[float]]:
        """Takes training episodes, and returns the values of their metrics."""
        known = self._known(episodes)
        # Training may have cut an episode itself, which then was not seen to end.
        lengths = [one.length for one in episodes if one.length != self._least_cutoff]
        self._longest_training = max([self._longest_training, *lengths])
        self._latest.extend(episodes)
        if self._settings.every_steps is None and len(self._latest) >= self._settings.episodes:
            self._scored(list(self._latest))
        return {f"train/{name}": values for name, values in known.items()}

    def evaluation(self, weights: Weights, env_steps: int, mark: float | None) -> Evaluation:
        self._steps[weights.serial] = env_steps
        tally, first = copy.deepcopy(self._tally), self._random_episodes
        trained = tally.score(list(self._latest)[-self._settings.episodes :])
        is_like_training = not (self._settings.env or self.samples)
        count = min(self._settings.count, RANDOM_EPISODES) * self._wants_random
        return Evaluation(
            weights,
            env_steps,
            tally,
            self.cutoff_steps,
            self.best,
            mark,
            trained.mean if is_like_training else None,
            range(first, first + count),
            ratings=self._ratings,
        )

    def final_evaluation(
        self, last: Weights, env_steps: int, envs: int, mark: float | None
    ) -> FinalEvaluation:
        self._steps.setdefault(last.serial, env_steps)
        length = (self._longest_evaluation or self.cutoff_steps) + STEPS_PER_RESET
        others, tally = [*self._confirmed_weights, last], copy.deepcopy(self._tally)
        episodes = FINAL_SHARE * env_steps / envs / length
        return FinalEvaluation(self.best, others, tally, self.cutoff_steps, episodes, mark)

    def evaluated(self, report: EvaluationReport) -> dict[str, float]:
        """Returns the metrics of its episodes."""
        job, self.samples = report.job, report.samples
        if report.best is not None:
            old, new = self.best, report.best
            is_same = old is not None and old.weights.serial == new.weights.serial
            steps = old.env_steps if old and is_same else self._steps.get(new.weights.serial)
            self.best = dataclasses.replace(new, env_steps=steps)
            self.is_best_new |= not (old and is_same and old.score == new.score)
            self.is_best_new |= not new.is_provisional
        if isinstance(job, FinalEvaluation):
            return {}
        if (estimated := report.estimated) is not None:
            self.score, self._confirmed = estimated, report.confirmed
            self._confirmed_weights = [job.weights] if report.confirmed else []
            return {} if estimated.mean is None else {"eval/score": estimated.mean}
        means = {
            name: statistics.fmean(some) for name, some in self._known(report.episodes).items()
        }
        self._longest_evaluation = max(self._longest_evaluation, means["length"])
        self._random_episodes += len(report.random_episodes)
        self._tally.see(report.random_episodes)
        self.random += [
            one for one in self._tally.values(report.random_episodes) if one is not None
        ]
        score = self._scored(report.episodes, report.baseline_episodes)
        self._confirmed = report.confirmed
        self._confirmed_weights = [job.weights] if report.confirmed else []
        is_telling = job.weights.version and job.env_steps >= diagnosis.FEWEST_STEPS
        if is_telling and score.mean is not None:
            self._evaluations = [*self._evaluations[-diagnosis.KEPT_EVALUATIONS :], score.mean]
        self.diagnose(is_over=False)
        gain = {} if score.gain is None else {"baseline/gain": score.gain}
        self.results = {key: means[key] for key in ("won", "drawn", "lost") if key in means}
        if report.ratings is not None and report.rating is not None:
            self._ratings, self.rating = report.ratings, report.rating
            means["rating"] = report.rating
        return prefixed("eval", means) | gain

    def diagnose(self, is_over: bool) -> None:
        if self.random and not self._settings.at_most:  # Random play may gain by breaking them.
            evidence = self._evaluations, self.random, self._settings
            self._note("random", diagnosis.no_better_than_random(*evidence, is_over))
        if is_over:
            for key in self._settings.at_most:
                if metric_name(key) not in self._tally.is_flag:
                    text = f"eval.at_most limits {key}, which no episode's info has held."
                    self._note(f"info/{key}", f"{text} Check its name.")

    def note_silent_keys(self, ranges: dict[str, Array]) -> None:
        """Takes those of the keys of `info` that the agent records."""
        for key in (key for key, bounds in ranges.items() if not bounds.any()):
            text = f"the agent reads {key} from info, where it has only been 0 or missing."
            self._note(f"info/{key}", f"{text} Check its name.")

    def reaches(self, mark: float) -> bool:
        """The first training episodes to end are the shortest, so they alone prove nothing."""
        score = self._confirmed
        if self._settings.every_steps is None:
            score = self.score if len(self._latest) == self._latest.maxlen else None
        return score is not None and score.reaches(mark, self._settings.sign)

    def state_dict(self) -> State:
        latest = list(self._latest) if self._settings.every_steps is None else []
        limited = list(map(metric_name, self._settings.at_most))
        return {
            "evaluates": self._settings.every_steps is not None,
            "score": self.score and self.score._asdict(),
            "confirmed": self._confirmed and self._confirmed._asdict(),
            "latest": self._tally.values(latest),
            "latest_info": [{k: e.info[k] for k in limited if k in e.info} for e in latest],
            "random": list(self.random),
            "ratings": [[*pair] for pair in self._ratings.items()],
            "rating": self.rating,
            "noted": sorted(self._noted),
            "info_flags": dict(self._tally.is_flag),
            "longest": [self._longest_training, self._longest_evaluation],
        }

    def load_state_dict(self, state: State) -> None:
        self.score, self._confirmed = (
            state[key] and Score(**state[key]) for key in ("score", "confirmed")
        )
        metric = self._settings.metric
        for value, info in itertools.zip_longest(state["latest"], state["latest_info"]):
            own = {} if value is None or metric == "score" else {metric: value}
            self._latest.append(Episode(0, value or 0.0, 0, own | (info or {})))
        self._tally.is_flag, self.random = dict(state["info_flags"]), list(state["random"])
        self._noted, self._random_episodes = set(state["noted"]), len(self.random)
        self._longest_training, self._longest_evaluation = state["longest"]
        self._ratings, self.rating = dict(state["ratings"]), state["rating"]

    @property
    def _wants_random(self) -> bool:
        """Random play goes on while the evaluations are within its noise."""
        if not self.random or self.score is None or self.score.mean is None:
            return not self._random_episodes
        gap = statistics.fmean(self.random) - self.score.mean
        is_close = abs(gap) < 3 * standard_error(self.random)
        return self._random_episodes < MOST_RANDOM_EPISODES and is_close

    def _known(self, episodes: list[Episode]) -> dict[str, Sequence[float]]:
        known = self._tally.known(episodes)
        if self._tally.is_full:
            limit = f"info has had more than {MOST_INFO_KEYS} keys, so new ones are not logged."
            self._note("info", f"{limit} Give the same keys in every episode.")
        return known

    def _note(self, topic: str, text: str) -> None:
        if text and topic not in self._noted:
            self._noted.add(topic)
            self._notify(Notice(text, is_warning=True))

    def _scored(self, episodes: list[Episode], baseline: list[Episode] | None = None) -> Score:
        score, settings = self._tally.score(episodes, baseline), self._settings
        known = ["score", *sorted(self._tally.is_flag)]
        named = {metric_name(key): "eval.at_most limits" for key in settings.at_most}
        named = {key: words for key, words in named.items() if key not in self._tally.summed}
        # One that is unknown may be reported only on a success, and there has been none.
        for key, setting in (named | {settings.metric: "eval.metric is"}).items():
            free = [one for one in known if key not in named or one not in settings.at_most]
            if key not in known and (hint := did_you_mean(key, free)):
                raise InputError(f"{setting} {key}, which no episode's info has held.{hint}")
        self.score = score
        return score
