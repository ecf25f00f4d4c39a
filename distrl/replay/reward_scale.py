"""`agent.reward_scale=auto`: learning in units that do not depend on the env's.

A value V is learned as `factor` × (V − `offset`). For that, a transition's reward R with discount d
becomes `factor` × (R − (1 − d) × `offset`). This shifts every value alike, also where episodes
terminate, so the best policy stays the same.
"""

from typing import NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from distrl.arrays import Array

BUFFER = "_reward_scale"
"""The name under which it is broadcast and saved with the weights."""
STEADY_DEVIATIONS = 2.0
"""What lies beyond so many deviations of the rewards, from zero, counts as a constant."""
LARGEST_GAIN, LARGEST_LOSS = 100.0, 10_000.0
"""Of a scaled reward. A network must reach a gain to seek it, but can shun a loss from afar."""

Values = TypeVar("Values", Array, Tensor)


class RewardScale(NamedTuple):
    factor: float = 1.0
    offset: float = 0.0
    is_chosen: bool = True
    """False until a reward other than zero has been seen."""

    def rewards(self, reward: Values, discount: Values) -> Values:
        shifted = reward - (1 - discount) * self.offset if self.offset else reward
        return shifted if self.factor == 1 else shifted * self.factor

    def in_env_units(self, values: Array) -> Array:
        return values / self.factor + self.offset

    def fitted(self, reward: Array, discount: Array, n_step: int) -> "RewardScale":
        """It is chosen once. After that only a reward ten times too large changes it."""
        reward, discount = reward.astype(float).ravel(), discount.astype(float).ravel()
        if self.is_chosen:
            excess = _excess(self.rewards(reward, discount))
            return self._replace(factor=self.factor / excess) if excess > 10 else self
        if not reward.any():
            return self
        offset = _offset(reward, 1 - discount)
        shifted = reward - (1 - discount) * offset
        # The usual reward of one step becomes about 1.
        factor = min(n_step, 3) / float(np.median(np.abs(shifted[shifted != 0])))
        return RewardScale(factor / max(1.0, _excess(factor * shifted)), offset)


def _offset(reward: Array, ending: Array) -> float:
    """Zero unless the rewards' mean dwarfs their spread.

    Values that start at zero make an agent with costs try everything, so they are worth keeping.
    """
    if not ending.any():
        return 0.0
    value = reward.sum() / ending.sum()
    spread = float((reward - ending * value).std())
    if spread <= 1e-5 * abs(reward.mean()):  # Only the episodes' lengths can matter.
        return 0.0
    reach = STEADY_DEVIATIONS * spread / ending.mean()
    return float(value - np.clip(value, -reach, reach))


def _excess(scaled: Array) -> float:
    return float(max(scaled.max() / LARGEST_GAIN, -scaled.min() / LARGEST_LOSS))
