"""From settings to a plan: every `auto` decided, every check made, and each role's own spec."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path

import torch

from distrl import agents, machine
from distrl.agents.contract import Agent, Blueprint, Footprint
from distrl.config.entries import Overrides, Source
from distrl.config.reader import read_config
from distrl.config.settings import Config
from distrl.envs import catalog
from distrl.envs.codec import Codec
from distrl.envs.probe import Probe, probe
from distrl.envs.source import EnvSource
from distrl.envs.watchdog import interrupting
from distrl.errors import InputError
from distrl.networks import devices
from distrl.replay.frames import Blocks
from distrl.replay.shard import BYTES_PER_SLOT, ShardSpec
from distrl.replay.writer import ChunkLayout
from distrl.roles.actor import ActorSpec
from distrl.roles.coordinator import CoordinatorSpec
from distrl.roles.evaluator import EvaluatorSpec
from distrl.roles.learner import LearnerSpec
from distrl.roles.pace import StreamPlan

ACTORS_PER_SHARD = 64
CALL_BYTES = 2**24
"""The most that the observations of one sample call should take, unpacked."""
SMALLEST_PACKED_IMAGE = 1024
"""Bytes. Smaller images cost more to unpack than they cost to keep."""
BYTES_PER_ROW = 24
"""A row's action, reward and flags."""
BYTES_PER_PACKED_ROW = 13
BYTES_PER_PROCESS = 200 * 2**20


@dataclass(frozen=True)
class Hardware:
    cores: int
    gpus: int
    is_cluster: bool = False


@dataclass(frozen=True)
class Plan:
    config: Config
    hardware: Hardware
    env: Probe
    agent: Agent
    footprint: Footprint
    coordinator: CoordinatorSpec
    actor: ActorSpec
    learner: LearnerSpec
    evaluator: EvaluatorSpec | None
    replay_memory: int
    replay_disk: int
    """Estimates for a full replay, in bytes."""

    @property
    def has_evaluator_process(self) -> bool:
        return self.evaluator is not None and not self.coordinator.actor_evaluates

    @property
    def processes(self) -> int:
        """On Ray: the actors, the shards, the evaluator, the learner and the coordinator."""
        return self.coordinator.actors + self.coordinator.shards + self.has_evaluator_process + 2

    @property
    def call_bytes(self) -> int:
        """The observations of one sample call, unpacked."""
        pace = self.coordinator.pace
        if not isinstance(pace, StreamPlan) or not pace.shards:
            return 0
        return pace.batches_per_call * _batch_bytes(self.env.recipe.codec, pace.batch_size)

    @property
    def dictionary_bytes(self) -> int:
        """One copy, when they are full or the budget of steps is used."""
        entries = min(self.footprint.entries, self.config.stop.steps or self.footprint.entries)
        return entries * self.footprint.entry_bytes

    @property
    def dictionary_memory(self) -> int:
        """The learner's own, what it has published, and what is being published or saved."""
        return 3 * self.dictionary_bytes

    @property
    def local_memory(self) -> int:
        """What its roles take of this machine's memory in the end."""
        if self.hardware.is_cluster:
            return 0
        processes = self.processes if self.config.runtime == "ray" else 0
        return processes * BYTES_PER_PROCESS + self.dictionary_memory + self.replay_memory

    @property
    def checkpoint_bytes(self) -> int:
        """The least that the checkpoints take in the end. Old ones may need old chunks too."""
        config, capacity = self.config, self.config.replay.capacity
        filled = min(1.0, (config.stop.steps or capacity) / capacity) * config.checkpoint.replay
        learner = 4 * self.footprint.nbytes + self.dictionary_bytes
        return (
            int(filled * (self.replay_memory + self.replay_disk)) + learner * config.checkpoint.keep
        )

    def shard(self, index: int, run_dir: Path, restart: int = 0) -> ShardSpec:
        assert isinstance(self.coordinator.pace, StreamPlan)
        replay, count = self.config.replay, self.coordinator.shards
        return ShardSpec(
            index,
            capacity=replay.capacity // count + (index < replay.capacity % count),
            alpha=replay.alpha,
            rule=self.agent.diet.rule,
            stack=self.env.recipe.codec.stack,
            seed=self.config.seed,
            restart=restart,
            rows_each=_rows_each(self.actor.layout, self.coordinator.pace, self.actor.envs),
            folder=run_dir.absolute() / "replay" if replay.storage == "disk" else None,
        )


def make_plan(
    source: Source, overrides: Overrides = (), env: catalog.Factory | None = None
) -> Plan:
    return plan_for(read_config(source, overrides, agents.SETTINGS), env)


