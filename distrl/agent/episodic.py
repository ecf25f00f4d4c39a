"""What MFEC and NEC share: a dictionary for each action, read through a network that gives keys."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrl.agent import (
    Agent,
    Count,
    Epsilon,
    LearnerModule,
    PolicyModule,
    Position,
    Step,
    Tensors,
    epsilon_greedy,
    epsilons,
)
from distrl.agent.modules import Tables
from distrl.arrays import MASK, Array, Changes, prefixed, under
from distrl.config import extras
from distrl.config.values import Linear
from distrl.networks.dictionary.dictionary import Dictionary
from distrl.networks.dictionary.writer import DictionaryWriter, Visits
from distrl.networks.network import Network
from distrl.replay.kinds.returns import ReturnBatch

CHANGES_PER_ENTRY = 2
"""While gradients move them, dictionaries are published after this many changes for each entry.
So publishing takes the same share of the learner's time, however large they grow."""


class Episodic(Agent):
    actions = ("discrete",)

    class Settings(Agent.Settings):
        epsilon: Epsilon = Linear(start=1.0, end=0.005, steps=10_000)
        """As for `dqn`."""
        exact_entries: Count = 2048
        """The newest entries of an action, up to about this many, are searched exactly. Older ones
        go into an approximate index."""
        probes: Count = 42
        """Cells that a search looks into, in an index of a million entries; fewer in a smaller
        one. More are slower, and miss fewer neighbours."""
        key_size: Count
        neighbors: Count
        capacity: Count

    def check_settings(self) -> None:
        if self.settings.capacity > self.settings.exact_entries:
            extras.require_present("faiss", self.settings.name)

    def exploration(self, position: Position) -> Any:
        return epsilons(self.settings.epsilon, position)


class EpisodicPolicy(PolicyModule):
    """Its dictionaries are published in blocks, and saved beside its `state_dict`."""

    def __init__(self, agent: Episodic, network: Network, key_size: int) -> None:
        super().__init__()
        self.network, self.settings, self._key_size = network, agent.settings, key_size
        self.dictionaries = [
            Dictionary(key_size, agent.settings.probes) for _ in range(agent.action_size)
        ]
        self.moved = 0
        """Entries that gradients have changed since the last publication."""
        self._has_published = False

    @property
    def entries(self) -> int:
        return sum(map(len, self.dictionaries))

    def estimate(self, dictionary: Dictionary, keys: Array, hashes: Array, slots: Array) -> Array:
        """Q [B], from the queries' keys and hashes, and their neighbours' slots [B, k]."""
        raise NotImplementedError

    def look_up(self, observation: Tensors) -> tuple[Array, Array, Array]:
        """Keys, hashes and Q. An action with no entry has +inf, so that it is tried first."""
        keys = self.network(observation).detach().contiguous().cpu().numpy()
        seen = {key: values.cpu().numpy() for key, values in observation.items()}
        hashes = hashes_of([seen[part.key] for part in self.network.encoder.parts])
        q = np.full((len(keys), len(self.dictionaries)), np.inf, np.float32)
        for action, dictionary in enumerate(self.dictionaries):
            if len(dictionary):
                slots = dictionary.nearest(keys, self.settings.neighbors)
                q[:, action] = self.estimate(dictionary, keys, hashes, slots)
        return keys, hashes, np.where(seen[MASK], q, -np.inf) if MASK in seen else q

    def forward(self, observation: Tensors, state: Tensors, explore: Tensor | None) -> Step:
        keys, hashes, q = self.look_up(observation)
        if explore is None:  # The hash breaks ties, so no action is favoured and a policy repeats.
            return Step(torch.from_numpy(best_action(q, hashes)))
        greedy = torch.from_numpy(best_action(q, torch.randint(2**62, [len(q)]).numpy()))
        action = epsilon_greedy(greedy, torch.from_numpy(q), explore.cpu())
        taken = np.nan_to_num(q[np.arange(len(q)), action.numpy()], posinf=0.0)
        found = {"key": torch.from_numpy(keys), "hash": torch.tensor(hashes)}
        return Step(action, None, found, torch.from_numpy(taken), torch.from_numpy(best_known(q)))

    def q_values(self, observation: Tensors) -> Tensor:
        return torch.from_numpy(self.look_up(observation)[2])

    def value(self, observation: Tensors) -> Tensor:
        return torch.from_numpy(best_known(self.look_up(observation)[2]))

    def should_publish(self) -> bool:
        return not self.moved or self.moved >= CHANGES_PER_ENTRY * self.entries

    def publish_changes(self) -> Changes:
        learns = any(one.requires_grad for one in self.parameters())
        changes = super().publish_changes() if learns or not self._has_published else {}
        for action, dictionary in enumerate(self.dictionaries):
            changes |= prefixed(f"dictionaries/{action}", dictionary.publish())
        self.moved, self._has_published = 0, True
        return changes

    def receive_changes(self, changes: Changes) -> None:
        super().receive_changes(changes)
        for action, dictionary in enumerate(self.dictionaries):
            if own := under(f"dictionaries/{action}", changes):
                dictionary.receive(own)

    def saved_arrays(self) -> dict[str, Array]:
        arrays = super().saved_arrays()
        for action, dictionary in enumerate(self.dictionaries):
            arrays |= prefixed(f"dictionaries/{action}", dictionary.state_dict())
        return arrays

    def load_saved_arrays(self, arrays: dict[str, Array]) -> None:
        super().load_saved_arrays({name: one for name, one in arrays.items() if "/" not in name})
        for action, dictionary in enumerate(self.dictionaries):
            dictionary.load_state_dict(under(f"dictionaries/{action}", arrays))
            if len(dictionary) > self.settings.capacity:
                raise ValueError(
                    f"a dictionary has {len(dictionary):,} entries, above agent.capacity"
                )

    def table_sizes(self) -> Tables:
        count, size = len(self.dictionaries), self._key_size
        # A key is in its column, and at half the size in the index. The rest is small.
        nbytes = 6 * size + 20
        return Tables(
            f"{count} dictionaries, with keys of {size}", count * self.settings.capacity, nbytes
        )


