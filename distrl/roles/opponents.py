"""Whom the learning team meets: its latest weights, its past ones, and fixed opponents."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from distrl.agent.acting import ActingModel
from distrl.agent.builder import Builder
from distrl.arrays import Array, Changes
from distrl.envs.players.games import Side
from distrl.envs.players.matches import Against
from distrl.envs.players.sides import PolicySide
from distrl.envs.stepping.records import Episode
from distrl.roles.ratings import points
from distrl.roles.weights import PAST, Store, Weights, WeightsReceiver

EPSILON = 0.05
"""Of a `self` that has no distribution, which would otherwise play the same game every time."""
RATE, LEAST_WEIGHT = 0.02, 0.01
"""Of the running chance of beating a past policy, and of meeting one that is always beaten."""


class Share(NamedTuple):
    share: float
    make: Callable[[], Side] | None
    """None is `self`."""


def against(shares: Sequence[Share]) -> Against:
    """For an evaluation."""
    sides = [one.make() if one.make else None for one in shares] or [None]
    return lambda _, rng: sides[_drawn(rng, [one.share for one in shares] or [1])]


class Pool:
    """A process's copies of the past policies, oldest first. It fetches each once."""

    def __init__(self, agent: Builder, store: Store, device: torch.device) -> None:
        self._agent, self._device = agent, device
        self._receiver = WeightsReceiver(self._receive, store, past=True)
        self.sides: dict[int, Side] = {}
        """By the steps at which each was kept."""

    def follow(self, weights: Weights, may_lag: bool = False) -> None:
        self._receiver.follow(weights, may_lag)

    def frozen(self, arrays: dict[str, Array], only_acts: bool = False) -> Side:
        with torch.random.fork_rng(devices=[]):
            model = self._agent.model(self._device, only_acts)
        model.load_state_dict(arrays)
        acting = functools.partial(model.acting, model.can_sample)
        return PolicySide(acting, 0.0 if model.can_sample else EPSILON)

    def _receive(self, changes: Changes) -> None:
        for name, arrays in changes.items():
            if arrays is None:
                del self.sides[int(name.removeprefix(PAST))]
            else:
                self.sides[int(name.removeprefix(PAST))] = self.frozen(arrays)
        self.sides = dict(sorted(self.sides.items()))


class Sparring:
    """An actor's `Opponents`. A game keeps the side that it drew, whose weights never change.

    The games that begin in one rollout meet the same past policy, so that it acts in large batches.
    It is drawn with the weight (1 − p)², where p is the chance of beating it (Vinyals et al. 2019).
    """

    def __init__(
        self, shares: Sequence[Share], latest_share: float, pool: Pool, rng: np.random.Generator
    ) -> None:
        self._shares, self._latest_share = [one.share for one in shares], latest_share
        self._fixed, self._pool, self._rng = [one.make and one.make() for one in shares], pool, rng
        self._chances: dict[Side, float] = {}
        self._version: int | None = None

    def follow(self, weights: Weights, may_lag: bool, model: ActingModel, version: int) -> None:
        """Before each rollout. `model` has the learning team's weights, of that `version`."""
        if None not in self._fixed:
            return
        if version != self._version:
            self._version, self._latest = version, self._pool.frozen(model.state_dict(), True)
        self._pool.follow(weights, may_lag)
        self._chances = {one: self._chances.get(one, 0.5) for one in self._pool.sides.values()}
        odds = [(1 - chance) ** 2 + LEAST_WEIGHT for chance in self._chances.values()]
        self._past = list(self._chances)[_drawn(self._rng, odds)]

    def draw(self) -> Side:
        fixed = self._fixed[_drawn(self._rng, self._shares)]
        return fixed or (self._latest if self._rng.random() < self._latest_share else self._past)

    def played(self, side: Side, episode: Episode) -> None:
        if side in self._chances:
            self._chances[side] += RATE * (points(episode) - self._chances[side])


def _drawn(rng: np.random.Generator, weights: list[float]) -> int:
    totals = list(itertools.accumulate(weights))
    return bisect.bisect_left(totals, rng.random() * totals[-1])
