"""How a worker reaches the other processes, which may die at any moment."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError, RayTaskError

from distrl.arrays import Array
from distrl.replay.chunk import Chunk
from distrl.replay.samples import Sample, SampleRequest, ShardStatus, shard_for
from distrl.roles.messages import Stop
from distrl.roles.weights import SECONDS_TO_FETCH
from distrl.threads import repeating
from distrl.watchdog import Watchdog

SECONDS_TO_ANSWER = 60.0
"""After this much silence a process is taken for dead. Over a cut link, Ray itself would wait."""
SECONDS_BETWEEN_ASKS = 0.5
SECONDS_BETWEEN_BEATS = 5.0


Handle = Any
WorkerId = tuple[str, int, int]
"""A process's role, index and restart."""


class ObjectStore:
    """An array is serialised once, and all processes on a node read the same copy."""

    def put(self, value: Any) -> Any:
        return ray.put(value)

    def get(self, handles: list[Any], seconds: float = SECONDS_TO_FETCH) -> list[Any]:
        return ray.get(handles, timeout=seconds)


class StopFlag:
    """Whether the run is stopping. It asks seldom, and never waits for the answer."""

    def __init__(self, coordinator: Handle, hurried: bool = False) -> None:
        self._ask = functools.partial(coordinator.is_stopping.remote, hurried)
        self._answer, self._asked, self._stopping = self._ask(), time.monotonic(), False

    def __call__(self) -> bool:
        due = time.monotonic() - self._asked >= SECONDS_BETWEEN_ASKS
        if due and not self._stopping and ray.wait([self._answer], timeout=0)[0]:
            self._stopping = ray.get(self._answer)
            self._answer, self._asked = self._ask(), time.monotonic()
        return self._stopping


class Heartbeat(NamedTuple):
    is_ready: bool
    """False while the process makes its role."""
    trouble: str | None
    """For one that cannot raise, because its main thread is stuck."""


@contextmanager
def beating(coordinator: Handle, key: WorkerId, watchdog: Watchdog) -> Iterator[Callable[[], None]]:
    """Tells the driver, from a thread, that this process still runs, and if it is stuck.

    Call what it gives once the role is ready.
    """
    is_ready, looks, every = (
        False,
        itertools.count(),
        round(SECONDS_BETWEEN_BEATS / watchdog.period),
    )

    def look() -> None:
        if (trouble := watchdog.trouble()) or next(looks) % every == 0:
            coordinator.beat.remote(key, Heartbeat(is_ready, trouble))

    def ready() -> None:
        nonlocal is_ready
        coordinator.beat.remote(key, Heartbeat(is_ready := True, None))

    with repeating(watchdog.period, look):
        yield ready


class Shards:
    """A call to a shard that has died goes to its successor, once the driver has restored that."""

    def __init__(self, coordinator: Handle) -> None:
        self._coordinator = coordinator
        count, self._filled = ray.get(coordinator.count_shards.remote())
        self._handles: list[Handle] = [None] * count

    def insert(self, chunk: Chunk, priorities: Array | None) -> ShardStatus | None:
        index = shard_for(chunk.id, self._filled)
        return next(iter(self._call("insert", {index: (chunk, priorities)})), None)

    def draw(self, requests: dict[int, SampleRequest]) -> list[Sample]:
        return self._call("sample", requests)

    def _call(self, method: str, requests: Mapping[int, tuple[Any, ...]]) -> list[Any]:
        """The answers in order, less those of shards that are gone while the run stops."""
        answers = {}
        while requests:
            calls = {
                index: handle.call.remote(method, *arguments)
                for index, arguments in requests.items()
                if (handle := self._find(index)) is not None
            }
            for index, call in calls.items():
                try:
                    answers[index] = ray.get(call)
                except RayTaskError:
                    raise
                except RayError:
                    self._handles[index] = None
                    time.sleep(0.2)
            requests = {index: requests[index] for index in calls.keys() - answers.keys()}
        return [answers[index] for index in sorted(answers)]

    def _find(self, index: int) -> Handle:
        while self._handles[index] is None:
            found = ray.get(self._coordinator.find_shard.remote(index))
            if found is Stop.STOP:
                return None
            self._handles[index] = found
        return self._handles[index]
