"""Versioned weights: named arrays, of which a follower fetches only those that changed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from distrl.arrays import Changes


class Store(Protocol):
    """Where published arrays and states live. Only their handles pass through the coordinator."""

    def put(self, value: Any) -> Any: ...

    def get(self, handles: list[Any]) -> list[Any]: ...


class LocalStore:
    """Within one process, an array is its own handle."""

    def put(self, value: Any) -> Any:
        return value

    def get(self, handles: list[Any]) -> list[Any]:
        return handles


@dataclass(frozen=True)
class Weights:
    version: int = 0
    """The updates that went into them."""
    serial: int = 0
    """How often the learner has published."""
    arrays: dict[str, tuple[int, Any]] = field(default_factory=dict)
    """For each name: the serial at which it last changed, and its handle."""

    def updated(self, version: int, changes: Changes, store: Store) -> "Weights":
        serial = self.serial + 1
        arrays = {name: held for name, held in self.arrays.items() if name not in changes}
        for name, array in changes.items():
            if array is not None:
                arrays[name] = (serial, store.put(array))
        return Weights(version, serial, arrays)


class Follower:
    """Keeps a model at the weights that it is shown, be they newer or older than its own."""

    def __init__(self, receive: Callable[[Changes], None], store: Store) -> None:
        self._receive, self._store = receive, store
        self._held: dict[str, int] = {}
        self.version = 0

    def follow(self, weights: Weights) -> None:
        wanted = {name: serial for name, (serial, _) in weights.arrays.items()}
        if wanted != self._held:
            changed = [name for name, serial in wanted.items() if self._held.get(name) != serial]
            arrays = self._store.get([weights.arrays[name][1] for name in changed])
            changes: Changes = dict.fromkeys(self._held.keys() - wanted.keys())
            self._receive(changes | dict(zip(changed, arrays, strict=True)))
        self._held, self.version = wanted, weights.version
