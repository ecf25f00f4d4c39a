"""Where the learner works, and whether with the device cache and a graph.

The plan proposes a device. Only the learner's own process can try it, and see its free memory.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch

from distrl import machine
from distrl.agent.builder import Builder
from distrl.arrays import Observation
from distrl.config.players import PlayerSettings
from distrl.config.settings import LearnerSettings, ReplaySettings
from distrl.errors import InputError
from distrl.networks import devices, drivers, graphs
from distrl.roles.learner.cache import CacheSpec
from distrl.roles.learner.comparison import disagreement
from distrl.roles.messages import Notice

T = TypeVar("T")

CPU_CALL_BYTES, GPU_CALL_BYTES = 2**24, 2**28
"""The most that the observations of one streamed call should take, unpacked."""
FEWEST_GPU_UPDATES = 32
"""In a call and between broadcasts, unless a setting says otherwise. Each holds the GPU up."""
UPDATE_BYTES, CACHE_SHARE = 2**30, 0.8
"""The cache takes no more than this share of the device's free memory, and leaves these bytes."""


@dataclass(frozen=True)
class LearnerSpec:
    agent: Builder
    settings: LearnerSettings
    replay: ReplaySettings
    device: str
    why_device: str
    cpu_threads: int
    """What it takes if it works on the CPU, as planned or after all."""
    cache: CacheSpec | None
    """None for an agent that has no replay."""
    seed: int
    frames: Observation
    """Some of the env's, on which to compare the device with the CPU."""
    actors_bytes: int = 0
    """What the actors will take of the same GPU, once the learner has started."""
    rollout_updates: float = math.inf
    """The updates that one rollout of each actor pays for."""
    pool: PlayerSettings | None = None
    """If it keeps past policies for self-play."""
    logs_shard: int | None = None

    @property
    def threads(self) -> int:
        return self.threads_on(self.device)

    def threads_on(self, device: str) -> int:
        return self.cpu_threads if device == "cpu" or self.settings.threads != "auto" else 1


def batches_per_call(
    agent: Builder,
    settings: LearnerSettings,
    device: str,
    cache: bool,
    rollout_updates: float = math.inf,
) -> int:
    if settings.batches_per_call != "auto":
        return settings.batches_per_call
    wanted = agent.data.batches_per_call(size := settings.batch_size)
    if cache or device != "cpu":
        # Two calls are open at once, and their weights and priorities should not age by a rollout.
        wanted = int(min(wanted, max(FEWEST_GPU_UPDATES, rollout_updates / 2)))
    fitting = (CPU_CALL_BYTES if device == "cpu" else GPU_CALL_BYTES) // batch_bytes(agent, size)
    return wanted if cache else max(1, min(wanted, fitting))


def cache_room(free: float, share: float, actors_bytes: int) -> float:
    """Of a device's `free` bytes, the learner may use its `share`, less what the actors need."""
    return max(0, min(CACHE_SHARE * share, min(share, free - actors_bytes) - UPDATE_BYTES))


def batch_bytes(agent: Builder, batch_size: int) -> int:
    codec = agent.spec.codec
    return agent.data.observations_each * batch_size * codec.stack * codec.frame_bytes


