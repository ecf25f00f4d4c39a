"""What MFEC and NEC share: a dictionary for each action, read through a network that gives keys."""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from distrl.agent import AgentSpec
from distrl.agent.builder import Q_BEST, Q_TAKEN, Decision, Footprint, GreedyPolicy
from distrl.agent.model import TorchModel
from distrl.arrays import MASK, Array, Changes, Observation, prefixed, under
from distrl.config.epsilon import Epsilon, epsilons
from distrl.config.settings import AgentSettings
from distrl.config.values import Count, Linear, Position
from distrl.envs.spaces.codec import Codec
from distrl.errors import InputError
from distrl.networks.devices import as_tensors
from distrl.networks.dictionary.dictionary import Dictionary
from distrl.networks.dictionary.writer import DictionaryWriter, Visits
from distrl.networks.network import Network
from distrl.replay.episodes import EpisodeRows

KEY, HASH = "key", "hash"
"""The columns that actors record for the dictionaries."""
CHANGES_PER_ENTRY = 2
"""While gradients move them, dictionaries are published after this many changes for each entry.
So publishing takes the same share of the learner's time, however large they grow."""

Estimate = Callable[[Dictionary, Array, Array, Array], Array]
"""Q [B], from a dictionary, the queries' keys and hashes, and their neighbours' slots [B, k]."""


class EpisodicSettings(AgentSettings):
    epsilon: Epsilon = Linear(start=1.0, end=0.005, steps=10_000)
    """As for `dqn`."""
    exact_entries: Count = 2048
    """The newest entries of an action, up to about this many, are searched exactly. Older ones go
    into an approximate index."""
    probes: Count = 42
    """Cells that a search looks into, in an index of a million entries; fewer in a smaller one.
    More are slower, and miss fewer neighbours."""
    key_size: Count
    neighbors: Count
    capacity: Count


class EpisodicModel(TorchModel[Network]):
    def __init__(
        self,
        network: Network,
        device: torch.device,
        codec: Codec,
        settings: EpisodicSettings,
        estimate: Estimate,
    ) -> None:
        super().__init__(network, device, settings)
        self._settings, self._estimate = settings, estimate
        self._parts = [part.key for part in codec.parts]
        has_head = isinstance(network.head, torch.nn.Linear)
        self._key_size = settings.key_size if has_head else network.width
        self._learns = any(one.requires_grad for one in network.parameters())
        self.dictionaries = [
            Dictionary(self._key_size, settings.probes) for _ in range(codec.actions.size)
        ]
        self.moved = 0
        """Entries that gradients have changed since the last publication."""
        self._has_published = False

    @property
    def entries(self) -> int:
        return sum(map(len, self.dictionaries))

    def writers(self) -> list[DictionaryWriter]:
        capacity, exact = self._settings.capacity, self._settings.exact_entries
        return [DictionaryWriter(dictionary, capacity, exact) for dictionary in self.dictionaries]

    def look_up(self, observation: Observation) -> tuple[Array, Array, Array]:
        """Keys, hashes and Q. An action with no entry has +inf, so that it is tried first."""
        with torch.inference_mode():
            keys = self.module(as_tensors(observation, self.device)).contiguous().cpu().numpy()
        hashes = hashes_of([observation[part] for part in self._parts])
        q = np.full((len(keys), len(self.dictionaries)), np.inf, np.float32)
        for action, dictionary in enumerate(self.dictionaries):
            if len(dictionary):
                slots = dictionary.nearest(keys, self._settings.neighbors)
                q[:, action] = self._estimate(dictionary, keys, hashes, slots)
        return keys, hashes, np.where(observation[MASK], q, -np.inf) if MASK in observation else q

    def q_values(self, observation: Observation) -> Array:
        return self.look_up(observation)[2]

    def greedy(self, observation: Observation) -> Array:
        """The observation's hash breaks ties, so no action is favoured and a policy repeats."""
        _, hashes, q = self.look_up(observation)
        return best_action(q, hashes)

    def greedy_policy(self, envs: int) -> GreedyPolicy:
        return lambda observation, *_: self.greedy(observation)

    def values(self, observation: Observation) -> Array:
        return best_known(self.q_values(observation))

    def exportable(self) -> torch.nn.Module:
        raise InputError(
            f"{self._settings.name} cannot be exported: it acts by an approximate search of its "
            "dictionaries and by hashes of observations, and ONNX has neither. Ship its "
            ".safetensors file, which distrl.load_policy opens without Ray."
        )

    def is_due(self) -> bool:
        return not self.moved or self.moved >= CHANGES_PER_ENTRY * self.entries

    def publish(self) -> Changes:
        changes = super().publish() if self._learns or not self._has_published else {}
        for action, dictionary in enumerate(self.dictionaries):
            changes |= prefixed(f"dictionaries/{action}", dictionary.publish())
        self.moved, self._has_published = 0, True
        return changes

    def receive(self, changes: Changes) -> None:
        super().receive(changes)
        for action, dictionary in enumerate(self.dictionaries):
            if own := under(f"dictionaries/{action}", changes):
                dictionary.receive(own)

    def footprint(self) -> Footprint:
        network, count = super().footprint(), len(self.dictionaries)
        keys = network.description if self._learns else "no learned layer"
        return network._replace(
            description=f"{keys}; {count} dictionaries, with keys of {self._key_size}",
            entries=count * self._settings.capacity,
            # A key is in its column, and at half the size in the index. The rest is small.
            entry_bytes=6 * self._key_size + 20,
        )

    def state_dict(self) -> dict[str, Array]:
        state = super().state_dict()
        for action, dictionary in enumerate(self.dictionaries):
            state |= prefixed(f"dictionaries/{action}", dictionary.state_dict())
        return state

    def load_state_dict(self, state: dict[str, Array]) -> None:
        super().load_state_dict(
            {name: array for name, array in state.items() if not name.startswith("dictionaries/")}
        )
        for action, dictionary in enumerate(self.dictionaries):
            dictionary.load_state_dict(under(f"dictionaries/{action}", state))
            if len(dictionary) > self._settings.capacity:
                raise ValueError(
                    f"a dictionary has {len(dictionary):,} entries, above agent.capacity"
                )