def plan_for(config: Config, env: catalog.Factory | None = None) -> Plan:
    """Raises `InputError` for whatever would stop the run and can be known without starting it."""
    if env is not None:
        named = config.env.model_copy(update={"id": catalog.name_of(env)})
        config = config.model_copy(update={"env": named})
    hardware = Hardware(machine.cores(), torch.cuda.device_count(), bool(config.cluster_address))
    _device(config, hardware)
    with interrupting(config.step_timeout) as stopwatch:
        found = probe(EnvSource(config.env, env), config.seed, stopwatch)
    recipe = dataclasses.replace(found.recipe, max_restarts=config.max_restarts)
    codec = recipe.codec
    blueprint = Blueprint(config.agent, config.network, codec)
    agent = agents.build(blueprint, recipe.source.name, found.action_space)
    with torch.random.fork_rng(devices=[]):
        footprint = agent.model().footprint()
    found = dataclasses.replace(found, recipe=recipe)
    return _lay_out(config, hardware, found, agent, footprint)


def fitted(plan: Plan, cluster: Hardware) -> Plan:
    """Decides each `auto` again, for a cluster that has been joined."""
    return _lay_out(plan.config, cluster, plan.env, plan.agent, plan.footprint)


def scaled(plan: Plan, actors: int) -> Plan:
    """The plan of a live run, with another number of actors like those that it has."""
    if plan.config.runtime == "inline":
        raise InputError(
            "an inline run has one process. Stop it, and resume it with runtime=ray "
            f"actors.count={actors}."
        )
    if plan.config.env.exclusive and actors != 1:
        raise InputError("this run's env is exclusive, so it can have only one actor.")
    needed, free = (actors - plan.coordinator.actors) * BYTES_PER_PROCESS, machine.free_memory()
    if needed > free and not plan.hardware.is_cluster:
        size = machine.describe_bytes
        raise InputError(
            f"{actors} actors need about {size(needed)} more and {size(free)} is free. "
            "Ask for fewer."
        )
    counts = {"count": actors, "envs_each": plan.coordinator.envs_each}
    config = plan.config.model_copy(update={"actors": plan.config.actors.model_copy(update=counts)})
    coordinator = dataclasses.replace(plan.coordinator, actors=actors)
    return dataclasses.replace(plan, config=config, coordinator=coordinator)


def _lay_out(
    config: Config, hardware: Hardware, found: Probe, agent: Agent, footprint: Footprint
) -> Plan:
    recipe, codec = found.recipe, found.recipe.codec
    actors, envs_each = _actors(config, hardware)
    pace = agent.diet.rounds or _stream_plan(config, agent, actors, envs_each)
    coordinator = CoordinatorSpec(
        actors,
        envs_each,
        pace,
        config.eval,
        config.stop,
        config.env.exclusive,
        config.checkpoint.snapshot_every_steps,
    )
    diet = agent.diet
    layout = ChunkLayout(
        None if diet.queue else diet.rule.n_step,
        codec.stack,
        _packed_keys(config, codec),
        has_frames=diet.replay or diet.rounds is not None,
    )
    memory, disk = (
        _replay_bytes(found, layout, pace, envs_each)
        if isinstance(pace, StreamPlan) and pace.shards
        else (0, 0)
    )
    evaluator = EvaluatorSpec(
        agent,
        recipe,
        min(config.eval.episodes, envs_each),
        actors,
        config.eval,
        config.seed,
    )
    plan = Plan(
        config,
        hardware,
        found,
        agent,
        footprint,
        coordinator,
        ActorSpec(
            agent,
            recipe,
            envs_each,
            layout,
            config.replay.priority_epsilon,
            # An actor has a CPU, whatever the learner has.
            "fp32" if config.learner.precision == "fp32" else "auto",
            config.seed,
            evaluator.actor_index if config.eval.every_steps else None,
        ),
        LearnerSpec(
            agent,
            config.learner,
            config.replay,
            _device(config, hardware),
            _threads(config, hardware, actors, footprint),
            config.seed,
        ),
        evaluator if config.eval.every_steps else None,
        memory,
        disk,
    )
    if not hardware.is_cluster:
        _check_memory(plan)
    _check_disk(plan)
    return plan


