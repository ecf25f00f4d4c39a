"""The learner: updates the model, gives priorities back, and publishes weights."""

import dataclasses
import math
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distrl import seeds
from distrl.arrays import WEIGHTS, State
from distrl.errors import RunError
from distrl.networks import devices
from distrl.replay.flow.control import TrainJob
from distrl.replay.queued import EpisodeRows
from distrl.roles.diagnosis import ValueBound
from distrl.roles.learner.capture import NotCaptured, capture
from distrl.roles.learner.device_batches import DeviceBatches
from distrl.roles.learner.loader import Draw, Loader, Prefetched
from distrl.roles.learner.placement import FEWEST_GPU_UPDATES, LearnerSpec, Placement
from distrl.roles.learner.pool import PastPolicies
from distrl.roles.learner.publisher import Announce, Publisher
from distrl.roles.learner.thread_count import ThreadCount
from distrl.roles.messages import DeviceUse, Interrupted, Notice, TrainReport
from distrl.roles.weights import Store


class Learner:
    """Call `start`; for each job `loader.fetch`, which may run ahead, and `learn`; `finish`."""

    def __init__(
        self,
        spec: LearnerSpec,
        store: Store,
        draw: Draw,
        announce: Announce,
        restart: int = 0,
        state: State | None = None,
        has_threads: bool = False,
    ) -> None:
        """`state` is a learner's, or holds only the `model` to start from."""
        self._spec, self._store, self._placement = spec, store, Placement(spec)
        rng = seeds.stream(spec.seed, seeds.Role.LEARNER, restart=restart)
        devices.seed(seeds.draw_seed(rng), device := self._placement.device)
        torch.set_num_threads(self._placement.threads)
        # The count changes how sums are rounded, so it stays as it is where a seed must repeat.
        is_free = has_threads and spec.settings.threads == "auto" and self._placement.threads > 1
        self._threads = ThreadCount(self._placement.threads) if is_free else None
        self.model = spec.agent.model(device)
        self._precision = self.model.use_precision(
            spec.settings.precision, spec.settings.batch_size * spec.agent.data.steps_each
        )
        if state is not None:
            self.model.load_state_dict(state["model"])
        self.trainer, self.updates = spec.agent.trainer(self.model, self._placement.graph), 0
        if state is not None and "trainer" in state:
            self.trainer.load_state_dict(state["trainer"])
            self.updates = state["updates"]
        self.loader = Loader(self._placement, draw, rng)
        has_thread = has_threads and device.type != "cpu"
        self._past = PastPolicies(spec.pool, (state or {}).get("pool", {}))
        self._past.follow(0, self.model)
        self._publisher = Publisher(
            self.model, device, store, announce, has_thread, self._past.take_changes
        )
        self._is_ahead = self._has_graph = False
        self._noted_scale, self._value_bound = self.model.reward_scale, ValueBound()

    @property
    def will_capture(self) -> bool:
        """If so, the loader must not fetch ahead."""
        return self._placement.graph and not self._has_graph

    def start(self) -> TrainReport:
        self._publisher.publish_now(self.updates)
        return self._report()

    def learn(self, prefetched: Prefetched, interrupted: Interrupted) -> TrainReport:
        started, job, metrics = time.perf_counter(), prefetched.job, {}
        with devices.arithmetic(self._placement.device, self._spec.settings.precision):
            if prefetched.episodes is not None:
                self._queued(prefetched.episodes, job.progress, interrupted)
            if prefetched.drawn is not None:
                self._replay(prefetched.drawn, job.progress, interrupted)
        if prefetched.episodes or prefetched.drawn:
            metrics = self.trainer.metrics()
            for name in ("loss", "value", "gradient_norm"):
                self._require_finite(name.replace("_", " "), math.isfinite(metrics.get(name, 0)))
            metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
            self._take_notes(metrics, prefetched.drawn)
            self._past.follow(job.progress, self.model)
            if self._is_ahead and self._is_due(job):
                # Actors need what queued steps have taught, and on-policy ones wait for it.
                self._publish(is_reported=True, is_awaited=bool(job.chunks))
        self._require_finite("policy", not self._publisher.has_diverged)
        return dataclasses.replace(
            self._report(),
            metrics=metrics,
            shards=prefetched.shards,
            seconds=time.perf_counter() - started,
            fetch_seconds=prefetched.seconds,
            has_learned=bool(job.batches or job.chunks),
            state=self._store.put(self.state_dict()) if job.save else None,
        )

    def finish(self) -> TrainReport:
        """Hands over whatever it has held back, and its state."""
        self.loader.flush()
        self._publisher.wait()
        if self._is_ahead:
            self._publisher.publish_now(self.updates)
        state = self._store.put(self.state_dict())
        return dataclasses.replace(self._report(), has_learned=False, state=state)

    def state_dict(self) -> State:
        model = self.model.state_dict()
        self._require_finite("policy", self.model.is_finite({WEIGHTS: model}))
        state = {"updates": self.updates, "model": model, "trainer": self.trainer.state_dict()}
        return state | {"pool": self._past.state_dict()}

    def _queued(self, rows: EpisodeRows, clock: int, interrupted: Interrupted) -> None:
        self._is_ahead = True
        for batch in self.trainer.batches(rows, clock):
            self._update(batch, clock)
            if interrupted():
                break

    def _replay(self, drawn: DeviceBatches, clock: int, interrupted: Interrupted) -> None:
        on_device = []
        self.trainer.observe(drawn.observations)
        if self._spec.agent.data.is_scaled:
            fields, rule = drawn.source.fields, self._spec.agent.rule
            self.model.fit_reward_scale(fields["reward"], fields["discount"], rule.n_step)
        for batch in drawn:
            on_device.append(self._update(batch, clock))
            if self._is_due():
                self._publish(is_reported=False)
            if interrupted():
                break
        errors = None
        if given := [one for one in on_device if one is not None]:
            # This is the first wait for the device. NaN stands for a batch that got no priorities.
            errors = np.full((len(on_device), len(given[0])), np.nan, np.float32)
            errors[[one is not None for one in on_device]] = found = (
                torch.stack(given).cpu().numpy()
            )
            self._require_finite("loss", bool(np.isfinite(found).all()))
        self.loader.give_back(drawn, errors)

    def _take_notes(self, metrics: dict[str, float], drawn: DeviceBatches | None) -> None:
        scale, notices = self.model.reward_scale, self._placement.notices
        if scale != self._noted_scale:
            text = f"rewards are scaled by {scale.factor:.4g}, and values offset by "
            self._noted_scale = scale
            notices.append(Notice(f"{text}{scale.offset:.6g}."))
        if drawn is not None and self._spec.agent.data.is_scaled:
            reward, discount = drawn.source.fields["reward"], drawn.source.fields["discount"]
            value = metrics.get("value", 0.0)
            if note := self._value_bound.note(value, scale.rewards(reward, discount), discount):
                notices.append(Notice(note, is_warning=True))

    def _update(self, batch: Any, clock: int) -> Tensor | None:
        if self.will_capture:
            try:
                capture(self.model, self.trainer, batch, clock)
                self._has_graph = True
            except NotCaptured as why:
                self._placement.drop_graph(str(why))
        started, priorities = time.perf_counter(), self.trainer.update(batch, clock)
        if self._threads is not None:
            count = self._threads.after(time.perf_counter() - started)
            if count != torch.get_num_threads():
                torch.set_num_threads(count)
        self.updates, self._is_ahead = self.updates + 1, True
        return priorities

    def _is_due(self, ended: TrainJob | None = None) -> bool:
        """Whether to publish, after an update or at the end of a train job."""
        period = self._spec.settings.publish_every_updates
        waiting = self.updates - self._publisher.version
        if period != "auto":
            return waiting >= period
        is_early = self._placement.device.type != "cpu" and waiting < FEWEST_GPU_UPDATES
        if ended is None or not ended.publish or (is_early and not ended.chunks):
            return False
        return self.model.module.should_publish()

    def _publish(self, is_reported: bool, is_awaited: bool = False) -> None:
        self._publisher.publish(self.updates, is_reported, is_awaited)
        self._is_ahead = False

    def _report(self) -> TrainReport:
        placement = self._placement
        return TrainReport(
            self.updates,
            self._publisher.latest,
            device=DeviceUse(
                str(placement.device), self._precision, placement.cache, self._has_graph
            ),
            batches_per_call=placement.batches_per_call,
            notices=[placement.notices.popleft() for _ in range(len(placement.notices))],
        )

    def _require_finite(self, what: str, is_finite: bool) -> None:
        """Nothing that is not finite may reach the replay, the actors or a file."""
        if not is_finite:
            raise RunError(
                f"the learner's {what} is no longer finite, by update {self.updates:,}. "
                "Lower learner.lr, or set agent.reward_scale=auto or learner.max_grad_norm."
            )
