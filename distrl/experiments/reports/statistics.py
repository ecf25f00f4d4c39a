"""Summing up seeds, after Agarwal et al. (2021). The first axis of `scores` is the seeds'."""

import numpy as np

from distrl.arrays import Array

FEWEST_FOR_INTERVAL = 5
RESAMPLES = 10_000
_T = {1: 12.71, 1.5: 6.02, 2: 4.3, 3: 3.18, 4: 2.78, 6: 2.45, 10: 2.23, 30: 2.04, 1000: 1.96}
"""The 97.5th percentile of Student's t, by its degrees of freedom."""


def interquartile_mean(scores: Array) -> Array:
    """The mean without the lowest and the highest quarter, each rounded down to whole seeds."""
    cut = len(scores) // 4
    return np.asarray(np.sort(scores, axis=0)[cut : len(scores) - cut].mean(axis=0))


def interval(scores: Array) -> tuple[Array, Array] | None:
    """The 95% percentile bootstrap interval of the interquartile mean. None for too few seeds."""
    count = len(scores)
    if count < FEWEST_FOR_INTERVAL:
        return None
    draws = np.random.default_rng(0).integers(count, size=(count, RESAMPLES))
    bounds = [
        np.percentile(interquartile_mean(np.sort(column)[draws]), [2.5, 97.5])
        for column in scores.reshape(count, -1).T
    ]
    low, high = np.transpose(bounds).reshape(2, *scores.shape[1:])
    return low, high


def differs(higher: Array, lower: Array) -> bool:
    """Whether the first's mean is above the second's, by Welch's two-sided t-test at 5%."""
    variances = np.array([one.var(ddof=1) / len(one) for one in (higher, lower)])
    gap, counts = higher.mean() - lower.mean(), np.array([len(higher), len(lower)])
    if not variances.any():
        return bool(gap > 0)
    freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    return bool(gap > np.interp(freedom, list(_T), list(_T.values())) * variances.sum() ** 0.5)
