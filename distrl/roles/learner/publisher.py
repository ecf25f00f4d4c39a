"""Broadcasting the learner's weights, at a rate of its own."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from distrl.agent.model import Model
from distrl.arrays import Changes
from distrl.networks import devices
from distrl.roles.weights import Store, Weights

Announce = Callable[[Weights], object]
"""Tells the coordinator of weights that no report is about to bring."""


class Publisher:
    """With a thread, the copy from a GPU and the store's work take nothing from the updates."""

    def __init__(
        self,
        model: Model,
        device: torch.device,
        store: Store,
        announce: Announce,
        has_thread: bool,
        others: Callable[[], Changes] = dict,
    ) -> None:
        """`others` gives what travels with the model's changes."""
        self._others = others
        self._model, self._device, self._store, self._announce = model, device, store, announce
        self._thread = ThreadPoolExecutor(1) if has_thread else None
        self._job: Future[None] | None = None
        self.latest = Weights()
        """The newest that are in the store."""
        self.version = 0
        """Of the newest, be they still on their way."""
        self.has_diverged = False
        """Whether it has held back weights that were not finite."""

    def publish(self, version: int, is_reported: bool, is_awaited: bool = False) -> None:
        """Takes the weights as they are after the updates that have been started."""
        if self._thread is None or is_awaited:
            self._put(*self._take(version), announces=not is_reported)
        else:
            self._job = self._thread.submit(self._put, *self._take(version), announces=True)

    def publish_now(self, version: int) -> None:
        """For the first report and the last."""
        self._put(*self._take(version), announces=False)

    def wait(self) -> None:
        if self._job is not None:
            self._job.result()

    def _take(self, version: int) -> tuple[int, Changes, Callable[[], None]]:
        self.wait()
        self.version = version
        return version, self._model.publish() | self._others(), devices.marker(self._device)

    def _put(
        self, version: int, changes: Changes, wait_for_copy: Callable[[], None], announces: bool
    ) -> None:
        wait_for_copy()
        if not self._model.is_finite(changes):
            self.has_diverged = True
            return
        self.latest = self.latest.updated(version, changes, self._store)
        if announces:
            self._announce(self.latest)
