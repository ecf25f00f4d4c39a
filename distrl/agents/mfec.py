"""Model-free episodic control (Blundell et al. 2016): remember the best return of each state."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from torch import nn

from distrl.agent import Count, Progress, Update
from distrl.agent.episodic import Episodic, EpisodicLearner, EpisodicPolicy, visits_by_action
from distrl.arrays import Array
from distrl.config.settings import NetworkSettings
from distrl.networks.dictionary.dictionary import Dictionary
from distrl.networks.network import Network
from distrl.replay.kinds.returns import ReturnBatch, Returns

_NO_LAYERS = NetworkSettings(encoder="flat", hidden=[], normalize=False)


class Mfec(Episodic):
    preset: ClassVar[Mapping[str, Any]] = {"extends": "mfec"}

    class Settings(Episodic.Settings):
        # A value only ever rises, so one from another rule of returns could stay for good.
        fixed = (*Episodic.Settings.fixed, "gamma", "reward_clip", "terminal_on_life_loss")

        key_size: Count = 64
        """An observation with more numbers than this is projected down to so many, at random."""
        neighbors: Count = 11
        """Q of a new observation is the mean value of this many nearest entries."""
        capacity: Count = 1_000_000
        """Entries for each action. Past that, the least recently used go."""

    def data(self) -> Returns:
        return Returns()

    def make_policy(self) -> "MfecPolicy":
        """The learner draws the projection, which reaches every actor with the first weights."""
        size = self.settings.key_size
        network = Network(self._spec.codec, _NO_LAYERS, size)
        network.head = nn.Identity()
        if network.width > size:
            network.head = nn.Linear(network.width, size, bias=False).requires_grad_(False)
            network.head.weight.normal_(std=1 / math.sqrt(size))
        return MfecPolicy(self, network, min(size, network.width))

    def make_learner(self, policy: "MfecPolicy") -> "MfecLearner":
        return MfecLearner(policy)


def highest_return(old: Array, entry: Array, returns: Array) -> Array:
    """MFEC's write rule."""
    values = old.copy()
    np.fmax.at(values, entry, returns)
    return values


class MfecPolicy(EpisodicPolicy):
    def estimate(self, dictionary: Dictionary, keys: Array, hashes: Array, slots: Array) -> Array:
        """The observation's own value, which is among its nearest if it has one, or their mean."""
        found, slots = slots >= 0, slots.clip(0)
        matches = found & (dictionary.hashes.take(slots) == hashes[:, None])
        counted = np.where(matches.any(axis=1, keepdims=True), matches, found)
        total = (dictionary.values.take(slots) * counted).sum(axis=1, dtype=float)
        mean: Array = total / counted.sum(axis=1).clip(1)
        return mean


class MfecLearner(EpisodicLearner):
    def update(self, batch: ReturnBatch, progress: Progress) -> Update:
        for action, visits in visits_by_action(batch):
            self.writers[action].write(visits, highest_return, refresh_keys=False)
        return Update(metrics={"value": batch.returns.mean(), "entries": self.policy.entries})
