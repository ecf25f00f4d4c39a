"""From episodes to a score and to means of `info`, and which of two scores is better."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from distrl.config.settings import EvalSettings
from distrl.envs.stepping.infos import metric_name
from distrl.envs.stepping.records import Episode

MOST_INFO_KEYS = 200
CLEAR_ERRORS, FEWEST_PAIRS = 3.0, 3
"""A lead is clear from so many standard errors, over at least so many episodes."""


class Score(NamedTuple):
    """Of `eval.metric`, over some episodes."""

    mean: float | None
    """Over those that have it."""
    stderr: float | None = None
    episodes: int = 0
    failed: int = 0
    missing: int = 0
    """Those in which the env raised, and those that lack the metric."""
    cutoff_steps: int | None = None
    """If any was cut: after how many steps."""

    def merit(self, sign: int) -> tuple[int, int, float]:
        """The higher, the better."""
        return -self.failed, -self.missing, -math.inf if self.mean is None else sign * self.mean

    def reaches(self, mark: float | None, sign: int) -> bool:
        return mark is not None and self.merit(sign) >= (0, 0, sign * mark)


class Tally:
    """Knows the keys of `info` that it has seen, and what it means for an episode to lack one.

    A sum or a flag that is absent is 0. Any other value is unknown.
    """

    def __init__(self, settings: EvalSettings, summed: Sequence[str] = ()) -> None:
        self.settings, self._summed = settings, set(map(metric_name, summed))
        self.is_flag: dict[str, bool] = {}
        """By key: whether it has only ever been 0 or 1."""
        self.is_full = False

    def see(self, episodes: list[Episode]) -> None:
        known = self.is_flag
        for key, value in (pair for episode in episodes for pair in episode.info.items()):
            if key in known or len(known) < MOST_INFO_KEYS or key == self.settings.metric:
                known[key] = known.get(key, True) and value in (0, 1)
            else:
                self.is_full = True

    def values(self, episodes: list[Episode], key: str | None = None) -> list[float | None]:
        """By default, of the metric."""
        key, settings = key or self.settings.metric, self.settings
        if key == "score":
            return [one.score for one in episodes]
        absent = 0.0 if key in self.is_flag and (self.is_flag[key] or key in self._summed) else None
        if key == settings.metric and settings.missing is not None:
            absent = settings.missing
        return [one.info.get(key, absent) for one in episodes]

    def known(self, episodes: list[Episode]) -> dict[str, Sequence[float]]:
        """The score, the length and each key of `info`, of the episodes that have it."""
        self.see(episodes)
        keys = dict.fromkeys([*sorted(self.is_flag), self.settings.metric, "score"])
        found = {k: [one for one in self.values(episodes, k) if one is not None] for k in keys}
        return {k: v for k, v in found.items() if v} | {"length": [e.length for e in episodes]}

    def score(self, episodes: list[Episode]) -> Score:
        self.see(episodes)
        values = [one for one in self.values(episodes) if one is not None]
        return Score(
            statistics.fmean(values) if values else None,
            standard_error(values) if len(values) > 1 else None,
            len(episodes),
            sum(one.has_failed for one in episodes),
            len(episodes) - len(values),
            max((one.length for one in episodes if one.is_cut), default=None),
        )

    def merits(self, *played: list[Episode]) -> list[tuple[int, int, float]]:
        """Of policies that have played the same episodes."""
        self.see([episode for some in played for episode in some])
        return [self.score(some).merit(self.settings.sign) for some in played]

    def is_clearly_better(self, mine: list[Episode], theirs: list[Episode]) -> bool:
        """Episode for episode: in failures, or else in missing metrics, or else in the metric."""
        self.see(mine + theirs)
        pairs = list(zip(self.values(mine), self.values(theirs), strict=True))
        for leads in (
            [b.has_failed - a.has_failed for a, b in zip(mine, theirs, strict=True)],
            [(b is None) - (a is None) for a, b in pairs],
            [self.settings.sign * (a - b) for a, b in pairs if a is not None and b is not None],
        ):
            mean = statistics.fmean(leads) if len(leads) >= FEWEST_PAIRS else 0.0
            if mean < 0 or (mean > 0 and mean > CLEAR_ERRORS * standard_error(leads)):
                return mean > 0
        return False


def standard_error(values: Sequence[float]) -> float:
    """Of their mean. 0 for one value."""
    return float(np.std(values) / math.sqrt(max(1, len(values) - 1)))
