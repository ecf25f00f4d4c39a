"""Elo ratings: a lead of 400 stands for odds of ten to one, and a draw is half a win."""

import math

import numpy as np

from distrl.arrays import Array
from distrl.envs.stepping.records import Episode

SCALE = 400 / math.log(10)


def points(episode: Episode) -> float:
    return episode.info.get("won", 0) + episode.info.get("drawn", 1) / 2


def performance(results: list[tuple[float, float]]) -> float:
    """The likeliest rating, given each game's points and its opponent's rating.

    One more drawn game keeps it finite.
    """
    scored, others = np.array([*results, (0.5, np.mean([one for _, one in results]))]).T
    low, high = others.min() - 4000, others.max() + 4000
    while high - low > 1e-3:
        expected = 1 / (1 + np.exp((others - (middle := (low + high) / 2)) / SCALE))
        low, high = (middle, high) if expected.sum() < scored.sum() else (low, middle)
    return float(low)


def fitted(scored: Array) -> tuple[Array, Array]:
    """Ratings with a mean of 0, and their standard errors (Bradley and Terry 1952).

    `scored[i, j]` are i's points against j. Each player also draws one game, shared among the rest.
    """
    count = len(scored)
    scored = scored + (1 - np.eye(count)) / (2 * (count - 1))
    games, strengths = scored + scored.T, np.zeros(count)
    for _ in range(200):
        chances = 1 / (1 + np.exp(strengths - strengths[:, None]))
        variances = games * chances * (1 - chances)
        covariance = np.linalg.pinv(np.diag(variances.sum(1)) - variances, 1e-10, hermitian=True)
        strengths += (covariance @ (scored - games * chances).sum(1)).clip(-1, 1)
    return SCALE * (strengths - strengths.mean()), SCALE * np.sqrt(covariance.diagonal())
