"""Model-free episodic control (Blundell et al. 2016): remember the best return of each state."""

import math
from typing import ClassVar

import numpy as np
import torch
from torch import nn

from distrl.agents.contract import CPU, Q_BEST, AgentSpec
from distrl.agents.episodic.dictionary import Dictionary
from distrl.agents.episodic.model import (
    EpisodicBehaviour,
    EpisodicModel,
    EpisodicSettings,
    visits_by_action,
)
from distrl.arrays import Array, State
from distrl.config.settings import AgentSettings, LearnerSettings, NetworkSettings
from distrl.config.values import Count
from distrl.networks.network import Network
from distrl.replay.data_spec import DataSpec, rule_of
from distrl.replay.episodes import Episodes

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


class Projection(Network):
    """It is drawn by the learner, and reaches every actor with the first weights."""

    def make_head(self, inputs: int, outputs: int) -> nn.Module:
        if inputs <= outputs:
            return nn.Identity()
        head = nn.Linear(inputs, outputs, bias=False).requires_grad_(False)
        head.weight.normal_(std=1 / math.sqrt(outputs))
        return head


class MfecTrainer:
    def __init__(self, model: EpisodicModel) -> None:
        self._model, self._writers = model, model.writers()
        self._metrics: dict[str, float] = {}

    def learn(self, episodes: Episodes, env_steps: int) -> None:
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


class Mfec:
    Settings: ClassVar[type[AgentSettings]] = MfecSettings
    actions: ClassVar[tuple[str, ...]] = ("discrete",)
    is_capturable: ClassVar[bool] = False

    def __init__(self, spec: AgentSpec) -> None:
        assert isinstance(spec.settings, MfecSettings)
        self.spec, self.settings = spec, spec.settings
        self.data_spec = DataSpec(rule_of(self.settings), replay=False, queue=True)

    def model(self, device: torch.device = CPU) -> EpisodicModel:
        codec, settings = self.spec.codec, self.settings
        return EpisodicModel(
            lambda: Projection(codec, _NO_LAYERS, settings.key_size),
            CPU,
            codec,
            settings,
            match_or_mean,
        )

    def behaviour(
        self, model: EpisodicModel, envs: int, rng: np.random.Generator
    ) -> EpisodicBehaviour:
        return EpisodicBehaviour(model, self.settings, self.spec.codec, envs, rng)

    def trainer(self, model: EpisodicModel, settings: LearnerSettings) -> MfecTrainer:
        return MfecTrainer(model)
