"""The learner: updates the model, gives priorities back, and publishes weights."""

import math
import time
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch

from distrl import seeds
from distrl.agents.contract import Agent, EpisodeTrainer, ReplayTrainer
from distrl.arrays import State
from distrl.config.settings import LearnerSettings, ReplaySettings
from distrl.errors import RunError
from distrl.roles.feed import Draw, Drawn, Feed, Material
from distrl.roles.messages import Interrupted, LessonReport
from distrl.roles.weights import Store, Weights


@dataclass(frozen=True)
class LearnerSpec:
    agent: Agent
    settings: LearnerSettings
    replay: ReplaySettings
    device: str
    threads: int
    seed: int


class Learner:
    """Call `start`; for each lesson `feed.fetch`, which may run ahead, and `learn`; `finish`."""

    def __init__(
        self,
        spec: LearnerSpec,
        store: Store,
        draw: Draw,
        restart: int = 0,
        state: State | None = None,
    ) -> None:
        """`state` is a learner's, or holds only the `model` to start from."""
        self._store = store
        rng = seeds.stream(spec.seed, seeds.Role.LEARNER, restart=restart)
        torch.manual_seed(seeds.draw_seed(rng))
        device = torch.device(spec.device)
        self.model = spec.agent.model(device)
        self.model.use_precision(spec.settings.precision, spec.settings.batch_size)
        if state is not None:
            self.model.load_state_dict(state["model"])
        self.trainer, self.updates = spec.agent.trainer(self.model, spec.settings), 0
        if state is not None and "trainer" in state:
            self.trainer.load_state_dict(state["trainer"])
            self.updates = state["updates"]
        self.feed = Feed(spec.agent, spec.replay, spec.settings.batch_size, device, draw, rng)
        self._weights, self._is_ahead = Weights(), False
        self._has_replay = spec.agent.diet.replay

    def start(self) -> LessonReport:
        return LessonReport(self.updates, self._publish())

    def learn(self, material: Material, interrupted: Interrupted) -> LessonReport:
        started, lesson, metrics = time.perf_counter(), material.lesson, {}
        if material.episodes is not None:
            cast(EpisodeTrainer, self.trainer).learn(material.episodes, lesson.env_steps)
            self.updates += not self._has_replay
        if material.drawn is not None:
            self._replay(material.drawn, lesson.env_steps, interrupted)
        if material.episodes or material.drawn:
            metrics = self.trainer.metrics()
            for name, value in metrics.items():
                self._require_finite(name.replace("_", " "), math.isfinite(value))
            self._is_ahead = not (lesson.publish and self.model.is_due())
            if not self._is_ahead:
                self._publish()
        return LessonReport(
            self.updates,
            self._weights,
            metrics,
            material.shards,
            time.perf_counter() - started,
            material.seconds,
            has_learned=bool(lesson.batches or lesson.chunks),
            state=self._store.put(self.state_dict()) if lesson.save else None,
        )

    def finish(self) -> LessonReport:
        """Hands over whatever it has held back, and its state."""
        self.feed.flush()
        weights = self._publish() if self._is_ahead else self._weights
        state = self._store.put(self.state_dict())
        return LessonReport(self.updates, weights, has_learned=False, state=state)

    def state_dict(self) -> State:
        return {
            "updates": self.updates,
            "model": self.model.state_dict(),
            "trainer": self.trainer.state_dict(),
        }

    def _replay(self, drawn: Drawn, env_steps: int, interrupted: Interrupted) -> None:
        self.model.observe(drawn.observations)
        on_device = []
        for batch in drawn.batches:
            on_device.append(cast(ReplayTrainer, self.trainer).update(batch, env_steps))
            self.updates += 1
            if interrupted():
                break
        errors = torch.stack(on_device).cpu().numpy()  # The first wait for the device.
        self._require_finite("loss", bool(np.isfinite(errors).all()))
        self.feed.give_back(drawn, errors)

    def _publish(self) -> Weights:
        self._weights = self._weights.updated(self.updates, self.model.publish(), self._store)
        return self._weights

    def _require_finite(self, what: str, is_finite: bool) -> None:
        """Nothing that is not finite may reach the replay, the actors or a file."""
        if not is_finite:
            raise RunError(
                f"the learner's {what} is no longer finite, by update {self.updates:,}. "
                "Lower learner.lr or agent.reward_scale, or set learner.max_grad_norm."
            )
