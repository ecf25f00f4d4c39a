"""Model-free episodic control (Blundell et al. 2016): remember the best return of each state."""

import functools
import math

import numpy as np
import torch
from torch import nn

from distrl.agent.builder import Q_BEST
from distrl.agent.episodic import (
    EpisodicBuilder,
    EpisodicModel,
    EpisodicSettings,
    visits_by_action,
)
from distrl.arrays import Array, State
from distrl.config.settings import NetworkSettings
from distrl.config.values import Count
from distrl.envs.spaces.codec import Codec
from distrl.networks.devices import CPU
from distrl.networks.dictionary.dictionary import Dictionary
from distrl.networks.network import Network
from distrl.replay.data_spec import DataSpec, rule_of
from distrl.replay.episodes import EpisodeRows

_NO_LAYERS = NetworkSettings(encoder="flat", hidden=[], normalize=False)


class MfecSettings(EpisodicSettings):
    # A value only ever rises, so one from another rule of returns could stay for good.
    fixed = (*EpisodicSettings.fixed, "gamma", "reward_clip", "terminal_on_life_loss")

    key_size: Count = 64
    """An observation with more numbers than this is projected down to so many, at random."""
    neighbors: Count = 11
    """Q of a new observation is the mean value of this many nearest entries."""
    capacity: Count = 1_000_000
    """Entries for each action. Past that, the least recently used go."""


def highest_return(old: Array, entry: Array, returns: Array) -> Array:
    """MFEC's write rule."""
    values = old.copy()
    np.fmax.at(values, entry, returns)
    return values


def match_or_mean(dictionary: Dictionary, keys: Array, hashes: Array, slots: Array) -> Array:
    """The observation's own value, which is among its nearest if it has one, or else their mean."""
    found, slots = slots >= 0, slots.clip(0)
    matches = found & (dictionary.hashes.take(slots) == hashes[:, None])
    counted = np.where(matches.any(axis=1, keepdims=True), matches, found)
    total = (dictionary.values.take(slots) * counted).sum(axis=1, dtype=float)
    mean: Array = total / counted.sum(axis=1).clip(1)
    return mean


def projection(codec: Codec, size: int) -> Network:
    """It is drawn by the learner, and reaches every actor with the first weights."""
    network = Network(codec, _NO_LAYERS, size)
    network.head = nn.Identity()
    if network.width > size:
        network.head = nn.Linear(network.width, size, bias=False).requires_grad_(False)
        network.head.weight.normal_(std=1 / math.sqrt(size))
    return network


class MfecTrainer:
    def __init__(self, model: EpisodicModel) -> None:
        self._model, self._writers = model, model.writers()
        self._metrics: dict[str, float] = {}

    def learn(self, episodes: EpisodeRows, env_steps: int) -> None:
        returns = episodes.returns(episodes.columns[Q_BEST])[episodes.stepped]
        for action, visits in visits_by_action(episodes, returns):
            self._writers[action].write(visits, highest_return, refresh_keys=False)
        self._metrics = {"value": float(returns.mean()), "entries": self._model.entries}

    def metrics(self) -> dict[str, float]:
        return self._metrics

    def state_dict(self) -> State:
        return {"keepers": [writer.state_dict() for writer in self._writers]}

    def load_state_dict(self, state: State) -> None:
        for writer, own in zip(self._writers, state["keepers"], strict=True):
            writer.load_state_dict(own)


class Mfec(EpisodicBuilder):
    Settings = MfecSettings

    @functools.cached_property
    def data_spec(self) -> DataSpec:
        return DataSpec(rule_of(self.settings), replay=False, queue=True)

    def model(self, device: torch.device = CPU, only_acts: bool = False) -> EpisodicModel:
        network = projection(self.spec.codec, self.settings.key_size)
        return EpisodicModel(network, CPU, self.spec.codec, self.settings, match_or_mean)

    def trainer(self, model: EpisodicModel, for_graph: bool = False) -> MfecTrainer:
        return MfecTrainer(model)
