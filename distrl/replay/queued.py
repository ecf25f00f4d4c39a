"""Episodes and rollouts, as the learner gets them from the queue."""

import numpy as np

from distrl.arrays import MASK, Array, Observation
from distrl.replay.chunk import Chunk, ReturnRule, stack_rows


class EpisodeRows:
    """The rows of several chunks, end to end. Each run ends in a row that is not `stepped`."""

    def __init__(self, chunks: list[Chunk], rule: ReturnRule, stack: int) -> None:
        self._chunks, self._rule, self._stack = chunks, rule, stack
        self.stepped = np.concatenate([chunk.stepped for chunk in chunks])
        self.owned = np.concatenate([chunk.owned for chunk in chunks])
        self.action = np.concatenate([chunk.action for chunk in chunks])
        self.columns = _joined([chunk.columns for chunk in chunks])
        self.frames = _joined([chunk.plain_frames() for chunk in chunks])
        self.ages = np.concatenate([chunk.ages() for chunk in chunks])
        self.rewards = np.concatenate([rule.rewards(chunk) for chunk in chunks])
        self.env_rewards = np.concatenate([chunk.reward for chunk in chunks])
        self.ends = np.concatenate([chunk.terminated | chunk.truncated for chunk in chunks])
        terminals = np.concatenate([rule.terminals(chunk) for chunk in chunks])
        self.discounts: Array = rule.gamma * (self.stepped & ~terminals)

    def observation(self, rows: Array) -> Observation:
        return {key: frames[self.places(key, rows)] for key, frames in self.frames.items()}

    def places(self, key: str, rows: Array) -> Array:
        """The rows of `frames[key]` that make up these rows' observations."""
        return rows if key == MASK else stack_rows(rows, self.ages[rows], self._stack)

    def returns(self, values: Array) -> Array:
        """Each row's discounted return. A truncated episode goes on with its last row's value."""
        additions = np.where(self.stepped, self.rewards, values).tolist()
        carries = self.discounts.tolist()
        returns, following = [], 0.0
        for addition, carry in zip(reversed(additions), reversed(carries), strict=True):
            following = addition + carry * following
            returns.append(following)
        return np.array(returns[::-1])

    def window_returns(self) -> Array:
        """Each step's n-step return, by a rule that bootstraps."""
        return np.concatenate([self._rule.windows(chunk).reward for chunk in self._chunks])


def _joined(tables: list[dict[str, Array]]) -> dict[str, Array]:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
