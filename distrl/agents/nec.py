"""Neural episodic control (Pritzel et al. 2017): dictionaries whose keys are learned."""

import dataclasses
import functools
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from distrl.agent import Batch
from distrl.agent.builder import Q_BEST
from distrl.agent.episodic import (
    EpisodicBuilder,
    EpisodicModel,
    EpisodicSettings,
    visits_by_action,
)
from distrl.arrays import Array, State
from distrl.config.epsilon import Epsilon
from distrl.config.settings import LearnerSettings
from distrl.config.values import Count, Fraction, Linear, Positive, value_at
from distrl.networks.devices import CPU
from distrl.networks.dictionary.columns import Column
from distrl.networks.dictionary.dictionary import Dictionary
from distrl.networks.network import Network
from distrl.networks.optimizer import Optimizer
from distrl.networks.state import load_optimizer_state, optimizer_state
from distrl.replay.data_spec import DataSpec, rule_of
from distrl.replay.episodes import EpisodeRows


class NecSettings(EpisodicSettings):
    epsilon: Epsilon = Linear(start=1.0, end=0.001, steps=10_000)
    """As for `dqn`."""
    probes: Count = 16
    """As for `mfec`."""
    key_size: Count = 128
    """The width of the network's output."""
    neighbors: Count = 50
    """Q is a weighted mean of the values of this many nearest entries."""
    capacity: Count = 500_000
    """Entries for each action. Past that, the least recently used go."""
    n_step: Annotated[Count, Field(le=10_000)] = 100
    """Rewards summed before bootstrapping from max Q, as it was while acting."""
    delta: Positive = 1e-3
    """A neighbour's weight is 1 / (squared distance + this)."""
    write_rate: Fraction = 0.1
    """How far a known observation's value moves towards its new return."""


def running_return(old: Array, entry: Array, returns: Array, rate: float) -> Array:
    """NEC's write rule, Q += rate · (R − Q) for each visit in turn. A new entry starts at R."""
    order, visits = entry.argsort(kind="stable"), np.bincount(entry)
    entry, returns, ends = entry[order], returns[order], visits.cumsum()
    later_visits = ends[entry] - 1 - np.arange(len(entry))
    start = np.where(np.isnan(old), returns[ends - visits], old)
    added = np.bincount(entry, rate * (1 - rate) ** later_visits * returns)
    values: Array = (1 - rate) ** visits * start + added
    return values


class Kernel:
    """Q [B] from queries [B, D], and their neighbours' keys [B, k, D] and values [B, k]."""

    def __init__(self, queries: Array, keys: Array, values: Array, found: Array, delta: float):
        self._offsets, self._values = keys - queries[:, None], values
        self._closeness = found / (np.einsum("bkd,bkd->bk", self._offsets, self._offsets) + delta)
        total = self._closeness.sum(axis=1, keepdims=True)
        self._weights = self._closeness / np.where(total > 0, total, 1)
        self.q: Array = np.einsum("bk,bk->b", self._weights, values)

    def backward(self, by_q: Array) -> tuple[Array, Array, Array]:
        """From a loss's derivative by Q, those by the queries, the keys and the values."""
        by_values = by_q[:, None] * self._weights
        by_distances = by_values * self._closeness * (self.q[:, None] - self._values)
        by_keys = self._offsets * (2 * by_distances[..., None])
        return -by_keys.sum(axis=1), by_keys, by_values


def kernel_at(dictionary: Dictionary, queries: Array, slots: Array, delta: float) -> Kernel:
    filled = slots.clip(0)
    keys, values = dictionary.keys.take(filled), dictionary.values.take(filled)
    return Kernel(queries, keys, values, slots >= 0, delta)


class Descent:
    """RMSprop on the entries that were neighbours. Each keeps one mean square for its key, and one
    for its value, which decay only when it is touched."""

    def __init__(self, dictionary: Dictionary, optimizer: Optimizer) -> None:
        self._dictionary, self._optimizer = dictionary, optimizer
        self.mean_squares = Column((2,), np.float32)
        self.mean_squares.put(np.arange(len(dictionary)), 0.0)

    def step(self, slots: Array, by_keys: Array, by_values: Array, lr: float, unit: float) -> None:
        """`slots` are distinct. `by_values` is by values that are measured in `unit`."""
        dictionary, decay = self._dictionary, self._optimizer.square_decay
        key_squares = np.einsum("nd,nd->n", by_keys, by_keys) / by_keys.shape[1]
        squares = np.stack([key_squares, by_values**2], axis=1)
        means = decay * self.mean_squares.take(slots) + (1 - decay) * squares
        self.mean_squares.put(slots, means)
        rates = lr / self._optimizer.root(torch.from_numpy(means)).numpy()
        dictionary.move(slots, dictionary.keys.take(slots) - rates[:, :1] * by_keys)
        dictionary.values.put(slots, dictionary.values.take(slots) - unit * rates[:, 1] * by_values)


