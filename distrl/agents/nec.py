"""Neural episodic control (Pritzel et al. 2017): dictionaries whose keys are learned."""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from pydantic import Field

from distrl.agent import Batch, Count, Epsilon, Fraction, Positive, Progress, Tensors, Update
from distrl.agent.episodic import Episodic, EpisodicLearner, EpisodicPolicy, visits_by_action
from distrl.arrays import Array
from distrl.config.values import Linear
from distrl.networks.dictionary.columns import Column
from distrl.networks.dictionary.dictionary import Dictionary
from distrl.networks.optimizer import Optimizer
from distrl.replay.kinds.returns import ReplayedReturns, ReturnBatch


class Nec(Episodic):
    preset: ClassVar[Mapping[str, Any]] = {"extends": "nec"}

    class Settings(Episodic.Settings):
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

    def data(self) -> ReplayedReturns:
        return ReplayedReturns(self.settings.n_step)

    def make_policy(self) -> "NecPolicy":
        return NecPolicy(self, self.network(self.settings.key_size), self.settings.key_size)

    def make_learner(self, policy: "NecPolicy") -> "NecLearner":
        return NecLearner(self, policy)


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


class NecPolicy(EpisodicPolicy):
    def estimate(self, dictionary: Dictionary, keys: Array, hashes: Array, slots: Array) -> Array:
        return kernel_at(dictionary, keys, slots, self.settings.delta).q


class NecLearner(EpisodicLearner):
    def __init__(self, agent: Nec, policy: NecPolicy) -> None:
        super().__init__(policy)
        self.optimizer = agent.optimizer(policy.parameters())
        self._descents = [Descent(one, self.optimizer) for one in policy.dictionaries]

    def prepare(self, episodes: ReturnBatch, progress: Progress) -> Tensors:
        rule = functools.partial(running_return, rate=self.policy.settings.write_rate)
        for action, visits in visits_by_action(episodes):
            new = self.writers[action].write(visits, rule, refresh_keys=True)
            self._descents[action].mean_squares.put(new, 0.0)
        return {}

    def update(self, batch: Batch, progress: Progress) -> Update:
        """The loss is the mean of ½ · weight · error². `batch.reward` is the whole return."""
        keys = self.policy.network(batch.observation)
        queries, actions, returns, weights = (
            tensor.detach().cpu().numpy()
            for tensor in (keys, batch.action, batch.reward, batch.importance)
        )
        lr = float(self.optimizer.lr)
        factor = progress.reward_factor  # The dictionaries keep the env's units.
        errors, by_queries = np.zeros_like(returns), np.zeros_like(queries)
        for action in np.unique(actions).tolist():
            rows, dictionary = (actions == action).nonzero()[0], self.policy.dictionaries[action]
            if not len(dictionary):
                continue  # Its first episode is still in the queue.
            slots = dictionary.nearest(queries[rows], self.policy.settings.neighbors)
            kernel = kernel_at(dictionary, queries[rows], slots, self.policy.settings.delta)
            errors[rows] = factor * (kernel.q - returns[rows])
            by_queries[rows], *by_entries = kernel.backward(
                factor * errors[rows] * weights[rows] / len(errors)
            )
            touched, by_keys, by_values = _summed(slots, *by_entries)
            self._descents[action].step(touched, by_keys, by_values / factor, lr, 1 / factor)
            self.writers[action].touch(touched)
            self.policy.moved += len(touched)
        self.optimizer.minimize((keys * torch.from_numpy(by_queries).to(keys.device)).sum())
        loss, value = (weights * errors**2).mean() / 2, (errors + factor * returns).mean()
        metrics = {"loss": loss, "value": value, "gradient_norm": self.optimizer.gradient_norm}
        return Update(torch.from_numpy(errors), metrics | {"entries": self.policy.entries})

    def saved_arrays(self) -> dict[str, Array]:
        own = {f"mean_squares/{i}": one.mean_squares.rows() for i, one in enumerate(self._descents)}
        return super().saved_arrays() | own

    def load_saved_arrays(self, arrays: dict[str, Array]) -> None:
        super().load_saved_arrays(arrays)
        for action, descent in enumerate(self._descents):
            descent.mean_squares.load(arrays[f"mean_squares/{action}"])


def _summed(slots: Array, by_keys: Array, by_values: Array) -> tuple[Array, Array, Array]:
    """The distinct slots, each with the sum of its derivatives. Those of padding are zero."""
    touched, places = np.unique(slots.ravel(), return_inverse=True)
    keys = torch.zeros(len(touched), by_keys.shape[-1])
    keys.index_add_(0, torch.from_numpy(places), torch.from_numpy(by_keys).flatten(0, 1))
    values, real = np.bincount(places, by_values.ravel()).astype(np.float32), touched >= 0
    return touched[real], keys.numpy()[real], values[real]