def _stream_plan(config: Config, agent: Agent, actors: int, envs_each: int) -> StreamPlan:
    turn_steps, codec = config.actors.sync_every_steps, agent.blueprint.codec
    shards = config.replay.shards if agent.diet.replay else 0
    if turn_steps == "auto":
        # A stack's overlap is stored with every chunk, so longer runs of steps pay.
        turn_steps = max(128, envs_each * (32 if codec.stack == 1 else 64))
        turn_steps = 1 if config.env.exclusive else turn_steps
    batches = config.learner.batches_per_call
    if batches == "auto":
        batches = max(1, min(64, CALL_BYTES // _batch_bytes(codec, config.learner.batch_size)))
    if shards == "auto":
        shards = math.ceil(actors / ACTORS_PER_SHARD)
    return StreamPlan(config.replay, shards, turn_steps, config.learner.batch_size, batches)


def _device(config: Config, hardware: Hardware) -> str:
    name = config.learner.device
    if not hardware.is_cluster:
        return devices.choose_device(name)
    if ":" in name:
        raise InputError(
            f"learner.device is {name}, but on a cluster Ray picks the GPU. Set it to cuda."
        )
    return name if name != "auto" else "cuda" if hardware.gpus else "cpu"


def _actors(config: Config, hardware: Hardware) -> tuple[int, int]:
    """How many actors, and how many envs in each."""
    count, each, total = config.actors.count, config.actors.envs_each, config.actors.envs_total
    if config.env.exclusive:
        return 1, 1
    if count == "auto":
        # One core is the learner's, and one serves everything else. In one process more actors
        # gain nothing, and a seed should give the same run on any machine.
        room = max(1, hardware.cores - 2) if config.runtime == "ray" else 1
        if hardware.is_cluster:
            room = max(1, int((hardware.cores - 1) / (config.cluster.actor_cpus or 1)))
        if each == "auto":
            count = max(n for n in range(1, min(room, total) + 1) if total % n == 0)
        else:
            count = min(room, math.ceil(total / each))
    return count, math.ceil(total / count) if each == "auto" else each


def _threads(config: Config, hardware: Hardware, actors: int, footprint: Footprint) -> int:
    if config.learner.threads != "auto":
        return config.learner.threads
    is_small = footprint.multiplications * config.learner.batch_size < 5 * devices.LARGE_UPDATE
    if is_small or hardware.is_cluster:  # There, no node may have the cores that all of them have.
        return 1
    return max(1, min(8, hardware.cores - (actors if config.runtime == "ray" else 0)))


def _batch_bytes(codec: Codec, batch_size: int) -> int:
    return 2 * batch_size * codec.stack * codec.frame_bytes


def _packed_keys(config: Config, codec: Codec) -> frozenset[str]:
    return frozenset(
        part.key
        for part in codec.parts
        if config.replay.storage == "disk"
        or (part.kind == "image" and part.nbytes >= SMALLEST_PACKED_IMAGE)
    )


def _rows_each(layout: ChunkLayout, pace: StreamPlan, envs_each: int) -> float:
    """Rows for each transition: its own, the overlap of chunks, and episodes' last observations."""
    overlap = 0 if layout.n_step is None else layout.n_step + layout.stack - 1
    return 1.05 + overlap / math.ceil(pace.turn_steps / envs_each)


def _replay_bytes(
    env: Probe, layout: ChunkLayout, pace: StreamPlan, envs_each: int
) -> tuple[int, int]:
    """Memory and disk. Compression is measured on the frames that the probe saw."""
    plain, packed = float(BYTES_PER_ROW), 0.0
    for key, frames in env.frames.items():
        if key in layout.packed:
            plain += BYTES_PER_PACKED_ROW
            packed += Blocks.pack(frames).data.nbytes / len(frames)
        else:
            plain += frames[0].nbytes
    capacity = pace.settings.capacity
    rows = capacity * _rows_each(layout, pace, envs_each)
    on_disk = int(rows * packed) if pace.settings.storage == "disk" else 0
    return int(capacity * BYTES_PER_SLOT + rows * (plain + packed)) - on_disk, on_disk


def _check_memory(plan: Plan) -> None:
    size, free = machine.describe_bytes, machine.free_memory()
    if plan.config.runtime == "ray":
        needed = plan.processes * BYTES_PER_PROCESS
        if needed > free:
            raise InputError(
                f"{plan.processes} processes need about {size(needed)} and {size(free)} is free. "
                "Lower actors.count, or set runtime=inline."
            )
        free -= needed
    if plan.dictionary_memory > free:
        raise InputError(
            f"the dictionaries need about {size(plan.dictionary_memory)} and {size(free)} is free. "
            "Lower agent.capacity or agent.key_size."
        )
    free -= plan.dictionary_memory
    if plan.replay_memory > free:
        other = ", or set replay.storage=disk" if plan.config.replay.storage == "memory" else ""
        raise InputError(
            f"replay needs about {size(plan.replay_memory)} and {size(free)} is free. "
            f"Lower replay.capacity{other}."
        )


def _check_disk(plan: Plan) -> None:
    size, run_dir = machine.describe_bytes, Path(plan.config.run_dir or "runs").expanduser()
    free_disk = machine.free_disk(run_dir)
    saved = sum(file.stat().st_size for file in run_dir.glob("checkpoints/*/*"))
    needed = plan.replay_disk + max(0, plan.checkpoint_bytes - saved)
    if needed > free_disk:
        raise InputError(
            f"replay and checkpoints need about {size(needed)} of disk and {size(free_disk)} is "
            "free. Lower replay.capacity, set checkpoint.replay=false, or put run_dir on a larger "
            "disk."
        )