class EpisodicBehaviour:
    def __init__(
        self,
        model: EpisodicModel,
        settings: EpisodicSettings,
        codec: Codec,
        rng: np.random.Generator,
    ) -> None:
        self._model, self._setting, self._actions = model, settings.epsilon, codec.actions
        self._rng = rng
        self.epsilon: Array | float = 0.0

    def follow(self, position: Position) -> None:
        self.epsilon = epsilons(self._setting, position)

    def peek(self, observation: Observation, reward: Array) -> dict[str, Array]:
        return self.act(observation, np.zeros(0, bool)).columns

    def act(self, observation: Observation, first: Array, reward: Array | None = None) -> Decision:
        keys, hashes, q = self._model.look_up(observation)
        greedy = best_action(q, self._rng.integers(2**62, size=len(q)))
        random = self._actions.random(self._rng, len(q), observation.get(MASK))
        action = np.where(self._rng.random(len(q)) < self.epsilon, random, greedy)
        taken = np.nan_to_num(q[np.arange(len(q)), action], posinf=0.0)
        return Decision(action, {KEY: keys, HASH: hashes, Q_TAKEN: taken, Q_BEST: best_known(q)})


class EpisodicBuilder:
    actions = ("discrete",)
    why_eager: str | None = "the search of a dictionary runs on the CPU"

    def __init__(self, spec: AgentSpec) -> None:
        self.spec = spec
        self.settings: Any = spec.settings

    def check_settings(self) -> None:
        pass

    def exploration_settings(self) -> set[str]:
        return {"epsilon"}

    def with_spec(self, spec: AgentSpec) -> Any:
        return type(self)(spec)

    def behaviour(
        self, model: EpisodicModel, envs: int, rng: np.random.Generator
    ) -> EpisodicBehaviour:
        return EpisodicBehaviour(model, self.settings, self.spec.codec, rng)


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


def visits_by_action(episodes: EpisodeRows, returns: Array) -> Iterator[tuple[int, Visits]]:
    """`returns` has one for each step."""
    rows = episodes.stepped.nonzero()[0]
    actions = episodes.action[rows]
    for action in np.unique(actions).tolist():
        own = rows[actions == action]
        keys, hashes = episodes.columns[KEY][own], episodes.columns[HASH][own]
        yield action, Visits(keys, hashes, returns[actions == action])