class NecTrainer:
    def __init__(
        self, model: EpisodicModel, settings: NecSettings, learner: LearnerSettings
    ) -> None:
        self._model, self._settings, self.observe = model, settings, model.observe
        self.optimizer = Optimizer(model.module.train().parameters(), learner)
        self.optimizer.compile()
        self._writers = model.writers()
        self._descents = [Descent(one, self.optimizer) for one in model.dictionaries]
        self._metrics: dict[str, float] = {}

    def learn(self, episodes: EpisodeRows, env_steps: int) -> None:
        steps = episodes.stepped
        self._model.fit_reward_scale(episodes.rewards[steps], episodes.discounts[steps], 1)
        rule = functools.partial(running_return, rate=self._settings.write_rate)
        for action, visits in visits_by_action(episodes, episodes.window_returns()):
            new = self._writers[action].write(visits, rule, refresh_keys=True)
            self._descents[action].mean_squares.put(new, 0.0)

    def update(self, batch: Batch, env_steps: int) -> Tensor:
        """The loss is the mean of ½ · weight · error². `batch.reward` is the whole return."""
        keys = self._model.module(batch.observation)
        queries, actions, returns, weights = (
            tensor.detach().cpu().numpy()
            for tensor in (keys, batch.action, batch.reward, batch.importance)
        )
        lr = self.optimizer.lr = value_at(self.optimizer.schedule, env_steps)
        factor = self._model.reward_scale.factor  # The dictionaries keep the env's units.
        errors, by_queries = np.zeros_like(returns), np.zeros_like(queries)
        for action in np.unique(actions).tolist():
            rows, dictionary = (actions == action).nonzero()[0], self._model.dictionaries[action]
            if not len(dictionary):
                continue  # Its first episode is still in the queue.
            slots = dictionary.nearest(queries[rows], self._settings.neighbors)
            kernel = kernel_at(dictionary, queries[rows], slots, self._settings.delta)
            errors[rows] = factor * (kernel.q - returns[rows])
            by_queries[rows], *by_entries = kernel.backward(
                factor * errors[rows] * weights[rows] / len(errors)
            )
            touched, by_keys, by_values = _summed(slots, *by_entries)
            self._descents[action].step(touched, by_keys, by_values / factor, lr, 1 / factor)
            self._writers[action].touch(touched)
            self._model.moved += len(touched)
        self.optimizer.minimize((keys * torch.from_numpy(by_queries).to(keys.device)).sum())
        loss, value = (weights * errors**2).mean() / 2, (errors + factor * returns).mean()
        self._metrics = {"loss": float(loss), "value": float(value)}
        return torch.from_numpy(errors)

    def metrics(self) -> dict[str, float]:
        norm = {"gradient_norm": float(self.optimizer.gradient_norm)} if self._metrics else {}
        return self._metrics | norm | {"entries": self._model.entries}

    def state_dict(self) -> State:
        return {
            "optimizer": optimizer_state(self.optimizer, self._model.module),
            "keepers": [writer.state_dict() for writer in self._writers],
            "mean_squares": [descent.mean_squares.rows() for descent in self._descents],
        }

    def load_state_dict(self, state: State) -> None:
        load_optimizer_state(self.optimizer, self._model.module, state["optimizer"])
        for action, writer in enumerate(self._writers):
            writer.load_state_dict(state["keepers"][action])
            self._descents[action].mean_squares.load(state["mean_squares"][action])


def _summed(slots: Array, by_keys: Array, by_values: Array) -> tuple[Array, Array, Array]:
    """The distinct slots, each with the sum of its derivatives. Those of padding are zero."""
    touched, places = np.unique(slots.ravel(), return_inverse=True)
    keys = torch.zeros(len(touched), by_keys.shape[-1])
    keys.index_add_(0, torch.from_numpy(places), torch.from_numpy(by_keys).flatten(0, 1))
    values, real = np.bincount(places, by_values.ravel()).astype(np.float32), touched >= 0
    return touched[real], keys.numpy()[real], values[real]


class Nec(EpisodicBuilder):
    Settings = NecSettings

    @functools.cached_property
    def data_spec(self) -> DataSpec:
        rule = dataclasses.replace(rule_of(self.settings, self.settings.n_step), bootstrap=Q_BEST)
        return DataSpec(rule, replay=True, queue=True)

    def model(self, device: torch.device = CPU, only_acts: bool = False) -> EpisodicModel:
        spec, settings = self.spec, self.settings
        return EpisodicModel(
            Network(spec.codec, spec.network, settings.key_size),
            device,
            spec.codec,
            settings,
            lambda dictionary, keys, _, slots: kernel_at(dictionary, keys, slots, settings.delta).q,
        )

    def trainer(self, model: EpisodicModel, for_graph: bool = False) -> NecTrainer:
        return NecTrainer(model, self.settings, self.spec.learner)