class EpisodicLearner(LearnerModule):
    def __init__(self, policy: EpisodicPolicy) -> None:
        super().__init__(policy)
        limits = policy.settings.capacity, policy.settings.exact_entries
        self.writers = [DictionaryWriter(one, *limits) for one in policy.dictionaries]

    def saved_arrays(self) -> dict[str, Array]:
        arrays = super().saved_arrays()
        for action, writer in enumerate(self.writers):
            arrays |= prefixed(f"writers/{action}", writer.state_dict())
        return arrays

    def load_saved_arrays(self, arrays: dict[str, Array]) -> None:
        super().load_saved_arrays({name: one for name, one in arrays.items() if "/" not in name})
        for action, writer in enumerate(self.writers):
            writer.load_state_dict(under(f"writers/{action}", arrays))


def hashes_of(parts: list[Array]) -> Array:
    """[B]: 64 bits for each observation."""
    # Adding zero turns −0.0 into the 0.0 that it equals.
    parts = [part + 0 if part.dtype.kind == "f" else part for part in parts]
    rows = zip(*parts, strict=True)
    digests = (hashlib.sha256(b"".join(map(np.ndarray.tobytes, row))).digest() for row in rows)
    return np.frombuffer(b"".join(digest[:8] for digest in digests), "<i8")


def best_action(q: Array, lots: Array) -> Array:
    """Of each row's largest, the one on which its lot, any integer, falls."""
    ties = (q == q.max(axis=1, keepdims=True)).cumsum(axis=1)
    action: Array = (ties > (lots % ties[:, -1].clip(1))[:, None]).argmax(axis=1)
    return action


def best_known(q: Array) -> Array:
    """The largest Q among the actions that have entries, or else 0."""
    best = np.where(np.isfinite(q), q, -np.inf).max(axis=1)
    return np.where(np.isfinite(best), best, np.float32(0))


def visits_by_action(batch: ReturnBatch) -> Iterator[tuple[int, Visits]]:
    for action in np.unique(batch.action).tolist():
        own = batch.action == action
        yield (
            action,
            Visits(batch.extras["key"][own], batch.extras["hash"][own], batch.returns[own]),
        )
