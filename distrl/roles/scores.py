"""Turning episodes and the learner's numbers into metrics, and keeping the best weights."""

import functools
import statistics
from collections import defaultdict, deque
from collections.abc import Callable

from distrl.arrays import State
from distrl.config.settings import EvalSettings
from distrl.envs.records import Episode
from distrl.errors import InputError, did_you_mean
from distrl.roles import diagnosis
from distrl.roles.messages import Evaluation, Notice
from distrl.roles.weights import Weights

LATEST_EPISODES = MOST_RANDOM_EPISODES = 100
MOST_INFO_KEYS = 200


def metric_of(episode: Episode, settings: EvalSettings) -> float:
    metric = settings.metric
    return episode.score if metric == "score" else episode.info.get(metric, 0.0)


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

    def __init__(self, settings: EvalSettings, notify: Callable[[Notice], object]) -> None:
        self._settings, self._notify, self._noted = settings, notify, set[str]()
        self._metric = functools.partial(metric_of, settings=settings)
        self._evaluations: list[float] = []
        self.random: list[float] = []
        """What random play scored, in each episode."""
        self._info_keys: set[str] = set()
        self._latest: deque[float] = deque(maxlen=max(LATEST_EPISODES, settings.episodes))
        self.score: float | None = None
        self.best_score: float | None = None
        self._new_best: Weights | None = None

    def trained(self, episodes: list[Episode]) -> dict[str, float]:
        """Takes training episodes, and returns their metrics."""
        means = self._means(episodes)
        if self._settings.every_steps is None:
            self._latest.extend(map(self._metric, episodes))
            if len(self._latest) >= self._settings.episodes:
                self._scored(sum(self._latest) / len(self._latest), None)
        return {f"train/{name}": mean for name, mean in means.items()}

    def evaluated(self, episodes: list[Episode], job: Evaluation) -> dict[str, float]:
        """Takes an evaluation's episodes, and returns their metrics."""
        means = self._means(episodes)
        self._scored(score := sum(map(self._metric, episodes)) / len(episodes), job.weights)
        if job.weights.version and job.env_steps >= diagnosis.FEWEST_STEPS:
            self._evaluations = [*self._evaluations[-diagnosis.KEPT_EVALUATIONS :], score]
        self.diagnose(is_over=False)
        return {f"eval/{name}": mean for name, mean in means.items()}

    def played_at_random(self, episodes: list[Episode]) -> None:
        self.random += map(self._metric, episodes)

    @property
    def wants_random(self) -> bool:
        """Random play goes on while the evaluations are within its noise."""
        if not self.random or self.score is None:
            return not self.random
        error, gap = (
            diagnosis.standard_error(self.random),
            statistics.fmean(self.random) - self.score,
        )
        return len(self.random) < MOST_RANDOM_EPISODES and abs(gap) < 3 * error

    def diagnose(self, is_over: bool) -> None:
        if self.random:
            evidence = self._evaluations, self.random, self._settings
            self._note("random", diagnosis.no_better_than_random(*evidence, is_over))

    def reaches(self, mark: float) -> bool:
        """The first training episodes to end are the shortest, so they alone prove nothing."""
        settled = self._settings.every_steps or len(self._latest) == self._latest.maxlen
        return bool(settled) and self.score is not None and self._is_as_good(self.score, mark)

    def take_new_best(self) -> Weights | None:
        best, self._new_best = self._new_best, None
        return best

    def state_dict(self) -> State:
        return {
            "evaluates": self._settings.every_steps is not None,
            "score": self.score,
            "best_score": self.best_score,
            "latest": list(self._latest),
            "random": list(self.random),
            "noted": sorted(self._noted),
            "info_keys": sorted(self._info_keys),
        }

    def load_state_dict(self, state: State) -> None:
        self.score, self.best_score = state["score"], state["best_score"]
        self._latest.extend(state["latest"])
        self._info_keys, self.random = set(state["info_keys"]), state.get("random", [])
        self._noted = set(state.get("noted", []))

    def _is_as_good(self, score: float, other: float) -> bool:
        return self._settings.sign * (score - other) >= 0

    def _means(self, episodes: list[Episode]) -> dict[str, float]:
        """An episode that lacks a key of `info` counts 0: many envs report only a success."""
        for key in dict.fromkeys(key for episode in episodes for key in episode.info):
            if len(self._info_keys) < MOST_INFO_KEYS or key == self._settings.metric:
                self._info_keys.add(key)
            elif key not in self._info_keys:
                limit = f"info has had more than {MOST_INFO_KEYS} keys, so new ones are not logged."
                self._note("info", f"{limit} Give the same keys in every episode.")
        sums = {
            key: sum(one.info.get(key, 0.0) for one in episodes) for key in sorted(self._info_keys)
        }
        sums["score"] = sum(episode.score for episode in episodes)
        sums["length"] = sum(episode.length for episode in episodes)
        return {name: total / len(episodes) for name, total in sums.items()}

    def _note(self, topic: str, text: str) -> None:
        if text and topic not in self._noted:
            self._noted.add(topic)
            self._notify(Notice(text, is_warning=True))

    def _scored(self, score: float, weights: Weights | None) -> None:
        metric, known = self._settings.metric, ["score", *sorted(self._info_keys)]
        if metric not in known:
            if hint := did_you_mean(metric, known):
                raise InputError(
                    f"eval.metric is {metric}, which no episode's info has held.{hint}"
                )
            return  # It may be reported only on a success, and there has been none.
        self.score = score
        if self.best_score is None or self._is_as_good(score, self.best_score):
            self.best_score, self._new_best = score, weights
