"""Correcting a critic on episodes that it has not seen, and the error of the result.

A value is the critic's mean at the starts, plus a weighted sum of its TD errors. The weights make
the flow of the critic's own features balance, as the policy's visits would (Kallus and Uehara
2022). So the sum takes out whatever error those features can express, and its spread over the
episodes is the error of the fit.
"""

from typing import NamedTuple

import numpy as np

from distrl.arrays import Array

STEPS_PER_FEATURE = 20
RIDGE = 0.03
"""As a share of the rate at which returns fade."""


class Mean(NamedTuple):
    value: float
    influence: dict[int, float]
    """Each episode's share of its error."""

    def less(self, other: "Mean") -> "Mean":
        mine, theirs = self.influence, other.influence
        shares = {key: mine.get(key, 0) - theirs.get(key, 0) for key in mine | theirs}
        return Mean(self.value - other.value, shares)

    @property
    def stderr(self) -> float:
        shares = np.array(list(self.influence.values()))
        return float(np.sqrt((shares**2).sum() * len(shares) / max(1, len(shares) - 1)))

    @property
    def interval(self) -> tuple[float, float]:
        """Student's 95%, with fewer degrees of freedom if a few episodes make up the error."""
        squares = np.array(list(self.influence.values())) ** 2
        effective = 2 * squares.sum() ** 2 / (squares**2).sum() if squares.any() else np.inf
        freedom = max(1.0, min(float(effective), len(squares) - 1))
        reach = self.stderr * (1.96 + 2.4 / freedom + 3 / freedom**2 + 5.3 / freedom**4)
        return self.value - reach, self.value + reach


def weights(
    now: Array, following: Array, discount: Array, wanted: Array, closeness: Array
) -> Array:
    """For each step, such that the sum of weight × (now − discount × following) is `wanted`.

    The first two are features [steps, width], with a last column of ones. Each weight is the step's
    `closeness` to the policy, times a linear function of its features.
    """
    share = closeness / closeness.sum()
    centred = now[:, :-1] - (centre := share @ now[:, :-1])
    variances, axes = np.linalg.eigh((centred.T * share) @ centred)
    kept = variances > 1e-7 * variances.max(initial=0) + 1e-12
    kept[: -max(1, int(1 / (share**2).sum() / STEPS_PER_FEATURE))] = False
    whitening = axes[:, kept] / np.sqrt(variances[kept])
    basis = np.block([[whitening, np.zeros((len(centre), 1))], [-centre @ whitening, np.ones(1)]])
    instruments = share[:, None] * (now @ basis)
    flow = ((now - discount[:, None] * following) @ basis).T @ instruments
    ridge = (RIDGE * (share @ (1 - discount))) ** 2 * np.eye(len(flow))
    factors = np.linalg.lstsq(flow.T @ flow + ridge, flow.T @ (wanted @ basis))[0]
    return np.asarray(instruments @ factors)


def mean_of(values: Array, of_values: Array, terms: Array, of_terms: Array) -> Mean:
    """The mean of `values` plus the sum of `terms`, given the episode that each is of."""
    episodes, places = np.unique(np.concatenate([of_values, of_terms]), return_inverse=True)
    shares = np.bincount(places, np.concatenate([(values - values.mean()) / len(values), terms]))
    influence = dict(zip(episodes.tolist(), (shares - shares.mean()).tolist(), strict=True))
    return Mean(float(values.mean() + terms.sum()), influence)
