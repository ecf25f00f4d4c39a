"""Versioned weights: named arrays, of which a role fetches only those that changed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from distrl.arrays import SAVED_ONLY, Changes

PAST = "past/"
"""It leads the name of each past policy of self-play, which travels with the weights."""
SECONDS_TO_FETCH = 60.0
SECONDS_BEFORE_LAGGING = 2.0


class Store(Protocol):
    """Where published arrays and states live. Only their handles pass through the coordinator."""

    def put(self, value: Any) -> Any: ...

    def get(self, handles: list[Any], seconds: float = SECONDS_TO_FETCH) -> list[Any]:
        """Raises `TimeoutError` if they take longer to arrive."""


class LocalStore:
    """Within one process, an array is its own handle."""

    def put(self, value: Any) -> Any:
        return value

    def get(self, handles: list[Any], seconds: float = SECONDS_TO_FETCH) -> list[Any]:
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


class WeightsReceiver:
    """Keeps a model at the weights that it is shown, be they newer or older than its own."""

    def __init__(
        self,
        receive: Callable[[Changes], None],
        store: Store,
        only_acts: bool = False,
        past: bool = False,
    ) -> None:
        """With `past`, it takes the past policies in place of the model's own arrays."""
        self._takes_past = past
        self._skipped = SAVED_ONLY if only_acts else None
        self._receive, self._store = receive, store
        self._held: dict[str, int] = {}
        self._patience, self.version = SECONDS_BEFORE_LAGGING, 0

    def follow(self, weights: Weights, may_lag: bool = False) -> None:
        """With `may_lag`, it keeps its own if these are slow to come, and next time waits longer.

        Ray may be asking a node that has vanished for them. That node has no later version.
        """
        wanted = {
            name: serial
            for name, (serial, _) in weights.arrays.items()
            if name != self._skipped and name.startswith(PAST) == self._takes_past
        }
        if wanted != self._held:
            changed = [name for name, serial in wanted.items() if self._held.get(name) != serial]
            seconds = self._patience if may_lag and self._held else SECONDS_TO_FETCH
            try:
                arrays = self._store.get([weights.arrays[name][1] for name in changed], seconds)
            except TimeoutError:
                if seconds >= SECONDS_TO_FETCH:
                    raise
                self._patience *= 2
                return
            self._patience = SECONDS_BEFORE_LAGGING
            changes: Changes = dict.fromkeys(self._held.keys() - wanted.keys())
            self._receive(changes | dict(zip(changed, arrays, strict=True)))
        self._held, self.version = wanted, weights.version
