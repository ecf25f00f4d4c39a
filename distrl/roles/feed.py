"""The learner's feed: turns a lesson into data that is ready to learn from."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from distrl.agents.contract import Agent, Batch
from distrl.arrays import Array
from distrl.config.settings import ReplaySettings
from distrl.config.values import value_at
from distrl.networks.devices import Transfer
from distrl.networks.encoders import Tensors
from distrl.replay.episodes import Episodes
from distrl.replay.mixer import Batches, Mixer
from distrl.replay.samples import PriorityUpdate, Sample, ShardStatus
from distrl.roles.messages import Lesson

Draw = Callable[[list[int], list[list[PriorityUpdate]]], list[Sample]]
"""Asks each shard for its count of items, handing it its priority updates on the way.
A shard that has died while the run stops gives nothing."""


@dataclass(frozen=True)
class Drawn:
    """Batches from the replay, on the device."""

    batches: list[Batch]
    observations: Tensors
    """Those of all batches, end to end."""
    source: Batches


@dataclass
class Material:
    lesson: Lesson
    episodes: Episodes | None = None
    drawn: Drawn | None = None
    shards: list[ShardStatus] = field(default_factory=list)
    seconds: float = 0.0


class Feed:
    """`fetch` may run on another thread than `give_back`. They share only a deque."""

    def __init__(
        self,
        agent: Agent,
        settings: ReplaySettings,
        batch_size: int,
        device: torch.device,
        draw: Draw,
        rng: np.random.Generator,
    ) -> None:
        self._agent, self._settings, self._draw = agent, settings, draw
        self._mixer, self._transfer = Mixer(batch_size, rng), Transfer(device)
        self._priorities: deque[PriorityUpdate] = deque()

    def fetch(self, lesson: Lesson) -> Material:
        started, material = time.perf_counter(), Material(lesson)
        if lesson.chunks:
            stack = self._agent.blueprint.codec.stack
            material.episodes = Episodes(lesson.chunks, self._agent.diet.rule, stack)
        if lesson.batches:
            counts, shares = self._mixer.split(lesson.batches, lesson.masses)
            samples = self._draw(counts.tolist(), self._take_priorities(len(counts)))
            material.shards = [sample.status for sample in samples]
            # A shard that was replaced may be empty. The next lesson will know.
            if sum(len(sample.probability) for sample in samples) == counts.sum():
                beta = value_at(self._settings.beta, lesson.env_steps)
                material.drawn = self._send(self._mixer.mix(samples, shares, beta))
        material.seconds = time.perf_counter() - started
        return material

    def give_back(self, drawn: Drawn, errors: Array) -> None:
        """New priorities, which ride on the next sample call."""
        if self._settings.alpha > 0:
            priorities = np.abs(errors) + self._settings.priority_epsilon
            self._priorities.extend(drawn.source.updates(priorities))

    def flush(self) -> None:
        """Sends the priorities that no sample call will come for."""
        if shards := max((update.keys.shard + 1 for update in self._priorities), default=0):
            self._draw([0] * shards, self._take_priorities(shards))

    def _take_priorities(self, shards: int) -> list[list[PriorityUpdate]]:
        updates: list[list[PriorityUpdate]] = [[] for _ in range(shards)]
        while self._priorities:
            update = self._priorities.popleft()
            updates[update.keys.shard].append(update)
        return updates

    def _send(self, source: Batches) -> Drawn:
        sent = self._transfer.send(source.observation, source.next_observation, source.fields)
        batches = [
            Batch(now, then, **fields) for now, then, fields in zip(*map(_split, sent), strict=True)
        ]
        return Drawn(
            batches, {key: values.flatten(0, 1) for key, values in sent[0].items()}, source
        )


def _split(tensors: Tensors) -> list[Tensors]:
    """One dict for each index of the first axis."""
    return [dict(zip(tensors, row, strict=True)) for row in zip(*tensors.values(), strict=True)]