class Placement:
    """Raises `InputError` for a setting that cannot be met. An `auto` falls back, and says why."""

    def __init__(self, spec: LearnerSpec) -> None:
        self.spec = spec
        self.reasons: dict[str, str] = {}
        """For `device`, `cache` and `graph`: what was chosen, and why."""
        self.notices: deque[Notice] = deque()
        self.device = self._choose_device()
        self.cache, self.graph = self._choose_cache(), self._choose_graph()

    @property
    def batches_per_call(self) -> int:
        spec, device = self.spec, self.device.type
        return batches_per_call(spec.agent, spec.settings, device, self.cache, spec.rollout_updates)

    @property
    def threads(self) -> int:
        return self.spec.threads_on(self.device.type)

    def allocated(self, nbytes: int, make_cache: Callable[[], T]) -> T | None:
        """None if it does not fit after all. From then on, batches are streamed."""
        try:
            if self._has_room(nbytes, actors_bytes=0):  # Theirs is known to be left, or is taken.
                cache = make_cache()
                devices.marker(self.device)()  # Its memory may still be in use by a kernel.
                return cache
        except torch.OutOfMemoryError:
            self._lacks_room(nbytes, "another process has taken the room")
        self.cache = False
        return None

    def drop_cache(self, why: str) -> None:
        if self.spec.settings.device_cache is True:
            raise InputError(f"learner.device_cache is true, but {why}. Set it to auto.")
        self.cache = False
        self._say("cache", f"batches are streamed, which is slower, since {why}", is_warning=True)

    def drop_graph(self, why: str) -> None:
        if self.spec.settings.cuda_graph is True:
            raise InputError(f"learner.cuda_graph is true, but {why}. Set it to auto.")
        self.graph = False
        self._say("graph", f"updates run eagerly, since {why}", is_warning=True)

    def _choose_device(self) -> torch.device:
        spec, asked = self.spec, self.spec.settings.device
        name, why = spec.device, spec.why_device
        if name == "cpu":
            is_missed = asked == "auto" and why == drivers.mismatch()
            self._say("device", f"the learner is on the CPU, since {why}", is_warning=is_missed)
            return devices.CPU
        fault = devices.why_unusable(name)
        if not (fault := fault or disagreement(spec.agent, spec.frames, torch.device(name))):
            self._say("device", f"the learner is on {name} ({devices.card(name)}), since {why}")
            return torch.device(name)
        if asked != "auto":
            raise InputError(
                f"learner.device is {asked}, but {fault}. Mend that, or set learner.device=cpu."
            )
        self._say("device", f"the learner is on the CPU: there is a GPU, but {fault}", True)
        return devices.CPU

    def _choose_cache(self) -> bool:
        wanted, cache = self.spec.settings.device_cache, self.spec.cache
        if cache is None:
            self._say("cache", "there is no device cache, since this agent has no replay")
        elif wanted is False:
            self._say("cache", "batches are streamed, since learner.device_cache is false")
        elif wanted == "auto" and self.device.type == "cpu":
            self._say("cache", "batches are streamed, since a CPU gains little from a cache")
        elif self._has_room(cache.nbytes, self.spec.actors_bytes):
            size = machine.describe_bytes(cache.nbytes)
            self._say("cache", f"observations are cached on the device, in {size}")
            return True
        return False

    def _choose_graph(self) -> bool:
        wanted, agent = self.spec.settings.cuda_graph, self.spec.agent
        if wanted is False:
            why = "learner.cuda_graph is false"
        elif agent.why_eager is not None:
            why = agent.why_eager
        elif self.device.type not in graphs.KINDS:
            why = "a CUDA graph needs a GPU"
        else:
            self._say("graph", "updates are replayed as a CUDA graph, if that matches eager ones")
            return True
        if wanted is True:
            self.drop_graph(why)
        self._say("graph", f"updates run eagerly, since {why}")
        return False

    def _has_room(self, nbytes: int, actors_bytes: int) -> bool:
        share = devices.free_memory(self.device, self.spec.settings.gpu_fraction)
        room = cache_room(devices.free_memory(self.device), share, actors_bytes)
        if nbytes > room:
            self._lacks_room(nbytes, f"the device has room for {machine.describe_bytes(room)}")
        return nbytes <= room

    def _lacks_room(self, nbytes: int, why: str) -> None:
        lack = f"the device cache needs {machine.describe_bytes(nbytes)} and {why}"
        if self.spec.settings.device_cache is True:
            raise InputError(f"{lack}. Lower replay.capacity, or set learner.device_cache=auto.")
        remedy = "A lower replay.capacity would fit"
        self._say("cache", f"batches are streamed, which is slower: {lack}. {remedy}", True)

    def _say(self, topic: str, reason: str, is_warning: bool = False) -> None:
        self.reasons[topic] = reason
        self.notices.append(Notice(f"{reason}.", is_warning))
