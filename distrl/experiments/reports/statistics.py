"""Summing up seeds, after Agarwal et al. (2021). The first axis of `scores` is the seeds'."""

import numpy as np

from distrl.arrays import Array

FEWEST_FOR_INTERVAL = 5
RESAMPLES = 10_000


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
