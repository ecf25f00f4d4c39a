"""From episodes to a score and to means of `info`, and which of two scores is better."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distrl.config.settings import EvalSettings
from distrl.envs.infos import BY_SEAT, metric_name
from distrl.envs.stepping.records import Episode

MOST_INFO_KEYS = 200
CLEAR_ERRORS, FEWEST_PAIRS = 3.0, 3
"""A lead is clear from so many standard errors, over at least so many episodes."""

Merit = tuple[int, int, float, float]


class Score(NamedTuple):
    """Of `eval.metric`, over some episodes."""

    mean: float | None
    """Over those that have it."""
    stderr: float | None = None
    episodes: int = 0
    failed: int = 0
    missing: int = 0
    """Those in which the env raised, and those that lack the metric or a cost."""
    cutoff_steps: int | None = None
    """If any was cut: after how many steps."""
    costs: dict[str, float | None] = {}  # noqa: RUF012
    """The mean of each key of `eval.at_most`. None if no episode has given it."""
    excess: float = 0.0
    """Over those limits, each as a share of its limit."""
    baseline: float | None = None
    gain: float | None = None
    gain_stderr: float | None = None
    wins: float | None = None
    """The baseline's mean; the lead over it, episode for episode; and the share of them won."""
    baseline_failed: int = 0
    """The episodes in which the env raised on the baseline. They are left out of those."""

    def merit(self, sign: int) -> Merit:
        """The higher, the better."""
        value = -math.inf if self.mean is None else sign * self.mean
        return -self.failed, -self.missing, -self.excess, value

    def reaches(self, mark: float | None, sign: int) -> bool:
        return mark is not None and self.merit(sign) >= (0, 0, 0, sign * mark)


class Tally:
    """Knows the keys of `info` that it has seen, and what it means for an episode to lack one.

    A sum or a flag that is absent is 0. Any other value is unknown.
    """

    def __init__(self, settings: EvalSettings, summed: Sequence[str] = ()) -> None:
        self.settings, self.summed = settings, set(map(metric_name, summed))
        self.is_flag: dict[str, bool] = {}
        """By key: whether it has only ever been 0 or 1."""
        self.is_full = False
        self._limits = {metric_name(key): limit for key, limit in settings.at_most.items()}

    def see(self, episodes: list[Episode]) -> None:
        known = self.is_flag
        for key, value in (pair for episode in episodes for pair in episode.info.items()):
            is_needed = key == self.settings.metric or key in self._limits
            if key in known or len(known) < MOST_INFO_KEYS or is_needed:
                known[key] = known.get(key, not key.startswith(BY_SEAT)) and value in (0, 1)
            else:
                self.is_full = True

    def values(self, episodes: list[Episode], key: str | None = None) -> list[float | None]:
        """By default, of the metric."""
        key, settings = key or self.settings.metric, self.settings
        if key == "score":
            return [one.score for one in episodes]
        absent = 0.0 if key in self.is_flag and (self.is_flag[key] or key in self.summed) else None
        absent = 0.0 if key in self._limits and key in self.summed else absent
        if key == settings.metric and settings.missing is not None:
            absent = settings.missing
        return [one.info.get(key, absent) for one in episodes]

    def known(self, episodes: list[Episode]) -> dict[str, Sequence[float]]:
        """The score, the length and each key of `info`, of the episodes that have it."""
        self.see(episodes)
        keys = dict.fromkeys([*sorted(self.is_flag), self.settings.metric, "score"])
        found = {k: [one for one in self.values(episodes, k) if one is not None] for k in keys}
        return {k: v for k, v in found.items() if v} | {"length": [e.length for e in episodes]}

    def score(self, episodes: list[Episode], baseline: list[Episode] | None = None) -> Score:
        """The `baseline` has played the same episodes."""
        self.see(episodes)
        columns = [self.values(episodes, key) for key in (None, *self._limits)]
        costs = {
            key: _mean(column) if metric_name(key) in self.is_flag else None
            for key, column in zip(self.settings.at_most, columns[1:], strict=True)
        }
        values = [one for one in columns[0] if one is not None]
        score = Score(
            _mean(values),
            standard_error(values) if len(values) > 1 else None,
            len(episodes),
            sum(one.has_failed for one in episodes),
            sum(None in row for row in zip(*columns, strict=True)),
            max((one.length for one in episodes if one.is_cut), default=None),
            costs,
            sum(
                max(0.0, cost - limit) / (abs(limit) or 1)
                for key, limit in self.settings.at_most.items()
                if (cost := costs[key]) is not None
            ),
        )
        if not baseline:
            return score
        episodes = [a for a, b in zip(episodes, baseline, strict=True) if not b.has_failed]
        baseline = [one for one in baseline if not one.has_failed]
        score = score._replace(baseline_failed=score.episodes - len(baseline))
        if not (leads := self._leads(episodes, baseline)):
            return score
        return score._replace(
            baseline=_mean(self.values(baseline)),
            gain=statistics.fmean(leads),
            gain_stderr=standard_error(leads) if len(leads) > 1 else None,
            wins=sum(lead > 0 for lead in leads) / len(leads),
        )

    def merits(self, *played: list[Episode]) -> list[Merit]:
        """Of policies that have played the same episodes."""
        self.see([episode for some in played for episode in some])
        return [self.score(some).merit(self.settings.sign) for some in played]

    def is_clearly_better(self, mine: list[Episode], theirs: list[Episode]) -> bool:
        """Episode for episode: in failures, missing metrics, keeping the limits, or the metric."""
        self.see(mine + theirs)
        pairs = list(zip(self.values(mine), self.values(theirs), strict=True))
        excesses = [self.score(one).excess for one in (mine, theirs)]
        for leads in (
            [b.has_failed - a.has_failed for a, b in zip(mine, theirs, strict=True)],
            [(b is None) - (a is None) for a, b in pairs],
            [excesses[1] - excesses[0]] * len(pairs),
            self._leads(mine, theirs),
        ):
            mean = statistics.fmean(leads) if len(leads) >= FEWEST_PAIRS else 0.0
            if mean < 0 or (mean > 0 and is_clear(mean, standard_error(leads), len(leads))):
                return mean > 0
        return False

    def _leads(self, mine: list[Episode], theirs: list[Episode]) -> list[float]:
        self.see(theirs)
        pairs = zip(self.values(mine), self.values(theirs), strict=True)
        return [self.settings.sign * (a - b) for a, b in pairs if a is not None and b is not None]


def is_clear(lead: float, stderr: float, episodes: int) -> bool:
    """Whether it is beyond noise, either way."""
    return episodes >= FEWEST_PAIRS and abs(lead) > CLEAR_ERRORS * stderr


def _mean(values: Sequence[float | None]) -> float | None:
    known = [one for one in values if one is not None]
    return statistics.fmean(known) if known else None


def standard_error(values: Sequence[float]) -> float:
    """Of their mean. 0 for one value."""
    return float(np.std(values) / math.sqrt(max(1, len(values) - 1)))
