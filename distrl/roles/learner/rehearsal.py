"""Making an agent act and learn once, with no env, on frames that the env has shown."""

from typing import Any, cast

import numpy as np
import torch

from distrl.agent import Batch, Position, SequenceBatch
from distrl.agent.builder import BehaviourPolicy, Builder, Decision
from distrl.agent.trainer import ModuleTrainer
from distrl.arrays import MASK, Observation
from distrl.envs.stepping.records import Outcome
from distrl.networks.devices import Transfer
from distrl.replay.chunk import Chunk
from distrl.replay.episodes import EpisodeRows
from distrl.replay.sampler import ShardedSampler
from distrl.replay.sequences import SequenceWriter
from distrl.replay.shard import Shard, ShardSpec
from distrl.replay.writer import ChunkLayout, ChunkWriter
from distrl.roles.learner.device_batches import batch_of

ENVS, STEPS = 3, 4
"""Few envs, and a number that a mistaken axis is unlikely to have."""


def behaviour_of(agent: Builder, model: Any, seed: int = 0) -> BehaviourPolicy:
    behaviour = agent.behaviour(model, ENVS, np.random.default_rng(seed))
    behaviour.follow(Position(0, 0, 0, ENVS, ENVS))
    return behaviour


def acted(agent: Builder, behaviour: BehaviourPolicy, frames: Observation, step: int) -> Decision:
    stack, shown = agent.spec.codec.stack, _shown(frames, step)
    seen = {k: v if k == MASK else v[:, None].repeat(stack, 1) for k, v in shown.items()}
    return behaviour.act(seen, np.full(ENVS, not step))


def played(agent: Builder, behaviour: BehaviourPolicy, frames: Observation) -> Chunk:
    """One episode in each env."""
    sequences = agent.data_spec.sequences
    kind, steps = (SequenceWriter, sequences.rows) if sequences else (ChunkWriter, STEPS)
    writer: Any = kind(ChunkLayout(None, sequences=sequences), ENVS, actor=0)
    for step in range(steps + 1):
        stepped, last, no = np.full((ENVS, 3), [step < steps, step == steps - 1, False]).T
        action, columns, writer.state = acted(agent, behaviour, frames, step)
        outcome = Outcome(stepped, 0.1 * (step + np.arange(ENVS)) * stepped, no, last, no, [])
        writer.append(_shown(frames, step), action, columns, outcome)
    writer.is_ending = True
    return cast(Chunk, writer.flush())


def learn_from(chunk: Chunk, agent: Builder, trainer: Any, device: torch.device) -> None:
    """With all the periodic work."""
    data, due = agent.data_spec, {"all_due": True} if isinstance(trainer, ModuleTrainer) else {}
    rows = EpisodeRows([chunk], data.rule, agent.spec.codec.stack)
    if data.rollouts:
        for minibatch in trainer.minibatches(rows, 1, 0):
            trainer.update(minibatch, 0, **due)
    elif data.queue:
        trainer.learn(rows, 0, **due)
    if data.replay:
        trainer.observe(*Transfer(device).send(rows.observation(np.arange(len(rows.stepped)))))
        trainer.update(batch_from(chunk, agent, device), 0, **due)


def batch_from(chunk: Chunk, agent: Builder, device: torch.device) -> Batch | SequenceBatch:
    data, size, stack = agent.data_spec, agent.spec.learner.batch_size, agent.spec.codec.stack
    shard = Shard(ShardSpec(0, chunk.transitions, 0, data.rule, stack, sequences=data.sequences))
    shard.insert(chunk, None)
    mixed = ShardedSampler(size, np.random.default_rng(0)).mix([shard.sample(size)], np.ones(1), 1)
    parts = mixed.observation, mixed.next_observation, mixed.fields
    return batch_of(*Transfer(device).send(*({k: v[0] for k, v in one.items()} for one in parts)))


def _shown(frames: Observation, step: int) -> Observation:
    rows = step + np.arange(ENVS)
    return {key: one.take(rows, axis=0, mode="wrap") for key, one in frames.items()}
