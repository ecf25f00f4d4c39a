"""The learner: updates the model, gives priorities back, and publishes weights."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from distrl import seeds
from distrl.agents.contract import Agent, Batch
from distrl.arrays import Array, State
from distrl.config.settings import LearnerSettings, ReplaySettings
from distrl.config.values import value_at
from distrl.errors import RunError
from distrl.networks.devices import Transfer
from distrl.networks.encoders import Tensors
from distrl.replay.samples import Batches, Mixer, PriorityUpdate, Sample, ShardStatus
from distrl.roles.messages import Interrupted, Lesson, LessonReport
from distrl.roles.weights import Store, Weights

Draw = Callable[[list[int], list[list[PriorityUpdate]]], list[Sample]]
"""Asks each shard for its count of items, handing it its priority updates on the way."""


@dataclass(frozen=True)
class LearnerSpec:
    agent: Agent
    settings: LearnerSettings
    replay: ReplaySettings
    device: str
    threads: int
    seed: int


@dataclass(frozen=True)
class Material:
    """A lesson's batches, ready on the device."""

    lesson: Lesson
    source: Batches
    batches: list[Batch]
    observations: Tensors
    """Those of all batches, end to end."""
    shards: list[ShardStatus]
    seconds: float


class Learner:
    """Call `start`; then, for each lesson, `fetch` and `learn`.

    `fetch` may run ahead of `learn` on another thread. They share only the queue of priorities.
    """

    def __init__(self, spec: LearnerSpec, store: Store, draw: Draw, restart: int = 0) -> None:
        self._spec, self._store, self._draw = spec, store, draw
        rng = seeds.stream(spec.seed, seeds.Role.LEARNER, restart=restart)
        torch.manual_seed(seeds.draw_seed(rng))
        device = torch.device(spec.device)
        self.model = spec.agent.model(device)
        self.model.use_precision(spec.settings.precision, spec.settings.batch_size)
        self.trainer = spec.agent.trainer(self.model, spec.settings)
        self._mixer = Mixer(spec.settings.batch_size, rng)
        self._transfer = Transfer(device)
        self._priorities: deque[PriorityUpdate] = deque()
        self._weights = Weights()
        self.updates = 0

    def start(self) -> LessonReport:
        return LessonReport(self._publish())

    def fetch(self, lesson: Lesson) -> Material:
        started = time.perf_counter()
        counts, shares = self._mixer.split(lesson.batches, lesson.masses)
        updates: list[list[PriorityUpdate]] = [[] for _ in counts]
        while self._priorities:
            update = self._priorities.popleft()
            updates[update.keys.shard].append(update)
        samples = self._draw(counts.tolist(), updates)
        source = self._mixer.mix(
            samples, shares, value_at(self._spec.replay.beta, lesson.env_steps)
        )
        now, then, fields = self._transfer.send(
            source.observation, source.next_observation, source.fields
        )
        batches = [
            Batch(observation, following, **others)
            for observation, following, others in zip(
                *map(_split, (now, then, fields)), strict=True
            )
        ]
        observations = {key: values.flatten(0, 1) for key, values in now.items()}
        shards = [sample.status for sample in samples]
        return Material(
            lesson, source, batches, observations, shards, time.perf_counter() - started
        )

    def learn(self, material: Material, interrupted: Interrupted) -> LessonReport:
        started = time.perf_counter()
        self.model.observe(material.observations)
        errors = []
        for batch in material.batches:
            errors.append(self.trainer.update(batch, material.lesson.env_steps))
            self.updates += 1
            if interrupted():
                break
        # The only wait for the device in a lesson.
        priorities = torch.stack(errors).abs().cpu().numpy() + self._spec.replay.priority_epsilon
        metrics = self.trainer.metrics()
        self._check(priorities, metrics)
        if self._spec.replay.alpha > 0:
            self._priorities.extend(material.source.updates(priorities))
        weights = self._publish()
        seconds = time.perf_counter() - started
        return LessonReport(weights, metrics, material.shards, seconds, material.seconds)

    def state_dict(self) -> State:
        return {
            "updates": self.updates,
            "model": self.model.state_dict(),
            "trainer": self.trainer.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        self.updates = state["updates"]
        self.model.load_state_dict(state["model"])
        self.trainer.load_state_dict(state["trainer"])

    def _publish(self) -> Weights:
        self._weights = self._weights.updated(self.updates, self.model.publish(), self._store)
        return self._weights

    def _check(self, priorities: Array, metrics: dict[str, float]) -> None:
        """Nothing that is not finite may reach the replay, the actors or a file."""
        broken = [name for name, value in metrics.items() if not math.isfinite(value)]
        if broken or not np.isfinite(priorities).all():
            what = (broken or ["loss"])[0].replace("_", " ")
            raise RunError(
                f"the learner's {what} is no longer finite, by update {self.updates:,}. "
                "Lower learner.lr or agent.reward_scale, or set learner.max_grad_norm."
            )


def _split(tensors: Tensors) -> list[Tensors]:
    """One dict for each index of the first axis."""
    return [dict(zip(tensors, row, strict=True)) for row in zip(*tensors.values(), strict=True)]
