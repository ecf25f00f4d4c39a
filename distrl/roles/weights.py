"""Versioned weights: named arrays, of which a follower fetches only those that changed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from distrl.arrays import Array


class Store(Protocol):
    """Where published arrays live. Only their handles pass through the coordinator."""

    def put(self, array: Array) -> Any: ...

    def get(self, handles: list[Any]) -> list[Array]: ...


class LocalStore:
    """Within one process, an array is its own handle."""

    def put(self, array: Array) -> Any:
        return array

    def get(self, handles: list[Any]) -> list[Array]:
        return handles


@dataclass(frozen=True)
class Weights:
    version: int = 0
    """The updates made so far."""
    arrays: dict[str, tuple[int, Any]] = field(default_factory=dict)
    """For each name: how often it has been published, and its handle."""

    def updated(self, version: int, changed: dict[str, Array], store: Store) -> "Weights":
        arrays = dict(self.arrays)
        for name, array in changed.items():
            arrays[name] = (arrays.get(name, (0, None))[0] + 1, store.put(array))
        return Weights(version, arrays)


class Follower:
    """Keeps a model at the weights that it is shown."""

    def __init__(self, receive: Callable[[dict[str, Array]], None], store: Store) -> None:
        self._receive, self._store = receive, store
        self._held: dict[str, int] = {}
        self.version = 0

    def follow(self, weights: Weights) -> None:
        changed = [
            name for name, (count, _) in weights.arrays.items() if self._held.get(name) != count
        ]
        if changed:
            arrays = self._store.get([weights.arrays[name][1] for name in changed])
            self._receive(dict(zip(changed, arrays, strict=True)))
            self._held |= {name: weights.arrays[name][0] for name in changed}
        self.version = weights.version
