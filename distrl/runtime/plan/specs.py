"""The plan itself."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from distrl.agent.builder import Builder
from distrl.agent.model import Footprint
from distrl.config.settings import Config
from distrl.envs.trial.probe import Probe
from distrl.replay.chunk import Chunk
from distrl.replay.logs import Split
from distrl.replay.shard import ShardSpec
from distrl.roles.actor import ActorSpec
from distrl.roles.coordinator.coordinator import CoordinatorSpec
from distrl.roles.evaluator import EvaluatorSpec
from distrl.roles.learner.placement import LearnerSpec, batch_bytes
from distrl.runtime.plan.sizes import BYTES_PER_HELD_ROW, rows_each, steps_each
from distrl.storage.logs.reading import Loaded

BYTES_PER_PROCESS, BYTES_PER_CHILD = 200 * 2**20, 30 * 2**20


@dataclass(frozen=True)
class Hardware:
    cores: int
    gpus: int
    is_cluster: bool = False
    gpu_bytes: int | None = None
    """Of the GPU that the actors would share with the learner, if that is known."""


@dataclass(frozen=True)
class Data:
    """A run's logs."""

    loaded: Loaded
    split: Split
    has_env: bool


@dataclass(frozen=True)
class Plan:
    config: Config
    hardware: Hardware
    env: Probe
    agent: Builder
    footprint: Footprint
    coordinator: CoordinatorSpec
    actor: ActorSpec
    learner: LearnerSpec
    evaluator: EvaluatorSpec | None
    replay_memory: int
    replay_disk: int
    """Estimates for a full replay, in bytes."""
    data: Data | None = None

    def logged_chunks(self) -> Iterator[Chunk]:
        """For the shard that holds the logs."""
        assert self.data is not None
        layout = self.actor.layout
        for chunk in self.data.split.training.chunks(layout.n_step or 1, layout.stack):
            yield chunk.repacked(layout.packed)

    @property
    def has_evaluator_process(self) -> bool:
        return self.evaluator is not None and not self.coordinator.actor_evaluates

    @property
    def processes(self) -> int:
        """On Ray: the actors, the shards, the evaluator, the learner and the coordinator."""
        return self.coordinator.actors + self.coordinator.shards + self.has_evaluator_process + 2

    @property
    def children(self) -> int:
        """The processes that hold one env each."""
        evaluating = self.evaluator.envs if self.evaluator else 0
        return (self.actor.shares.envs + evaluating) * self.actor.recipe.in_processes

    @property
    def call_bytes(self) -> int:
        """The observations of one streamed sample call, unpacked."""
        flow, size = self.coordinator.flow.spec, self.config.learner.batch_size
        return flow.batches_per_call * batch_bytes(self.agent, size) if flow.shards else 0

    @property
    def cache_memory(self) -> int:
        """What a device cache takes of the main memory, as it does on a CPU."""
        learner = self.learner
        is_here = learner.device == "cpu" and learner.settings.device_cache is True
        if not learner.cache or not is_here:
            return 0
        started_from = learner.cache.rows / learner.cache.capacity  # It grows if it must.
        return int(learner.cache.nbytes * max(1, self._rows_each / started_from))

    @property
    def episode_memory(self) -> int:
        """The most that rounds and whole episodes take on their way, at their longest."""
        layout, flow, spec = self.actor.layout, self.coordinator.flow, self.coordinator
        is_whole = layout.n_step is None or self.config.env.exclusive
        if flow.max_lag is None and not is_whole:
            return 0
        row = BYTES_PER_HELD_ROW + self.footprint.entry_bytes + self.footprint.extras_bytes
        row += self.env.recipe.codec.frame_bytes if layout.has_frames else 0
        each = spec.envs_each * self.env.longest_episode * is_whole
        if flow.max_lag is not None:
            # The actor's table, the chunks that wait, and the learner's, unpacked and then joined.
            return (4 + flow.max_lag) * spec.actors * (each + flow.rollout_steps(spec.actors)) * row
        each += flow.rollout_steps(spec.actors)
        # The actor's table, the chunk that is cut from it, and that chunk on its way.
        rows = 3 * min(spec.actors * each, self.config.stop.steps or spec.actors * each)
        # A shard drops only whole chunks, so it holds two more, and is copied as it grows for them.
        growth = 0 if layout.packed else self.replay_memory
        return (rows + 2 * spec.shards * each) * row + growth

    @property
    def has_fixed_rounds(self) -> bool:
        flow = self.coordinator.flow
        return flow.max_lag is not None and not flow.plays_to_the_end

    @property
    def gpu(self) -> str | None:
        """The one that the learner or the actors use."""
        return next((one for one in (self.learner.device, self.actor.device) if one != "cpu"), None)

    @property
    def dictionary_bytes(self) -> int:
        """One copy, when they are full or the budget of steps is used."""
        entries = min(self.footprint.entries, self.config.stop.steps or self.footprint.entries)
        return entries * self.footprint.entry_bytes

    @property
    def dictionary_memory(self) -> int:
        """The learner's own, an index being built, what is published, and what is being saved."""
        return 4 * self.dictionary_bytes

    @property
    def local_memory(self) -> int:
        """What its roles take of this machine's memory in the end."""
        if self.hardware.is_cluster:
            return 0
        processes = self.processes if self.config.runtime == "ray" else 0
        data = self.dictionary_memory + self.replay_memory + self.cache_memory
        return (
            processes * BYTES_PER_PROCESS
            + self.children * BYTES_PER_CHILD
            + data
            + self.episode_memory
        )

    @property
    def checkpoint_bytes(self) -> int:
        """The least that the checkpoints take in the end. Old ones may need old chunks too."""
        config, capacity = self.config, self.config.replay.capacity
        if config.is_offline:
            return 4 * self.footprint.nbytes * config.checkpoint.keep
        filled = min(1.0, (config.stop.steps or capacity) / capacity) * config.checkpoint.replay
        learner = 4 * self.footprint.nbytes + self.dictionary_bytes
        return (
            int(filled * (self.replay_memory + self.replay_disk)) + learner * config.checkpoint.keep
        )

    def shard(self, index: int, run_dir: Path, restart: int = 0) -> ShardSpec:
        assert self.agent.items is not None
        replay, count = self.config.replay, self.coordinator.flow.spec.replay_shards
        folder = run_dir.absolute() / "replay" if replay.storage == "disk" else None
        if self.data is not None and index == count:
            logs, stack = self.data.split.training, self.env.recipe.codec.stack
            each = 1.01 * len(logs.layout.source) / logs.steps
            items = self.agent.items
            if not self.config.is_offline:  # Longer returns would be the logged controller's.
                items = replace(items, rule=replace(items.rule, n_step=1))
            own = logs.steps, 0.0, items, stack, self.config.seed, restart, each, folder
            return ShardSpec(index, *own)
        return ShardSpec(
            index,
            capacity=replay.capacity // count + (index < replay.capacity % count),
            alpha=replay.alpha,
            items=self.agent.items,
            stack=self.env.recipe.codec.stack,
            seed=self.config.seed,
            restart=restart,
            rows_each=self._rows_each,
            folder=folder,
        )

    @property
    def _rows_each(self) -> float:
        flow = self.coordinator.flow.spec
        return rows_each(
            self.actor.layout, steps_each(self.env, flow, self.actor.envs, self.config.runtime)
        )
